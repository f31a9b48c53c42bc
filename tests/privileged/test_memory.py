"""Real deaths and real shortages, in a capped child of our own cgroup."""

import json
import os
import re
import signal
import subprocess
import textwrap

import pytest
from harness import explanation, marked_lines, wait_until

from hangwatch.identity import identify
from hangwatch.store import RunFolder
from hangwatch.supervise.modes.attach import job_of
from hangwatch.supervise.setup import Setup

PRELUDE = """\
import ctypes, glob, mmap, multiprocessing.connection, os, signal, subprocess, sys, threading, time
import hangwatch
mp, kept, MB = multiprocessing.get_context("fork"), [], 1 << 20
def steps(count):
    for step in range(count):
        yield step
        hangwatch.beat()
        time.sleep(0.05)
list(steps(10))
while not glob.glob("out/*/peers/*.status.json"):
    time.sleep(0.1)  # On a crowded or emulated machine the supervisor takes seconds to start.
"""

# name: (patterns in the explanation, source)
OOM_KILLS = {
    "steady growth": (
        [r"grew \d\.\d MB a step", "limit is 400 MB, set by cgroup", r"host RAM \(not GPU"],
        "for _ in steps(999): kept.append(b'x' * 5 * MB)",
    ),
    "one allocation, in mid-checkpoint": (
        [r"may be cut short: \S+/last\.ckpt", "atomic_write"],
        """
        with open("last.ckpt", "wb") as file:
            file.write(b"x" * 4000 * MB)  # culprit
        """,
    ),
    "shared memory": (
        ["shmem"],
        """
        for _ in steps(999):
            kept.append(mmap.mmap(-1, 8 * MB))
            kept[-1].write(bytes(8 * MB))
        """,
    ),
    "workers that copy their parent's pages": (
        ["copied .* of their parent's pages", "numpy"],
        """
        rows = [bytes(1000) + b"%d" % n for n in range(200_000)]
        def touch():
            for start in range(0, len(rows), 2000):
                list(rows[start : start + 2000]); time.sleep(0.05)
            time.sleep(600)
        workers = [mp.Process(target=touch, daemon=True) for _ in range(2)]
        for worker in workers: worker.start()
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
        sys.exit(1)
        """,
    ),
}


def start(sandbox, body, *flags, **options):
    source = PRELUDE + textwrap.dedent(body)
    return sandbox.run(source, "--grace=1", *flags, **options), marked_lines(source)


@pytest.mark.parametrize("name", OOM_KILLS)
def test_an_oom_kill_is_explained(sandbox, memory_cap, name):
    patterns, body = OOM_KILLS[name]
    job, lines = start(sandbox, body, prefix=memory_cap(400))
    assert job.wait() != 0
    verdict = job.verdict()
    # What a census names is inferred. Whether it has had the time for that depends on the load.
    certainty = "likely" if verdict["growth"] else "proven"
    assert (verdict["kind"], verdict["certainty"]) == ("oom-kill", certainty)
    assert [p for p in patterns if not re.search(p, explanation(verdict))] == [], job.output
    assert not lines or verdict["culprit"]["line"] in lines


def test_a_script_that_hides_the_status_of_a_program_that_is_not_python(sandbox, memory_cap):
    feed = "while head -c 20M /dev/zero; do sleep 0.1; done"
    command = ["sh", "-c", f"{feed} | tail -n 1; true"]
    job = sandbox.run("", command=command, prefix=memory_cap(600))
    assert job.wait() == 0
    assert "killed `tail -n 1`" in job.verdict()["summary"]


@pytest.mark.parametrize("in_danger", [False, True])
def test_new_processes_are_found_at_once_only_while_memory_runs_out(sandbox, in_danger):
    script = "echo ready; read _; sleep 600 & echo started; wait"
    shell = sandbox.start("sh", "-c", script, stdin=subprocess.PIPE)
    shell.wait_for("ready")
    job = job_of([shell.pid], Setup("sh", {}, identify([], {}), RunFolder(os.devnull)))
    now = job.poll(scan=True)
    shell.popen.stdin.close()
    shell.wait_for("started")
    job.clock.now, job.memory.in_danger = lambda: now + 0.1, in_danger
    job.poll()
    assert len(job.tree.members) == (2 if in_danger else 1)


def test_the_neighbour_that_grew_is_named(sandbox, memory_cap):
    cap = memory_cap(500)
    job, _ = start(sandbox, "big = b'x' * 300 * MB; print('ready'); list(steps(999))", prefix=cap)
    job.wait_for("ready")
    sandbox.write(
        "import time\nk = [time.sleep(0.1) or b'x' * (4 << 20) for _ in range(60)]", "other.py"
    )
    sandbox.start(*cap, "python", "other.py")
    assert job.wait() == 137
    assert re.search(r"train\.py.*but it was `python other\.py`.*outside", job.verdict()["summary"])


