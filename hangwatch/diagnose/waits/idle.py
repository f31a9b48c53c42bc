"""Workers that wait to be given their next task."""

from __future__ import annotations

from hangwatch import known
from hangwatch.diagnose.graph import Basis, Wait
from hangwatch.diagnose.views import ThreadView


def idle_worker(thread: ThreadView) -> Wait | None:
    if not thread.is_idle_worker:
        return None
    if thread.serves_runtime:
        return Wait("is idle, and waits to be given work", basis=Basis.GUESS, spins=True)
    # A pool's own threads run the user's callbacks, when a task in one of its processes is done.
    tasks = []
    if thread.runs(known.POOL_LOOPS):
        mains = [process.main for process in thread.process.descendants()]
        tasks = [main for main in mains if main.runs(known.POOL_LOOPS) and not main.is_idle_worker]
    does = "is idle, and waits to be given work"
    spins = thread.has_timeout or thread.runs(known.POOL_UPKEEP)
    return Wait(does, basis=Basis.GUESS, may_wake=tasks, spins=spins)


def next_task(thread: ThreadView) -> Wait | None:
    """Recognise a watched process whose tasks come from a driver outside the watch."""
    node = thread.node
    call = thread.call
    if thread.process.data.pid != node.snapshot.root or call is None or thread.top_frames("torch."):
        return None
    ends = [end for end in call.ends if not end.writing] if call.name in ("read", "poll") else []
    needed = {call.semaphore, *(end.other_end for end in ends)}
    # A manager or a broker stands between the two, and is no parent of the worker.
    is_relayed = bool(thread.top_frames(known.CONNECTIONS)) and any(
        not node.holding(end.answerer) for end in ends
    )
    if is_relayed or needed.intersection(node.snapshot.driver_has):
        return Wait("waits for a driver outside the watch", excused=True)
    return None
