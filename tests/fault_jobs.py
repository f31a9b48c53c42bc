"""Small torch-free jobs that the fault tests share."""

import functools
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

QUICK = ("--timeout=2", "--grace=1")

# Steps until the file `go` appears, so that a test can cause its fault in mid-run.
STEPS = """
import os, threading, time, hangwatch
hangwatch.beat()
print("stepping")
while not os.path.exists("go"):
    hangwatch.beat()
    time.sleep(0.02)
"""
FINISH = """
open("result", "w").write("42")
raise SystemExit(7)
"""
DEADLOCK = """
lock = threading.Lock()
with lock:
    with lock:  # culprit
        pass
"""
HEALTHY, STUCK = STEPS + FINISH, STEPS + DEADLOCK

needs_root = pytest.mark.skipif(
    os.geteuid() != 0
    or subprocess.run(
        ["unshare", "--mount", "--pid", "--fork", "true"], capture_output=True
    ).returncode,
    reason="needs root, and leave to make namespaces",
)


def go(sandbox):
    (sandbox.folder / "go").touch()


def assert_untouched(sandbox, job):
    """Of HEALTHY."""
    assert job.wait() == 7, job.output
    assert (sandbox.folder / "result").read_text() == "42"
    sandbox.assert_nothing_left()


def assert_blames_marked_line(job, source, kind="lock-deadlock"):
    assert job.wait() == 124, job.output
    verdict = job.verdict()
    line = source.splitlines()[verdict["culprit"]["line"] - 1]
    assert verdict["kind"] == kind and "# culprit" in line, job.output


def run_patched(sandbox, patch, source, *flags):
    """Like sandbox.run, with `patch` run first in the keeper, of which the supervisor is a fork."""
    sandbox.write(source)
    start = "\nimport sys, hangwatch.cli\nsys.exit(hangwatch.cli.main())"
    command = sandbox.write(textwrap.dedent(patch) + start, "patched.py")
    arguments = ["run", "--out=out", *flags, "--", "python", "train.py"]
    return sandbox.start(sys.executable, command, *arguments)


@functools.cache
def find_python(version):
    """An interpreter such as "3.12", from the PATH or from pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for path in filter(None, [*pyenv.glob(f"versions/{version}.*/bin/{name}"), shutil.which(name)]):
        if subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return str(path)
    return None
