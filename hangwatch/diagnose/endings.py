"""What the processes of a job are doing after Ctrl-C, or after the job's command has exited.

None of this is a verdict. It tells the supervisor what it may end.
"""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Container, Sequence
from typing import NamedTuple

from hangwatch import known
from hangwatch.diagnose.graph import Graph, Vertex
from hangwatch.diagnose.views import JobView, ProcessView, ThreadView
from hangwatch.diagnose.waits import wait_of
from hangwatch.model.evidence import Evidence

# A person types at these, and Ctrl-C only brings back their prompt.
_INTERPRETERS = ("pdb", "code", "_pyrepl", "IPython.terminal")
_INTERPRETER_LOOPS = ("interaction", "interact", "run_multiline_interactive_console")
# From outside, Python's and torch's own handlers for these look like the user's.
_ROUTINE_SIGNALS = {signal.SIGINT, signal.SIGCHLD}
_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGHUP}
_HELPER_COMMAND = re.compile(known.HELPER_COMMAND)
_UNDATED_SOCKETS = ("unix", "socket")  # The kernel does not say when these last sent.


class Rest(NamedTuple):
    """How a job stands after Ctrl-C."""

    idle_s: float  # since it last worked, or waited for something that it has asked for
    awaits_unseen: bool = False  # It waits for a rank out of sight, which may be saving.
    in_interpreter: bool = False


def rest_after_interrupt(
    evidence: Sequence[Evidence], called_since: Container[str], before: Evidence | None
) -> Rest:
    """Judge at the root of the waits whether an interrupted job is still at work.

    `called_since` has the TCP sockets on which it has sent since Ctrl-C. No other socket keeps
    such a time, so its wait is new unless the last snapshot `before` Ctrl-C shows it too.
    """
    job = JobView(evidence)
    awaited_before = _awaited_sockets(before) if before else set()
    graph = Graph(_leading_threads(job), wait_of)
    idle_s = min(min(n.snapshot.watched_s, n.evidence.progress.stalled_s) for n in job.nodes)
    for vertex, wait in graph.waits.items():
        idle_s = min(idle_s, _idle_s(graph, vertex))
        if wait.prompt:
            idle_s = 0.0
        if not isinstance(vertex, ThreadView) or wait.spins:
            continue
        if _awaits_answer(vertex, called_since, awaited_before):
            idle_s = 0.0
        if _works_between_sleeps(vertex, before):
            idle_s = 0.0
    return Rest(
        idle_s,
        awaits_unseen=any(wait.unseen for wait in graph.waits.values()),
        in_interpreter=any(_is_interpreter(one.main) for one in job.nodes[0].processes.values()),
    )


def find_stranded(evidence: Evidence, for_s: float) -> set[int]:
    """Return the pids that a job which exited 0 has left waiting for what can never come.

    These are the workers that have lost their parent, and the ranks that have lost a peer. Each
    has been idle for at least `for_s`.
    """
    job = JobView([evidence])
    ranks = _ranks_without_peer(job, evidence, for_s)
    workers = {one for one in job.processes if _is_idle_orphan(one, ranks, for_s)}
    while fed := {worker for worker in workers if _may_be_fed(worker, workers | ranks)}:
        workers -= fed
    return {process.data.pid for process in workers | ranks}


def may_yet_train(evidence: Evidence, uses_torch: Container[int]) -> set[int]:
    """Return the pids that are still importing, or that use torch and have more to do."""
    return {
        process.data.pid
        for process in JobView([evidence]).processes
        if _may_train(process, process.data.pid in uses_torch)
    }


def _leading_threads(job: JobView) -> list[ThreadView]:
    """Return the threads of the trainers and of what started them, or else of every process."""
    trainers = [one for one in job.processes if _trains(one)]
    if not trainers:
        return [process.main for process in job.processes]
    threads = [trainer.training_thread for trainer in trainers]
    return threads + [process.main for trainer in trainers for process in trainer.lineage]


def _trains(process: ProcessView) -> bool:
    return (process.data.is_rank or process.data.steps > 0) and not process.data.is_worker


def _idle_s(graph: Graph, vertex: Vertex) -> float:
    wait = graph.waits[vertex]
    idle_s = math.inf if wait.idle_s is None or wait.unseen else wait.idle_s
    if not isinstance(vertex, ThreadView) or wait.spins:
        return idle_s
    if vertex.data.state == "D":  # No counter moves during a long fsync.
        return 0.0
    return min(idle_s, vertex.idle_s)


def _awaited_sockets(evidence: Evidence) -> set[str]:
    """Return the files and sockets on which any thread of the snapshot is blocked."""
    processes = evidence.snapshot.processes if evidence.snapshot else ()
    calls = [thread.call for process in processes for thread in process.threads if thread.call]
    return {end.target for call in calls for end in call.ends}


