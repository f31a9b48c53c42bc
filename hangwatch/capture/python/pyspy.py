"""Stacks from outside, through py-spy.

On Python 3.10, the id of a thread is read from glibc's record of it, which has been run on x86-64
only. With another C library such threads count as working, so only --busy-timeout applies to them.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hangwatch import debug, known, wire
from hangwatch.capture import deadline
from hangwatch.capture.linux import namespaces, proc, root
from hangwatch.model.frame import Frame
from hangwatch.model.snapshot import Gap, Ref, Thread

SECONDS = 2.0
NATIVE_SECONDS = 10.0  # It first reads the symbols of torch's libraries, hundreds of MB.
_MAX_OUTPUT_BYTES = 32 << 20
_REREADINGS = 2  # of stacks that look garbled
_USUAL_FILE = re.compile(r"<.+>.*|/.+|.+\.py")
_USUAL_FUNCTION = re.compile(r"[\w.<>]+")
_NONSENSE = "py-spy printed something other than stacks"
_MISSHAPEN = (TypeError, LookupError, ValueError, AttributeError, OverflowError)
# The files of CPython's own frames: from 3.12 where C calls Python, from 3.13 below an __init__.
_SHIMS = "<shim>", "__init__"
_OWN_CODE = re.compile(r"/hangwatch/(inside/|(__init__|linux|wire|debug)\.py)")
_WANTED_LOCALS = {
    known.WORKER_LOOP[0][1]: (known.WORKER_ID, known.WORKER_INDICES),
    known.SPAWNED_RANK[0][1]: (known.SPAWN_INDEX,),
    known.INIT_GROUP[0][1]: known.INIT_ARGUMENTS,
}
_TID_OFFSET = {"x86_64": 720, "aarch64": 208}.get(platform.machine())  # in glibc's struct pthread
_side_by_side = threading.Semaphore(max(4, len(os.sched_getaffinity(0))))


class Dump(NamedTuple):
    threads: list[Thread]  # A thread whose kernel id is unknown has tid 0.
    numbers: dict[str, tuple[int, ...]]  # the values of _WANTED_LOCALS, by name


# A stalled job may have hundreds of children without a watchdog, which do not move.
_MAX_KEPT = 4096
_dumps: dict[int, tuple[object, Dump]] = {}


def program() -> str | None:
    """py-spy is sought beside hangwatch first, since under pipx it is not on the PATH."""
    beside = [os.path.dirname(sys.executable), sysconfig.get_path("scripts")]
    folders = [*beside, f"{site.getuserbase()}/bin", os.environ.get("PATH", "")]
    return shutil.which(os.environ.get("HANGWATCH_PY_SPY", "py-spy"), path=":".join(folders))


def dump(pid: int, *, with_numbers: bool = False, seconds: float = SECONDS) -> Dump | Gap:
    """Read the stacks, or return the last reading if no thread has run since."""
    state = with_numbers, _run_times(pid)
    earlier_state, earlier = _dumps.get(pid, (None, None))
    if earlier and earlier_state == state:
        return earlier
    found = _dump(pid, with_numbers, seconds)
    if len(_dumps) >= _MAX_KEPT:
        _dumps.clear()
    if isinstance(found, Dump) and state[1] and state[1] == _run_times(pid):
        _dumps[pid] = state, found
    return found


def _run_times(pid: int) -> list[str] | None:
    """Return how long and how often each thread has run, unless the kernel does not count that."""
    tids = proc.numbered(f"/proc/{pid}/task")
    counts = [proc.read(f"/proc/{pid}/task/{tid}/schedstat") for tid in tids]
    return None if any(count[:2] in ("", "0 ") for count in counts) else counts


def _dump(pid: int, with_numbers: bool, seconds: float) -> Dump | Gap:
    # Without --nonblocking py-spy pauses its target, and hangs on one in D state. With it, a
    # target that moves can spoil a reading, so a failure gets a second, plainer try.
    options = ["--nonblocking", "--locals"] if with_numbers else ["--nonblocking"]
    data = _run(pid, *options, seconds=seconds)
    if isinstance(data, Gap) and data.remedy is None:
        data = _run(pid, "--nonblocking", seconds=seconds)
    if isinstance(data, Gap):
        return data
    try:
        data = _without_garbled(data, lambda: _run(pid, *options, seconds=seconds))
        outer = namespaces.outer_tids(pid)
        return Dump([_thread(pid, thread, outer) for thread in data], dict(_numbers(data)))
    except _MISSHAPEN:
        debug.swallowed("parsing py-spy's output")
        return Gap("py-spy's stacks", _NONSENSE)


def _without_garbled(threads: list[Any], read_again: Callable[[], Any]) -> list[Any]:
    """Return the stacks with no frame that was read from memory which had just been reused.

    Such a frame has any string for its file or function. Code can be given odd names too, so one
    is believed once two readings have it.
    """
    seen: set[tuple[str, str]] = set()
    for _ in range(_REREADINGS):
        odd = _odd_names(threads)
        if odd <= seen:
            return threads
        again = read_again()
        if isinstance(again, Gap):
            break
        seen |= odd
        threads = again
    garbled = _odd_names(threads) - seen
    for thread in threads:
        thread["frames"] = [one for one in thread["frames"] if _names(one) not in garbled]
    return threads


def _odd_names(threads: list[Any]) -> set[tuple[str, str]]:
    names = {_names(frame) for thread in threads for frame in thread["frames"]}
    return {(file, function) for file, function in names if not _is_usual(file, function)}


def _names(frame: dict[str, Any]) -> tuple[str, str]:
    return frame["filename"], frame["name"]


def _is_usual(file: str, function: str) -> bool:
    is_file = file in _SHIMS or (file.isprintable() and _USUAL_FILE.fullmatch(file))
    return bool(is_file and _USUAL_FUNCTION.fullmatch(function))


def kernel_id(pid: int, ident: int) -> int | None:
    """A thread's tid, which py-spy cannot tell on Python 3.10 without pausing its target.

    Python's ident is the address of the thread's struct pthread.
    """
    if _TID_OFFSET is None:
        return None
    tid = int.from_bytes(proc.memory(pid, ident + _TID_OFFSET, 4), sys.byteorder)
    return tid if os.path.exists(f"/proc/{pid}/task/{namespaces.outer_tid(pid, tid)}") else None


def native_frames(pid: int, tid: int) -> tuple[str, ...] | Gap:
    """The native frames above a thread's Python frames. This pauses the process for a moment."""
    data = _run(pid, "--native", seconds=NATIVE_SECONDS)
    if isinstance(data, Gap):
        return Gap("native frames", data.reason, data.remedy)
    names = []
    tids = tid, namespaces.inner_id(tid) or tid
    try:
        for frame in next((t["frames"] for t in data if t["os_thread_id"] in tids), ()):
            if not frame["module"]:
                break
            names.append(f"{frame['name'][:100]} ({os.path.basename(frame['module'])})")
    except _MISSHAPEN:
        debug.swallowed("parsing py-spy's output")
        return Gap("native frames", _NONSENSE)
    return tuple(names[:12])


