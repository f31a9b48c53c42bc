import collections
import importlib.util
import os
import uuid
from pathlib import Path

import pytest
from harness import Sandbox, wait_until


def pytest_collection_modifyitems(items):
    if importlib.util.find_spec("torch") is None:
        for item in items:
            if item.get_closest_marker("torch"):
                item.add_marker(pytest.mark.skip(reason="torch is not installed"))
    if os.environ.get("PYTEST_XDIST_WORKER"):
        _interleave_files(items)


def _interleave_files(items):
    """Some files mostly wait and others mostly import torch; mixed, they keep the load even."""
    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path].append(item)
    shares = {
        item: (number + 0.5) / len(tests)
        for tests in by_file.values()
        for number, item in enumerate(tests)
    }
    items.sort(key=shares.get)


@pytest.fixture
def sandbox(tmp_path):
    box = Sandbox(tmp_path)
    yield box
    box.close()


@pytest.fixture
def memory_cap(sandbox):
    """A function from megabytes to a command prefix that enters a capped child of our cgroup."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, kinds, path in rows if "memory" in kinds.split(",")), None)
    parent = Path(f"/sys/fs/cgroup/memory{own}")
    if own is None or not os.access(parent, os.W_OK):
        pytest.skip("needs a writable cgroup v1 memory controller")
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        pytest.skip("needs a machine without swap")
    group = parent / f"test-{uuid.uuid4().hex}"
    group.mkdir()

    def cap(megabytes):
        (group / "memory.limit_in_bytes").write_text(str(megabytes << 20))
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]

    yield cap
    sandbox.close()
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
    group.rmdir()
