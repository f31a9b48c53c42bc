"""Waits for the results of pools and futures, and pools that have lost one of their threads."""

from __future__ import annotations

import signal
from dataclasses import replace

from hangwatch import known
from hangwatch.diagnose.errors import transfers
from hangwatch.diagnose.graph import Basis, Fault, Wait
from hangwatch.diagnose.hang_rules import hang_rule
from hangwatch.diagnose.views import ProcessView, ThreadView
from hangwatch.diagnose.waits import joins, queues, wakers
from hangwatch.model.frame import Frame, blamed_frame
from hangwatch.model.snapshot import PastThread

_DOES = "waits for a pool's results"

_NESTED = hang_rule(
    "hang.task-awaits-own-pool",
    "queue-starved",
    matches="the waits end at a result whose pool has only workers that wait themselves",
    means="the tasks that fill the pool wait for tasks that are queued behind them",
    help="a task must not wait for another task of the same pool; submit it from outside",
)
_WORKER_ENDED = hang_rule(
    "hang.pool-worker-ended",
    "queue-starved",
    matches="a thread waits for a pool's task that no worker is running",
    means="the worker that had the task has exited or was killed",
    help=(
        "multiprocessing.Pool never retries the task of a worker that exits. Raise an ordinary "
        "exception in place of exiting, or use concurrent.futures.ProcessPoolExecutor, which "
        "notices"
    ),
)
_NOT_RUN = hang_rule(
    "hang.future-not-run",
    "queue-starved",
    matches="a thread waits for a result, and all workers of the pools in sight are idle",
    means="the task never reached a worker, or the future is one that other code was to complete",
    help=(
        "check that the task was submitted to a pool that still runs. If your own code completes "
        "the future, call set_result() or set_exception() on every path"
    ),
)
_RESULT_THREAD_DIED = hang_rule(
    "hang.pool-result-thread-died",
    "queue-starved",
    matches="a thread waits for a multiprocessing.Pool that has lost its thread for results",
    means="that thread died of an error in a callback, or of a result that cannot be unpickled",
    help=(
        "fix that error. A callback must catch its own errors, since it runs on the thread that "
        "takes in all of the pool's results"
    ),
)
_UNSEEN_HELP = (
    "look for its traceback in the job's output. It dies of a result or an exception that cannot "
    "be unpickled, such as one whose __init__ takes other arguments than it passes on, or of an "
    "error in a callback"
)
_OUTLIVES_TERMINATE = hang_rule(
    "hang.pool-outlives-terminate",
    "exit-hang",
    matches="a pool's terminate() waits for a worker that has a handler for SIGTERM",
    means="the worker notes the signal, and does not exit",
    help=(
        "call close() and join() on the pool before it is terminated, as at the end of its `with` "
        "block. Or restore signal.SIG_DFL for SIGTERM in its initializer: a forked worker inherits "
        "the parent's handler, such as Lightning's"
    ),
)
_POLLED = hang_rule(
    "hang.pool-polled",
    "busy-loop",
    matches="the waits end at a loop that polls for a pool's results",
    means="the pool's workers wait too, so no result comes",
    help="give the loop a deadline",
)


def pool(thread: ThreadView) -> Wait | None:
    wait = _result(thread) or _poll(thread)
    if not _has_lost_result_thread(thread.process):
        return wait
    if thread.runs(known.POOL_UPKEEP):  # It spins for as long as results lie unread.
        return Wait("polls for the pool's tasks to end", timed=True, spins=True)
    if wait is None and thread.top_frames(known.POOL):
        wait = joins.thread_join(thread) or joins.process_join(thread)
    if wait is None:
        return None
    fault = _without_results(thread.process)
    return replace(wait, does=_DOES, on=[], may_wake=[*wait.on, *wait.may_wake], fault=fault)


def termination(thread: ThreadView) -> Wait | None:
    """terminate() sends TERM and joins, which never ends if a worker only notes the signal."""
    wait = joins.process_join(thread) if thread.is_in(known.POOL_TERMINATE) else None
    if wait is None:
        return None
    workers = [one for one in wait.on if isinstance(one, ThreadView)]
    deaf = [one for one in workers if signal.SIGTERM in (one.process.data.handlers or ())]
    if not deaf:
        return None
    summary = f"terminates a pool, but {wakers.names(deaf)} handles SIGTERM and does not exit"
    return replace(wait, fault=Fault(_OUTLIVES_TERMINATE, summary, evident=True))


