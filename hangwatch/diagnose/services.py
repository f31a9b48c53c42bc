"""Tells the processes that merely run beside the trainers from those that a trainer may wait for.

A service runs until it is stopped, as TensorBoard, an inference server or a monitor does. Its work
keeps a stall alive only if a trainer's wait could be for it.
"""

from __future__ import annotations

from collections.abc import Iterable

from hangwatch import known, known_runtimes
from hangwatch.diagnose.graph import Basis, Wait
from hangwatch.diagnose.views import ProcessView, ThreadView
from hangwatch.model.loops import Loop

_SERVING = (
    ("socketserver", "serve_forever"),
    ("asyncio.base_events", "run_forever"),
    ("asyncio.runners", "run"),
    *known_runtimes.WORKER_MAINS,
)
_SOCKETS = ("tcp", "unix", "socket")
_ADVANCED_WITHIN_S = 60.0
_MONITOR_LOAD = 0.05  # of a core. A script that only watches takes less.


def is_service(process: ProcessView) -> bool:
    """Return whether it loops without end, or listens on a port and loops until it is told."""
    return process.job.once((is_service, process), lambda: _is_service(process))


def _is_service(process: ProcessView) -> bool:
    main = process.main
    if process.data.is_worker or process.data.steps or main.is_launcher:
        return False
    if is_runtime_daemon(process):
        return True
    if not main.frames:
        return process.data.listens and not process.is_python
    sites = [main.site(frame) for frame in main.frames]
    loops = [loop for site in sites if site for loop in site.loops if loop.is_open]
    if any(map(_is_endless, loops)):
        return True
    return _is_behind_a_port(process) and (bool(loops) or main.runs(_SERVING))


def _is_endless(loop: Loop) -> bool:
    return not (loop.condition or loop.iterable or loop.exits or loop.trains)


def _is_behind_a_port(process: ProcessView) -> bool:
    """Return whether it listens, or is an engine of a server that does."""
    parent = process.parent
    return process.data.listens or bool(parent and parent.data.listens and is_service(parent))


def is_runtime_daemon(process: ProcessView) -> bool:
    """Return whether it is one of Ray's own programs, and runs no tasks."""
    frames = process.main.frames
    is_rays_script = bool(frames) and frames[-1].package == "ray" and not process.is_runtime_worker
    return is_rays_script or process.data.name in known_runtimes.RAY_DAEMONS


def only_keeps_house(thread: ThreadView) -> bool:
    """Return whether it is a service's, and does no more than a little work now and then."""
    if is_runtime_daemon(thread.process):  # It always talks, and writes its log.
        return not thread.is_steady
    advanced_s = thread.data.advanced_s
    advances = advanced_s is not None and advanced_s < _ADVANCED_WITHIN_S
    is_quiet = thread.is_light and not advances and not thread.process.data.gpu_percent
    return is_quiet and is_service(thread.process)


def is_upkeep(thread: ThreadView) -> bool:
    """Return whether it only keeps house in a server that is not the user's own program."""
    return only_keeps_house(thread) and not runs_users_program(thread.process)


def without_housekeepers(children: list[ProcessView]) -> list[ProcessView]:
    """Return the children that a wait for any child is likely to be for."""
    return [one for one in children if not all(map(only_keeps_house, one.threads))] or children


def possible_helpers(waiter: ThreadView, others: Iterable[ThreadView]) -> list[ThreadView]:
    """Return those threads of other processes that a sleep, a poll or a native wait may be for."""
    return [other for other in others if _may_help(waiter, other)]


def _may_help(waiter: ThreadView, other: ThreadView) -> bool:
    process = other.process
    if not is_service(process) or _was_started_in_the_pause(process, waiter):
        return True
    if _sleeps_once(waiter):
        return False
    # The user's own loop may be making, bit by bit, the very thing that is polled for.
    return not is_upkeep(other)


def may_be_awaited(service: ThreadView, waiter: ThreadView, wait: Wait) -> bool:
    """Return whether a wait that names nobody in the job could be for this service's work."""
    if wait.basis is not Basis.OPEN or wait.spins or waiter.is_in(known.THREAD_WAIT):
        return False
    ends = waiter.call.ends if waiter.call else ()
    sockets = [end for end in ends if end.kind in _SOCKETS]
    if sockets:
        node = waiter.node
        peers = [one for end in sockets for one in node.holding(end.other_end or end.listener)]
        if not set(peers).intersection(service.process.lineage):
            return _works_for_user(service)  # The peer may be a broker between the two.
    elif any(end.kind == "fifo" for end in ends) and not wait.on:
        return _works_for_user(service)  # It may open its end once it has something to send.
    elif wait.on or (ends and all(end.kind != "other" for end in ends)):
        return False
    return _may_help(waiter, service)


def _works_for_user(service: ThreadView) -> bool:
    """Return whether the user's own program computes or moves data."""
    computes = (service.data.load or 0.0) >= _MONITOR_LOAD
    return runs_users_program(service.process) and (computes or not only_keeps_house(service))


def _was_started_in_the_pause(process: ProcessView, waiter: ThreadView) -> bool:
    age_s = process.data.age_s
    return age_s is None or age_s < waiter.node.evidence.progress.stalled_s


def _sleeps_once(thread: ThreadView) -> bool:
    """Return whether it is in a single sleep, which no other process can end."""
    site = thread.site(thread.blamed)
    may_poll = site is None or site.loop not in (None, "training", "batches")
    has_woken = thread.data.asleep_s < thread.data.unchanged_s or bool(thread.data.samples)
    return thread.calls("sleep") and not may_poll and not has_woken


def runs_users_program(process: ProcessView) -> bool:
    """Return whether it has code of the user's, other than the script that pip made to start it."""
    frames = [frame for thread in process.threads for frame in thread.frames]
    own = [frame for frame in frames if frame.is_users or frame.file == "<string>"]
    return any(frame.file.rpartition("/")[0].rpartition("/")[2] != "bin" for frame in own)
