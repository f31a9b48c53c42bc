"""Each way in under Yama, on the host and in a container. The file runs last: scope 3 is final."""

import json
import re

import psutil
import pytest
from catalog import Job
from harness import HANGWATCH, wait_until
from in_guest import AS_USER, container

DEADLOCK = Job.named("containers/named_locks")
RUN = (HANGWATCH, "run", "--out=out", "--timeout=9", "--grace=1", "--", "python", "train.py")
WATCHED = DEADLOCK.source.replace(
    "hangwatch.beat()", "hangwatch.watch(out='out', timeout=9, grace=1); hangwatch.beat()"
)
DUMP_BESIDE = (
    "python train.py >said & until grep -q ready said; do sleep 1; done; hangwatch dump $!"
)


@pytest.fixture(autouse=True)
def _ptrace_may_be_denied(sandbox):
    sandbox.expect("ptrace is denied")


def flat(text):
    return " ".join(text.split())


def doctor(sandbox, *prefix):
    sandbox.write("__version__ = '0'; _C = None", "torch.py")  # The real one takes minutes here.
    started = sandbox.start(*(prefix or (*AS_USER, HANGWATCH, "doctor")))
    assert started.wait() == 0
    return flat(started.output)


@pytest.mark.parametrize("prefix", [(), AS_USER], ids=["root", "user"])
def test_a_container_is_read_from_the_host(sandbox, yama, prefix):
    yama(0 if prefix else 1)
    sandbox.expect("reading sockets .* setns")  # Only root may enter the container's network.
    sandbox.write(DEADLOCK.source)
    job = sandbox.start(*container(sandbox, "python", "train.py"))
    job.wait_for("ready")
    (python,) = psutil.Process(job.pid).children()

    def dump():
        done = sandbox.start(*prefix, HANGWATCH, "dump", python.pid, "--format=json")
        done.wait()
        verdict = json.loads(done.output)["verdict"]
        return verdict and verdict["culprit"]["source"] and verdict

    verdict = wait_until(dump, "a verdict with a line")

    DEADLOCK.check(verdict)
    assert (verdict["culprit"]["file"], verdict["culprit"]["inner_pid"]) == ("/app/train.py", 1)


def test_run_as_a_containers_first_process_needs_no_capability(sandbox):
    sandbox.write(DEADLOCK.source)
    job = sandbox.start(*container(sandbox, "env", "-u", "HANGWATCH_DEBUG", *RUN))
    assert job.wait() == 124
    DEADLOCK.check(job.verdict())
    assert job.verdict()["certainty"] == "proven"
    assert "warning: cannot" not in job.output


def test_watch_in_a_containers_first_process(sandbox):
    sandbox.write(WATCHED)
    job = sandbox.start(*container(sandbox, "python", "train.py"))
    assert job.wait() == 124
    DEADLOCK.check(job.verdict())


@pytest.mark.parametrize("capabilities", [(), ("CAP_SYS_PTRACE",)], ids=["without", "with"])
def test_dump_in_a_container_asks_for_the_capability_and_works_with_it(sandbox, capabilities):
    sandbox.write(DEADLOCK.source)
    sandbox.folder.chmod(0o777)
    argv = container(sandbox, "sh", "-c", DUMP_BESIDE, capabilities=capabilities, uid=0)
    job = sandbox.start(*argv)
    assert job.wait() == 1
    assert flat(job.output).count("--cap-add SYS_PTRACE") == (0 if capabilities else 1), job.output
    assert ("lock-deadlock" in job.output) == bool(capabilities), job.output


def test_doctor_in_a_container_asks_for_the_capability(sandbox):
    said = doctor(sandbox, *container(sandbox, HANGWATCH, "doctor"))
    assert re.search("ok deadlock .* limited ptrace .* --cap-add SYS_PTRACE.* ok cgroup", said)


@pytest.mark.parametrize("way", ["run", "watch", "attach", "dump", "doctor"])
@pytest.mark.parametrize("scope", [1, 2, 3], scope="module")
def test_each_way_in_says_once_what_is_missing(sandbox, yama, scope, way):
    yama(scope)
    remedy = f"kernel.yama.ptrace_scope is {scope}: "
    sandbox.write(WATCHED if way == "watch" else DEADLOCK.source)
    if way == "doctor":
        state = "limited" if scope == 1 else "missing"
        said = doctor(sandbox)
        assert re.search(f"ok deadlock .* {state} ptrace .* help: {remedy}", said), said
        return
    job = sandbox.start(*AS_USER, *(RUN if way == "run" else ("python", "train.py")))
    if way in ("run", "watch"):
        assert job.wait() == 124
        DEADLOCK.check(job.verdict())
        assert flat(job.output).count(remedy) == (scope > 1), job.output
        return
    job.wait_for("ready")
    limits = ("--timeout=3", "--on-stall=kill", "--grace=1") if way == "attach" else ()
    watcher = sandbox.start(*AS_USER, HANGWATCH, way, job.pid, *limits)
    assert watcher.wait() == (124 if way == "attach" else 1), watcher.output
    assert flat(watcher.output).count(remedy) == 1, watcher.output