def _result(thread: ThreadView) -> Wait | None:
    """Recognise the wait for the result of a pool's task, or for a future."""
    in_pool = thread.inside(known.POOL_RESULT)
    in_future = thread.inside(known.FUTURE_RESULT)
    if in_pool is None and in_future is None:
        return None
    process = thread.process
    keys = {ref.key for ref in thread.data.refs if ref.depth == in_future and ref.kind == "future"}
    running = [one for one in process.threads if _runs_future(one, keys)]
    workers = _worker_processes(thread, in_pool, is_run_by_threads=bool(running))
    members = [one for one in process.threads if one.runs(known.POOL_LOOPS)]
    members += [worker.main for worker in workers]
    if in_future is not None and not members:
        return queues.fed_by_threads(thread, in_future, queues.Awaited.FUTURE)

    all_are_running = bool(keys) and len(running) == len(keys)
    busy = running if all_are_running else [one for one in members if not one.is_idle_worker]
    does = f"waits for the result of a {'future' if in_pool is None else 'pool task'}"
    if busy:
        summary = f"{does}, which needs a worker that is itself waiting"
        is_nested = thread in members
        fault = Fault(_NESTED if is_nested else queues.MUTUAL, summary, vague=not is_nested)
    elif workers:
        fault = _run_by_nobody(process, does, is_future=in_pool is None)
    elif members:
        fault = Fault(_NOT_RUN, f"{does} that no worker is running", vague=True)
    else:
        fault = queues.nobody_feeds(thread, does, [])

    may_wake = members
    if in_pool is None and not (running and busy == running):
        # A bare Future may be finished by any thread that can reach it.
        may_wake = members + wakers.who_reaches(thread.siblings, keys).likely
    return Wait(
        f"{does}, from {wakers.names(busy)}" if busy else does,
        busy,
        basis=Basis.ANY_THREAD if busy or fault.kind == "fork-deadlock" else Basis.GUESS,
        may_wake=may_wake,
        bystanders=thread.siblings,
        timed=thread.has_timeout,
        fault=fault,
    )


def _run_by_nobody(process: ProcessView, does: str, is_future: bool) -> Fault:
    summary = f"{does} that no worker is running"
    if is_future:  # An executor notices when one of its workers ends.
        return Fault(_NOT_RUN, summary)
    endings = wakers.ended_children(process)
    return Fault(_WORKER_ENDED, f"{summary}: its worker most likely ended", facts=tuple(endings))


def _runs_future(thread: ThreadView, keys: set[str]) -> bool:
    return any(ref.expr == "self.future" and ref.key in keys for ref in thread.data.refs)


def _worker_processes(
    thread: ThreadView, in_pool: int | None, is_run_by_threads: bool
) -> list[ProcessView]:
    ref = thread.ref(in_pool)
    processes = thread.node.processes
    if ref and ref.members:
        return [processes[pid] for pid in ref.members if pid in processes]
    if is_run_by_threads:
        return []
    return [one for one in thread.process.descendants() if one.main.runs(known.POOL_LOOPS)]


def _has_lost_result_thread(process: ProcessView) -> bool:
    """A pool's thread for results outlives that for tasks, unless it dies.

    An earlier pool may have lost its thread, and have been replaced by a sound one.
    """
    for_results = sum(one.runs(known.POOL_RESULTS) for one in process.threads)
    for_tasks = sum(one.runs(known.POOL_TASKS) for one in process.threads)
    return for_results < for_tasks or (for_results == 0 and _failure(process) is not None)


def _failure(process: ProcessView) -> PastThread | None:
    for past in reversed(process.data.failures):
        if any(frame.is_in(known.POOL_RESULTS) for frame in past.frames):
            return past
    return None


def _without_results(process: ProcessView) -> Fault:
    lead_in = f"{_DOES}, but the thread that takes them in"
    failure = _failure(process)
    if failure is None:  # Only a watchdog sees the error.
        return Fault(_RESULT_THREAD_DIED, f"{lead_in} is gone", _UNSEEN_HELP, evident=True)
    summary = f"{lead_in} died of {failure.error}"
    fault = Fault(_RESULT_THREAD_DIED, summary, evident=True, frame=blamed_frame(failure.frames))
    cause = transfers.of_result(failure.error or "")
    return replace(fault, rule=cause.rule, help=cause.help, facts=cause.facts) if cause else fault


def _poll(thread: ThreadView) -> Wait | None:
    """Recognise a loop that polls a pool, as datasets and joblib do in order to show progress."""
    process = thread.process
    owns_pool = any(one.runs(known.POOL_LOOPS) for one in process.threads)
    # The methods of a manager's proxies are compiled from strings.
    callers = [frame for frame in thread.frames if not frame.is_stdlib and frame.file != "<string>"]
    if not callers or not owns_pool or thread.runs(known.POOL_LOOPS):
        return None
    if not callers[0].is_in(known.POOL_POLLS) and not _loops_over_pool(thread, callers[0]):
        return None

    members = [*thread.siblings, *(child.main for child in process.descendants())]
    busy = [one for one in members if one.runs(known.POOL_LOOPS) and not one.is_idle_worker]
    if not busy and not _has_lost_result_thread(process):
        return None
    does = f"polls for the results of a pool, from {wakers.names(busy)}"
    fault = Fault(_POLLED, f"{does}, {queues.WAITS_TOO}", vague=True)
    return Wait(does, busy, basis=Basis.GUESS, timed=True, spins=True, fault=fault)


def _loops_over_pool(thread: ThreadView, caller: Frame) -> bool:
    """Return whether it rests in a `while` loop that has something which the pool has too."""
    site = thread.site(caller)
    # The kernel may have shown it in the instant between two sleeps.
    rests = thread.calls("sleep") or thread.line_calls("sleep") or thread.is_in(known.MANAGER_CALL)
    if not rests or site is None or site.loop != "while":
        return False
    if not thread.process.data.answered:  # Its variables are unseen, so go by what its loop asks.
        return any(called.endswith(".ready") for called in site.loop_calls)
    own = set(thread.data.reaches or ())
    pool_threads = [one for one in thread.siblings if one.runs(known.POOL_LOOPS)]
    return any(own.intersection(one.data.reaches or ()) for one in pool_threads)
