"""Recognisers. Each is given one thread, and returns its Wait, or None if it waits otherwise.

A new kind of wait is one file in calls/. The modules of this folder know the general waits that
those calls are built on.
"""

from __future__ import annotations

from hangwatch import debug
from hangwatch.diagnose.collectives.live import transfers, world
from hangwatch.diagnose.graph import Wait
from hangwatch.diagnose.views import RankGroup, ThreadView
from hangwatch.diagnose.waits import (
    calls,
    file_locks,
    idle,
    io,
    joins,
    launchers,
    loader,
    lock_files,
    native,
    polls,
    pools,
    process_locks,
    queues,
    rendezvous,
    reruns,
    running,
    runtimes,
    sockets,
    stopped,
    thread_locks,
)
from hangwatch.model.snapshot import Gap

# The first to return a Wait wins, so a wait that wraps another comes before it. For example, a
# DataLoader waits through a queue, and a queue through a lock or a pipe.
_RECOGNISERS = (
    # What holds a thread up, whichever call it is in.
    stopped.stopped,
    stopped.prompt,
    launchers.remote,
    idle.idle_worker,
    idle.next_task,
    native.interpreter_lock,
    running.short_of_memory,
    running.thrashing,
    # Ray and Dask, torch, and loops that poll.
    runtimes.call,
    launchers.launcher,
    loader.empty,
    loader.batch,
    reruns.script_run_again,
    rendezvous.joining,
    transfers.polled_transfer,
    world.collective,
    lock_files.polled_file,
    polls.poll,
    pools.pool,
    pools.termination,
    *calls.recognisers(),
    # What all other waits are built on.
    joins.exit_join,
    joins.thread_join,
    joins.process_join,
    joins.event_loop,
    queues.within_process,
    file_locks.file_lock,
    thread_locks.lock,
    process_locks.lock,
    queues.between_processes,
    sockets.deserted,
    io.transfer,
    native.native_wait,
)


def wait_of(vertex: ThreadView | RankGroup) -> Wait:
    """Return what a vertex waits for. A recogniser that raises becomes a gap."""
    if isinstance(vertex, RankGroup):
        return vertex.wait
    try:
        return runtimes.with_tasks(vertex, _recognise(vertex))
    except Exception as error:
        what = f"the wait of {vertex.name}"
        debug.swallowed(f"recognising {what}")
        vertex.job.gaps.append(Gap(what, f"a bug in hangwatch raised {type(error).__name__}"))
        # No later recogniser is asked, since it could prove an inner wait that has a way out.
        return Wait("is in a wait that hangwatch failed to recognise", timed=True)


def _recognise(thread: ThreadView) -> Wait:
    for recognise in _RECOGNISERS:
        wait = recognise(thread)
        if wait is not None:
            return running.passing_through(thread, wait) or wait
    return running.running_or_sleeping(thread)
