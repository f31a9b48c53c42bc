"""Two threads of a rank that use one process group, and come in another order on another rank."""

from __future__ import annotations

from typing import NamedTuple

from hangwatch.diagnose.collectives import compare
from hangwatch.diagnose.collectives.parting.calls import Call, calls_of
from hangwatch.diagnose.collectives.parting.why import Why
from hangwatch.diagnose.graph import Fault
from hangwatch.diagnose.views import ThreadView
from hangwatch.model.dumps import DEFAULT_GROUP

_CHECKPOINT = "torch.distributed.checkpoint"
_CHECKPOINT_HELP = (
    'give the checkpoint a process group of its own: call dist.new_group(backend="gloo") once on '
    "every rank, and pass that as the process_group of async_save"
)


class Race(NamedTuple):
    """Two calls of one rank's threads, of which another rank made the second one first."""

    first: Call
    second: Call
    rival: Call  # what the other rank made in the place of `first`


def find(one: Call, other: Call) -> Race | None:
    """Return the race that has parted two ranks, which have come to a stop in these calls."""
    if not one.data.backend or one.lane != other.lane:
        return None
    own = _in_lane(one)
    theirs = _in_lane(other)
    stop = min(one.data.sequence, other.data.sequence)
    shared = sorted(own.keys() & theirs.keys())
    # A swap that the ranks have got over is not what holds them up.
    settled = [place for place in shared if place < stop and _is_settled(own[place], theirs[place])]
    last_settled = max(settled, default=0)
    for place in shared:
        if place > last_settled and not _pair_up(own[place], theirs[place]):
            # Only the first calls that differ count. Whatever parted them has shifted the rest.
            return _race(own, theirs[place]) or _race(theirs, own[place])
    return None


def _in_lane(call: Call) -> dict[int, Call]:
    return {one.data.sequence: one for one in calls_of(call.thread) if one.lane == call.lane}


def _pair_up(one: Call, other: Call) -> bool:
    """Return whether two ranks' like threads made like calls, if perhaps from different lines."""
    return one.starter == other.starter and compare.agree(one.data, other.data)


def _is_settled(one: Call, other: Call) -> bool:
    return _pair_up(one, other) and not one.data.pending and not other.data.pending


def _race(calls: dict[int, Call], rival: Call) -> Race | None:
    """Return the race, if this rank has made the rival's call too, but after another thread's."""
    from_there = [calls[place] for place in sorted(calls) if place >= rival.data.sequence]
    second = compare.overtaken(
        from_there, rival, lambda call: call.signature, lambda call: call.starter
    )
    return Race(from_there[0], second, rival) if second else None


def explain(race: Race) -> Why:
    """Return the reason, which names both threads."""
    first = race.first
    second = race.second
    because = (
        f"two threads use {_group(first)} at once: on rank {first.rank}, {_doing(first)} before "
        f"{_doing(second)}, while on rank {race.rival.rank} the latter came first"
    )
    return _advised(because, first, second)


def unrecorded_race(first: Call, second: Call) -> Fault:
    """Return the fault of two threads that wait in one group, though the ranks' records agree.

    Under gloo, two calls that race can be numbered in another order than they were recorded in.
    """
    why = _advised(f"{_doing(first)}, and {_doing(second)}", first, second)
    summary = f"has two threads in collectives of {_group(first)} at once, and neither completes"
    return Fault(why.rule, summary, why.advice, blame=first.thread, facts=(why.because,))


def _group(call: Call) -> str:
    return "the default group" if call.data.group == DEFAULT_GROUP else f"group {call.data.group}"


def _advised(because: str, first: Call, second: Call) -> Why:
    background = second if first.starter is None else first
    if any(frame.module.startswith(_CHECKPOINT) for frame in background.frames):
        return Why("threads", because, _CHECKPOINT_HELP)
    return Why("threads", because)


def _doing(call: Call) -> str:
    place = f" at {call.blamed.place}" if call.blamed else ""
    return f"{_thread(call)} called {call.function}{place}"


def _thread(call: Call) -> str:
    """Return the name of the thread that made a call, or else the function that it ran."""
    if call.starter is None:
        return "the training thread"
    thread = maker(call)
    if thread and thread.data.name:
        return f"thread {thread.data.name!r}"
    return f"the thread that ran {call.frames[-1].function}"


def maker(call: Call) -> ThreadView | None:
    """Return the thread that made a call, unless it has ended."""
    if call.starter is None:
        return call.process.training_thread
    thread = call.process.by_ident(call.data.thread)
    # A later thread may have been given the ident of one that has ended.
    if thread and call.starter in [(frame.file, frame.function) for frame in thread.frames]:
        return thread
    return None
