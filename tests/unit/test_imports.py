"""What each of hangwatch's processes imports. Start-up and memory are mostly spent on that."""

import subprocess
import sys

import pytest

# What the job's side may import of the standard library, with all that these import in turn.
CHEAP = """
    _pickle _socket atexit binascii collections.abc contextlib ctypes dis fcntl gc
    importlib.util json math mmap re resource select signal struct threading typing weakref
    __future__ importlib.machinery errno warnings
"""
if sys.version_info >= (3, 14):  # A NamedTuple and a Structure import these.
    CHEAP += " annotationlib ctypes._layout"
AWAKE = ["hangwatch.inside.agent"]
WATCHING = [*AWAKE, "hangwatch.inside.watchdog", "hangwatch.inside.census.taking"]
KEEPER = ["hangwatch.cli.run"]
SUPERVISOR = [*KEEPER, "hangwatch.supervise.modes.run"]


def loaded_by(names, after=""):
    """Return the modules that these bring into a new interpreter."""
    source = f"""
import sys
for name in {after.split()}: __import__(name)
before = set(sys.modules)
for name in {names}: __import__(name)
print(*set(sys.modules) - before)
"""
    return set(subprocess.check_output([sys.executable, "-c", source], text=True).split())


@pytest.mark.parametrize("names, most", [(AWAKE, 63), (WATCHING, 96)])
def test_a_process_of_the_job_imports_little(names, most):
    loaded = loaded_by(names, after=CHEAP)
    assert {name for name in loaded if not name.startswith("hangwatch")} == set()
    assert len(loaded) <= most  # Each takes about 0.15 ms, of a budget of 15.


def test_the_keeper_leaves_the_rest_to_the_supervisor():
    unwanted = {"dataclasses", "inspect", "subprocess", "hangwatch.model", "hangwatch.capture"}
    assert loaded_by(KEEPER) & unwanted == set()


def test_the_supervisor_imports_nothing_large_that_it_can_do_without():
    unwanted = {"asyncio", "email", "hashlib", "html", "importlib.metadata", "logging", "ssl"}
    unwanted |= {"multiprocessing", "hangwatch.capture.logs", "hangwatch.inside.agent"}
    assert loaded_by(SUPERVISOR) & unwanted == set()