def test_where_the_survivors_hang_the_verdict_is_the_death(sandbox, memory_cap):
    body = """
        def grow():
            while True: kept.append(b"x" * 5 * MB); time.sleep(0.02)  # culprit
        mp.Pool(1).apply(grow)
    """
    job, lines = start(sandbox, body, "--timeout=2", prefix=memory_cap(400))
    assert job.wait() == 124
    verdict = job.verdict()
    assert verdict["kind"] == "oom-kill" and verdict["culprit"]["line"] in lines


@pytest.mark.parametrize(
    "body, kind, cause",
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed", "OOM counter did not rise"),
        ("ctypes.string_at(8)", "crash", "SIGSEGV"),
        ("os.abort()", "crash", "SIGABRT"),
    ],
)
def test_other_deaths(sandbox, memory_cap, body, kind, cause):
    job, _ = start(
        sandbox, body, command=["sh", "-c", "python train.py || exit 1"], prefix=memory_cap(400)
    )
    assert job.wait() == 1
    verdict = job.verdict()
    assert verdict["kind"] == kind and cause in explanation(verdict)


def test_a_command_that_crashes_at_once(sandbox):
    job = sandbox.run("", command=["sh", "-c", "kill -SEGV $$"])
    assert (job.wait(), job.verdict()["kind"]) == (139, "crash")


def test_a_child_that_the_job_ends_is_no_verdict(sandbox):
    body = """
        child = mp.Process(target=lambda: list(steps(999)))
        child.start(); list(steps(10)); child.kill(); child.join()
        sys.exit(3)
    """
    job, _ = start(sandbox, body)
    assert (job.wait(), job.output) == (3, "")


def test_a_death_that_more_steps_follow_is_a_warning(sandbox):
    body = """
        child = mp.Process(target=lambda: (time.sleep(0.5), os.abort()))
        child.start(); child.join(); list(steps(80))
    """
    job, _ = start(sandbox, body)
    assert job.wait() == 0
    report = job.report()
    assert (report["verdict"], [w["kind"] for w in report["warnings"]]) == (None, ["crash"])


LEAK = """
    began = time.monotonic()
    while True:  # paced by the clock, so that a busy machine does not bend the line
        while len(kept) < (time.monotonic() - began) * 20: kept.append(b"x" * MB)
        hangwatch.beat(); time.sleep(0.05)
"""


def test_a_leak_is_forecast_in_time(sandbox, memory_cap):
    job, _ = start(sandbox, LEAK, prefix=memory_cap(500))
    assert job.wait() == 137
    report = job.report()
    (warning,) = report["warnings"]
    forecast = int(re.search(r"runs out in about (\d+) s", str(warning))[1])
    left_s = report["duration_s"] - warning["at"]
    assert left_s > 4  # of the 24 s that the leak takes, however long the start has taken
    assert forecast == pytest.approx(left_s, abs=4)  # The kill itself may take seconds.


def test_growth_that_levels_off_is_quiet(sandbox, memory_cap):
    body = "for step in steps(240): kept.append(b'x' * MB * (step < 120))"
    job, _ = start(sandbox, body, prefix=memory_cap(600))
    assert (job.wait(), job.output) == (0, "")


FILLS_BESIDE_A_FORK = """
    import torch
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    mp.Process(target=time.sleep, args=(600,), daemon=True).start()
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    def used():
        both = mp.current_process(), *mp.active_children()
        rollups = [open(f"/proc/{one.pid}/smaps_rollup").read() for one in both]
        return sum(int(text.split("Pss_Anon:")[1].split()[0]) for text in rollups) >> 10
    before = used()
    for _ in steps(200):
        ctypes.memset(malloc(2 * MB), 1, 2 * MB)
    print("beyond its own:", used() - before - 400)
"""


@pytest.mark.torch
def test_a_census_copies_few_pages_of_a_job_that_has_forked_and_little_room(sandbox, memory_cap):
    logged = {"HANGWATCH_DEBUG": "debug.log"}
    job, _ = start(sandbox, FILLS_BESIDE_A_FORK, prefix=memory_cap(1100), env=logged)
    assert job.wait() == 0
    assert "walk 3 of the census" in (sandbox.folder / "debug.log").read_text()
    assert int(re.search(r"beyond its own: (-?\d+)", job.output)[1]) < 45


def test_memory_kill_ends_the_job_before_the_kernel_does(sandbox, memory_cap):
    job, _ = start(sandbox, LEAK, "--memory-kill=50%", prefix=memory_cap(400))
    assert job.wait() == 124
    assert "reached 50% of its limit" in job.verdict()["summary"]


def climb_near_the_limit(sandbox, memory_cap):
    body = "for step in steps(999): kept.append(b'x' * 5 * MB * (step < 62))"
    job, _ = start(sandbox, body, prefix=memory_cap(400))

    def saved_use():
        saved = (json.loads(path.read_text()) for path in job.out.rglob("*.evidence.json"))
        return max((one["memory"]["samples"][-1]["anon"] for one in saved), default=0)

    wait_until(lambda: saved_use() > 325 << 20, "the climb to be saved")
    return job


