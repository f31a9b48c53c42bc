"""A native crash is read at its very line, and ends as it would have without hangwatch."""

import glob
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from harness import HANGWATCH, JOBS, explanation, marked_lines

from hangwatch import wire
from hangwatch.inside.crashes import handler

pytestmark = pytest.mark.skipif(not handler.SUPPORTED, reason="crashes are read on x86-64 only")
CASES = JOBS / "crashes/cases.py"


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("native") / "libcodec.so"
    flags = ["-O2", "-shared", "-fPIC", "-fopenmp", "-pthread"]
    subprocess.run(["g++", *flags, "-o", path, JOBS / "crashes/native.cpp"], check=True)
    return path


@pytest.fixture
def start(sandbox, library):
    sandbox.env |= {"NATIVE": str(library), "JAVA_HOME": "", "CLASSPATH": ""}

    def start(steps, watched=True):
        via = [HANGWATCH, "run", "--out=out", "--"] if watched else []
        return sandbox.start(*via, "python", CASES, *steps.split())

    return start


def ending(job):
    """The signal, whether there was a core dump, and the exit code."""
    job.wait_for("ended: ")
    return re.search("ended: .*", job.output)[0]


def run_both_ways(start, steps):
    bare, watched = start(steps, watched=False), start(steps)
    assert ending(watched) == ending(bare), watched.output
    watched.wait()
    return watched


def line_of(step):
    rows = CASES.read_text().splitlines()
    return next((n for n, row in enumerate(rows, 1) if row.endswith(f"# {step}")), None)