def _awaits_answer(
    thread: ThreadView, called_since: Container[str], awaited_before: Container[str]
) -> bool:
    # In a native program, any thread may be the one that talks to the server.
    threads = [thread] if thread.process.data.python else thread.process.threads
    for end in (end for one in threads if one.call for end in one.call.ends):
        if end.target in called_since:
            return True
        is_outside = not thread.node.holding(end.answerer)
        if end.kind in _UNDATED_SOCKETS and is_outside and end.target not in awaited_before:
            return True
    return False


def _works_between_sleeps(thread: ThreadView, before: Evidence | None) -> bool:
    """Tell whether it sleeps in a loop that does more than wait, and did not before Ctrl-C.

    A short call to a server leaves no trace in the counters, and nor does a store to a mapped file.
    """
    site = thread.site(thread.blamed)
    if site is None or not site.loop_may_work or not thread.calls("sleep"):
        return False
    processes = before.snapshot.processes if before and before.snapshot else ()
    earlier = [one for process in processes for one in process.threads]
    return not any(one.tid == thread.data.tid and thread.blamed in one.frames for one in earlier)


def _is_interpreter(main: ThreadView) -> bool:
    if not main.frames:  # Until 3.13, Python's own prompt is written in C.
        return main.process.data.python and wait_of(main).prompt
    return any(
        frame.function in _INTERPRETER_LOOPS and frame.module.startswith(_INTERPRETERS)
        for frame in main.frames
        if not frame.is_users
    )


def _ranks_without_peer(job: JobView, evidence: Evidence, for_s: float) -> set[ProcessView]:
    """Return the ranks, if one is gone and all that are left wait in vain for one another."""
    if not any(death.is_rank for death in evidence.deaths):
        return set()
    threads = [rank.training_thread for rank in job.ranks]
    graph = Graph(threads, wait_of)
    if not all(graph.waits[thread].framework_timed for thread in threads):
        return set()
    if any(wait.unseen or _idle_s(graph, vertex) < for_s for vertex, wait in graph.waits.items()):
        return set()
    return set(job.ranks)


def _is_idle_orphan(process: ProcessView, ending: Container[ProcessView], for_s: float) -> bool:
    parent = process.parent
    if parent and _is_helper(parent):
        parent = parent.parent
    if parent is not None and parent not in ending:
        return False
    main = process.main
    if main.idle_s < for_s:
        return False
    if process.data.is_worker:
        return True  # Nobody is left to take its batches.
    if not _is_child_process(process):
        return False
    if _may_be_woken_by_signal(process) or any(one.idle_s < for_s for one in process.threads):
        return False
    closed = Graph(process.threads, wait_of).closed
    return all(_waits_in_vain(thread, closed) for thread in process.threads)


def _may_be_woken_by_signal(process: ProcessView) -> bool:
    """Tell whether it has a timer, or a handler that could set the user's code going."""
    data = process.data
    handlers = set(data.interrupting) - _ROUTINE_SIGNALS
    if not process.main.runs_users_code:
        handlers -= _ENDING_SIGNALS  # A pool's worker inherits these from the trainer.
    return data.has_alarm or data.native_timers > 0 or bool(handlers)


def _waits_in_vain(thread: ThreadView, closed: Container[Vertex]) -> bool:
    if thread.is_idle_worker:
        return True
    if thread.process.main.runs(known.MANAGER_LOOP) and not thread.runs_users_code:
        return any(frame.module.endswith(".managers") for frame in thread.frames)
    return thread in closed and not thread.has_timeout


def _is_child_process(process: ProcessView) -> bool:
    """Tell whether it runs a `multiprocessing.Process`."""
    return process.main.runs(known.OUTERMOST)


def _is_helper(process: ProcessView) -> bool:
    """Tell whether it is a fork server or a resource tracker, which ends with its last client."""
    return bool(_HELPER_COMMAND.search(process.data.command)) and not _is_child_process(process)


def _may_be_fed(worker: ProcessView, ending: Container[ProcessView]) -> bool:
    """Tell whether a process that stays could still give it work, as a daemonised trainer can."""
    if worker.data.is_worker:
        return False
    call = worker.main.call
    sharers = (
        [one for end in call.ends for one in worker.node.holding(end.other_end)] if call else []
    )
    if worker.main.runs(known.MANAGER_LOOP):
        sharers = [one for one in worker.job.processes if one.data.python and not _is_helper(one)]
    semaphores = set(worker.data.semaphores)
    sharers += [one for one in worker.job.processes if semaphores.intersection(one.data.semaphores)]
    return any(one not in ending and not _only_serves(one) for one in sharers)


def _only_serves(process: ProcessView) -> bool:
    return process.data.is_worker or process.main.runs(known.TASK_RUNNERS)


def _may_train(process: ProcessView, uses_torch: bool) -> bool:
    main = process.main
    if _is_child_process(process) and process.parent is None:
        return False
    if main.is_idle_worker or any(one.data.is_worker for one in process.lineage):
        return False
    if any("importlib" in frame.module for frame in main.frames):
        return True
    sites = [main.site(frame) for frame in main.frames if not frame.is_stdlib]
    return uses_torch and any(site.goes_on for site in sites if site)
