"""As an ordinary user, where py-spy can read nothing."""

import os
import platform
import sys
import textwrap

import pytest
import without_ptrace
from harness import HANGWATCH, marked_lines
from test_collectives import ODD_ONE_OUT
from test_collectives import PRELUDE as DISTRIBUTED
from test_waits import PRELUDE, PROVABLE

pytestmark = pytest.mark.skipif(
    platform.machine() not in without_ptrace.DENIED, reason="the filter knows x86-64 and arm64"
)
RESTRICTED = [sys.executable, without_ptrace.__file__]
# py-spy falls back on /proc/PID/mem, which seccomp cannot deny. An undumpable process closes that
# too, and with it /proc's view of its system calls.
SEALED = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); "


@pytest.fixture(autouse=True)
def open_folder(sandbox):
    sandbox.folder.chmod(0o777)
    sandbox.env |= {"HOME": str(sandbox.folder), "USER": "nobody", "TMPDIR": str(sandbox.folder)}


def check(job, source, kind, certainty="proven"):
    assert job.wait() == 124, job.output
    verdict = job.verdict()
    assert (verdict["kind"], verdict["certainty"]) == (kind, certainty)
    assert verdict["culprit"]["line"] in marked_lines(source)


@pytest.mark.parametrize(
    "name", ["locks in two orders, beside a chatty thread", "join before drain"]
)
def test_the_watchdogs_own_stacks_give_the_verdict(sandbox, name):
    kind, _, body = PROVABLE[name]
    source = PRELUDE + textwrap.dedent(body)
    check(sandbox.run(source, "--grace=1", prefix=RESTRICTED), source, kind)


@pytest.mark.parametrize("name", ["an RLock whose thread ended", "join before drain"])
def test_with_proc_closed_too(sandbox, name):
    kind, _, body = PROVABLE[name]
    source = SEALED + PRELUDE + textwrap.dedent(body)
    job = sandbox.run(source, "--grace=1", "--timeout=3", prefix=RESTRICTED)
    check(job, source, kind, "likely")
    assert "ptrace is denied" in [gap["reason"] for gap in job.report()["gaps"]]


@pytest.mark.torch
def test_so_does_the_flight_recorder(sandbox):
    source = DISTRIBUTED + textwrap.dedent(ODD_ONE_OUT)
    job = sandbox.run(source, "--grace=1", prefix=RESTRICTED, command=sandbox.torchrun())
    check(job, source, "collective-mismatch")


def test_attach_says_what_it_cannot_see(sandbox):
    source = f"{SEALED}import time; print('ready'); time.sleep(600)"
    job = sandbox.start(*RESTRICTED, "python", "-c", source)
    job.wait_for("ready")
    watcher = sandbox.start(*RESTRICTED, HANGWATCH, "attach", job.pid)
    watcher.wait_for("ptrace is denied")
    watcher.wait_for("help: ")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_another_users_process_is_refused(sandbox):
    job = sandbox.start("sleep", "600")
    watcher = sandbox.start(*RESTRICTED, HANGWATCH, "attach", job.pid)
    assert watcher.wait() == 125
    assert watcher.output == f"hangwatch: process {job.pid} belongs to another user (uid 0)\n"