@pytest.mark.parametrize(
    "step, says, retry",
    [
        ("null", r"libcodec.so used a null.*codec::read_header <- decode \(libcodec.so\)", False),
        ("with_gil", "SIGSEGV.*null pointer", False),
        ("overflow", "stack overflowed.*codec::descend", False),
        ("divide", "SIGFPE: libcodec.so divided", False),
        ("trap", "SIGILL.*unreachable", False),
        ("abort", "SIGABRT", None),
        ("to_itself", "SIGSEGV: it raised the signal itself", None),
        ("failed_assert", "Assertion `channels == 3' failed", False),
        ("throws", "std::out_of_range: frame 9 is past the end of the clip", False),
        ("drop_thread", "a thread that still runs is destroyed", None),
        ("double_free", "heap is corrupt.*double free", False),
        ("truncated", r"SIGBUS: \S+/shard-\d+ was cut short", False),
        ("in_thread", "thread 'prefetcher'", False),
        ("in_parallel", "runs no Python.*libg?omp", False),
        ("after_fork", "libcodec.so refuses to run after fork.*spawn", False),
        # These have no line to blame.
        ("native_thread", "runs no Python.*codec::read_header", False),
        ("sent", "sent by `sh -c kill", None),
        ("by_own_thread", "sent by `python", None),
    ],
)
def test_a_crash_is_read_and_ends_as_it_would_have(start, step, says, retry):
    verdict = run_both_ways(start, f"wake {step}").verdict()

    assert (verdict["kind"], verdict["retry"]) == ("crash", retry)
    assert (verdict["culprit"]["line"], verdict["culprit"]["sampled"]) == (line_of(step), False)
    assert re.search(says, explanation(verdict), re.DOTALL)
    assert (verdict["certainty"] == "likely") == (
        step in ("double_free", "in_parallel", "after_fork")
    )


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python parks the thread (cpython#87135)")
def test_a_daemon_thread_that_outlives_python_is_not_called_native(start):
    verdict = run_both_ways(start, "wake daemon_at_exit").verdict()

    assert "Python was exiting while a thread still ran in libcodec.so" in verdict["summary"]
    assert "join() each daemon thread" in verdict["help"]
    assert "runs no Python" not in explanation(verdict)


def test_threads_that_crash_at_once_give_one_report(start):
    verdict = run_both_ways(start, "wake all_at_once").verdict()

    assert "codec::read_header" in explanation(verdict)


@pytest.mark.parametrize("step", ["null", "abort", "sent", "native_thread"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stopped"])
def test_a_crash_ends_promptly_without_a_supervisor(sandbox, start, step, fate):
    expected = ending(start(step, watched=False))
    job = start(f"wake pause {step}")
    job.wait_for("paused")

    job.supervisor().send_signal(fate)
    (sandbox.folder / "go").touch()
    began = time.monotonic()

    assert ending(job) == expected
    assert time.monotonic() - began < wire.HOLD_S / 2


@pytest.mark.parametrize(
    "steps, prints, blamed",
    [
        ("python_handler wake raise_abort", "handled", None),
        ("wake python_handler raise_abort", "handled", None),
        ("fault_handler wake null", "Fatal Python error", "null"),
        ("wake fault_handler null", "Fatal Python error", "null"),
        ("wake restore_default null", "", "null"),
        ("runtime wake seen guard_pages null", "touched 3000", None),
        ("wake runtime guard_pages null", "touched 3000", "null"),
        ("wake seen runtime sent", "", None),
        ("wake chatty_runtime guard_pages", "touched 3000", None),
    ],
)
def test_other_handlers_go_on_working(start, steps, prints, blamed):
    job = run_both_ways(start, steps)

    assert prints in job.output
    if job.wait():
        assert job.verdict()["culprit"]["line"] == line_of(blamed)
    if blamed:
        assert "libcodec.so used a null pointer" in job.verdict()["summary"]


def test_a_jvm_still_writes_its_own_report(sandbox, start):
    found = glob.glob("/usr/lib/jvm/*/lib/server/libjvm.so")
    if not found:
        pytest.skip("needs a JVM")
    sandbox.env |= {"LIBJVM": found[0], "JAVA_HOME": found[0].removesuffix("/lib/server/libjvm.so")}

    job = run_both_ways(start, "wake jvm null")

    assert "created 0" in job.output and "detected by the Java Runtime" in job.output
    assert job.verdict()["culprit"]["line"] == line_of("null")


IN_WORKER = """
    import ctypes, torch

    class Records(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return len(ctypes.string_at(8, 8)) if index == 21 else 0  # culprit

    list(torch.utils.data.DataLoader(Records(), batch_size=2, num_workers=2))
"""


@pytest.mark.torch
def test_a_worker_is_read_before_torchs_handler_runs(sandbox):
    job = sandbox.run(IN_WORKER)

    assert job.wait() == 1
    assert "Unexpected segmentation fault encountered in worker" in job.output
    culprit = job.verdict()["culprit"]
    assert {culprit["line"]} == marked_lines(IN_WORKER)
    assert (culprit["worker"], culprit["indices"]) == (0, [20, 21])


OF_TWO_SIZES = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.broadcast(torch.ones(4 + 60 * dist.get_rank(), 3), 1)  # culprit
    dist.barrier()  # The sender gets here.
"""


@pytest.mark.torch(since="2.8")
def test_gloos_abort_over_sizes_is_a_mismatch(sandbox):
    job = sandbox.run(OF_TWO_SIZES, command=sandbox.torchrun())

    assert job.wait() == 1
    verdict = job.verdict()
    assert (verdict["kind"], verdict["retry"]) == ("collective-mismatch", False)
    assert {verdict["culprit"]["line"]} == marked_lines(OF_TWO_SIZES)
    assert re.search(r"rank 0 .*\[4, 3\].*rank 1 .*\[64, 3\]", verdict["summary"])


@pytest.mark.skipif(not shutil.which("objcopy"), reason="needs binutils")
def test_the_loops_bytes_are_what_its_text_says(tmp_path):
    rows = [row.split(None, 1) for row in handler.LOOP.strip().splitlines()]
    codes, texts = zip(*rows, strict=True)
    source = "\n".join([".intel_syntax noprefix", *texts, ""])
    built = os.fspath(tmp_path / "loop")

    subprocess.run(["as", "-o", built], input=source.encode(), check=True)
    subprocess.run(["objcopy", "-O", "binary", "-j", ".text", built], check=True)

    assert (tmp_path / "loop").read_bytes().hex() == "".join(codes)