def ptrace_remedy() -> str:
    scope = proc.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    capability = (
        "add the SYS_PTRACE capability (docker run --cap-add SYS_PTRACE; in Kubernetes, "
        "securityContext.capabilities.add)"
    )
    as_root = "run this command with sudo"
    if namespaces.is_container():
        as_root = f"{capability} and run this command as root"
    fixes = {
        "1": f"start the job under `hangwatch run` or the callback, or {as_root}",
        "2": f"have an administrator set it to 1, or {as_root}",
        "3": "only a reboot can lower it",
    }
    fix = f"in a container, {capability}"
    if scope in fixes:
        fix = f"kernel.yama.ptrace_scope is {scope}: {fixes[scope]}"
    return fix if scope == "1" else f"{fix}; `hangwatch run` works without ptrace"


def _run(pid: int, *options: str, seconds: float = SECONDS) -> Any:
    what = "py-spy's stacks"
    path = program()
    if path is None:
        return Gap(what, "py-spy is not installed", "pip install py-spy")
    try:
        argv = [path, "dump", "--json", *options, "--pid", str(pid)]
        with _side_by_side:
            done = deadline.run(argv, seconds, _MAX_OUTPUT_BYTES)
        if done.returncode == 0:
            return json.loads(done.stdout)
    except OSError as error:
        debug.swallowed("running py-spy")
        return Gap(what, str(error), "`hangwatch doctor` checks py-spy")
    except (ValueError, RecursionError):
        return Gap(what, _NONSENSE)
    if re.search("permission denied|not permitted", done.stderr, re.IGNORECASE):
        return Gap(what, "ptrace is denied", ptrace_remedy())
    return Gap(what, done.stderr.strip().partition("\n")[0][:200] or "py-spy failed")


def _thread(pid: int, data: dict[str, Any], outer_tids: dict[int, int]) -> Thread:
    folder = root.working_folder(pid)
    ident = int(data["thread_id"])
    stack = [
        frame
        for frame in data["frames"]
        if not _OWN_CODE.search(frame["filename"]) and frame["filename"] not in _SHIMS
    ]
    if len(stack) > wire.MAX_FRAMES:
        stack[wire.MAX_FRAMES // 2 : -wire.MAX_FRAMES // 2] = []
    frames = tuple(
        make_frame(frame["filename"], int(frame["line"]), frame["name"].rpartition(".")[2], folder)
        for frame in stack
    )
    tid = int(data["os_thread_id"] or kernel_id(pid, ident) or 0)
    tid = outer_tids.get(tid, tid)
    name = str(data["thread_name"] or "")
    holds_gil = bool(data["owns_gil"])
    refs = tuple(_lock_files(stack, folder))
    return Thread(tid, name, frames=frames, refs=refs, ident=ident, holds_gil=holds_gil)


def _lock_files(stack: list[dict[str, Any]], folder: str) -> Iterator[Ref]:
    """The path that a lock library holds in a variable. py-spy cuts a long one short with `...`."""
    for depth, frame in enumerate(stack):
        for package in known.LOCK_FILE_NAMES.keys() & frame["filename"].split("/"):
            shown = {local["name"]: local["repr"] or "" for local in frame.get("locals") or ()}
            name = known.LOCK_FILE_NAMES[package]
            if path := re.fullmatch(r'"(.+)(?<!\.\.\.)"', shown.get(name, "")):
                is_marker = known.SOFT_LOCK in shown.get("self", "")
                key = os.path.normpath(os.path.join(folder, path[1]))
                yield Ref(depth, name, "marker-file" if is_marker else "lock-file", key)


def _numbers(threads: list[dict[str, Any]]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for frame in (f for thread in threads for f in thread["frames"] if "/torch" in f["filename"]):
        wanted = _WANTED_LOCALS.get(frame["name"].rpartition(".")[2], ())
        for local in frame.get("locals") or ():
            if local["name"] in wanted and re.fullmatch(r"[\[\]\d,. ]+", local["repr"] or ""):
                yield local["name"], tuple(map(int, re.findall(r"\d+", local["repr"])))


def make_frame(file: str, line: int, function: str, folder: str) -> Frame:
    return Frame(file if file.startswith("<") else os.path.join(folder, file), line, function)