def test_the_record_explains_a_run_whose_supervisor_died_too(sandbox, memory_cap):
    job = climb_near_the_limit(sandbox, memory_cap)
    job.supervisor().send_signal(signal.SIGSTOP)
    sandbox.close()
    verdict = job.verdict()
    assert (verdict["kind"], verdict["certainty"]) == ("oom-kill", "likely")
    assert "MB a step" in explanation(verdict)


def test_a_kill_that_takes_the_supervisor_too_is_explained_by_the_keeper(sandbox, memory_cap):
    job = climb_near_the_limit(sandbox, memory_cap)
    supervisor = job.supervisor()
    (trainer,) = [one for one in supervisor.parent().children() if "train.py" in one.cmdline()[:2]]
    supervisor.kill()
    trainer.kill()
    assert job.wait() == 137
    assert "hangwatch: oom-kill" in job.output and "MB a step" in job.output


READS = """
    import random
    with open("rows.bin", "wb") as file:
        for _ in steps(10): file.write(bytes(30 * MB)); os.fsync(file.fileno())
    file = open("rows.bin", "rb", buffering=0)
    rows = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    deadline = time.monotonic() + {seconds}
    while time.monotonic() < deadline: {read}  # culprit
"""


@pytest.fixture
def small_cache(sandbox, memory_cap):
    if os.statvfs(sandbox.folder).f_fsid == os.statvfs("/dev/shm").f_fsid:
        pytest.skip("needs a temp folder on disk")
    yield memory_cap(150)
    (sandbox.folder / "rows.bin").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "read",
    [
        "rows[random.randrange(len(rows))]",
        pytest.param(
            "os.pread(file.fileno(), 65536, random.randrange(len(rows)))", marks=pytest.mark.slow
        ),
    ],
    ids=["mmap", "pread"],
)
def test_thrashing_is_page_cache_pressure(sandbox, small_cache, read):
    body = READS.format(seconds=600, read=read)
    job, lines = start(sandbox, body, "--busy-timeout=12", prefix=small_cache)
    assert job.wait() == 124
    verdict = job.verdict()
    assert verdict["kind"] == "page-cache-pressure" and verdict["culprit"]["line"] in lines
    assert re.search(r"rows\.bin.*\d+ MB of memory is left", verdict["summary"])


def test_a_job_that_crawls_gets_a_warning(sandbox, small_cache):
    read = "rows[random.randrange(len(rows))]; hangwatch.beat()"
    job, _ = start(sandbox, READS.format(seconds=600, read=read), prefix=small_cache)
    job.wait_for("warning: the job crawls")
    assert "rows.bin" in job.output


def test_streaming_through_a_full_cache_is_healthy(sandbox, small_cache):
    read = "file.read(4 * MB) or file.seek(0); hangwatch.beat()"
    job, _ = start(sandbox, READS.format(seconds=22, read=read), prefix=small_cache)
    assert (job.wait(), job.output) == (0, "")
    assert "A full cache alone is healthy" in job.report()["notes"][0]


FILLS_SHM = {
    "batches": """
        import torch
        list(torch.utils.data.DataLoader([torch.ones(1 << 20)] * 99, 16, num_workers=1))
    """,
    "SIGBUS": PRELUDE
    + "from multiprocessing.shared_memory import SharedMemory\n"
    + "block = SharedMemory(create=True, size=32 * MB); block.buf[:] = bytes(32 * MB)",
    "a file": PRELUDE + "open('/dev/shm/cache', 'wb').write(bytes(32 * MB))",
}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small /dev/shm")
@pytest.mark.parametrize(
    "way", [pytest.param("batches", marks=pytest.mark.torch), "SIGBUS", "a file"]
)
def test_shared_memory_that_runs_out(sandbox, way):
    source = FILLS_SHM[way]
    small = "mount -t tmpfs -o size=16m tmpfs /dev/shm && exec python train.py"
    job = sandbox.run(source, command=["unshare", "-m", "sh", "-c", small])
    assert job.wait() != 0
    verdict = job.verdict()
    assert verdict["kind"] == "shm-exhausted" and "/dev/shm (16 MB)" in verdict["summary"]


@pytest.mark.torch
def test_the_first_death_is_the_cause_and_a_worker_gives_its_indices(sandbox):
    source = """
        import ctypes, os, time, torch, torch.distributed as dist
        class Rows:
            def __len__(self):
                return 64
            def __getitem__(self, index):
                time.sleep(0.1)
                return ctypes.string_at(8) if (index, os.environ["RANK"]) == (21, "1") else index
        dist.init_process_group("gloo")
        for batch in torch.utils.data.DataLoader(Rows(), 2, num_workers=1):
            dist.barrier()
    """
    job = sandbox.run(source, command=sandbox.torchrun())
    assert job.wait() == 1
    verdict = job.verdict()
    culprit = [verdict["culprit"][key] for key in ("rank", "worker", "indices")]
    assert (verdict["kind"], culprit) == ("crash", [1, 0, [20, 21]])
    assert "null pointer" in verdict["summary"] and verdict["culprit"]["line"] == 8
