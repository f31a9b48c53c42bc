"""Sockets whose other end is in this job, where nobody is left to serve it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hangwatch import known
from hangwatch.diagnose.graph import Fault, Wait
from hangwatch.diagnose.hang_rules import hang_rule
from hangwatch.diagnose.views import ProcessView, ThreadView
from hangwatch.diagnose.waits import io, running, wakers
from hangwatch.model.snapshot import End

_CLOSE_COPIES = (
    "To get an error in place of this hang, close the server's end of the socket in every other "
    "process right after the fork, or read with a timeout"
)

_SERVER_ENDED = hang_rule(
    "hang.server-ended",
    "io-stall",
    matches="a thread waits on a socket whose server, a part of the job, has ended",
    means="a fork left a copy of the server's socket open, so no error comes",
    help=f"find out why it ended. {_CLOSE_COPIES}",
)
_CONNECTION_DESERTED = hang_rule(
    "hang.connection-deserted",
    "queue-starved",
    matches="a thread waits on a multiprocessing connection whose other side has ended",
    means="a fork left a copy of the other end open, so no error comes",
    help=_SERVER_ENDED.help,
)
_LIBRARY_PEER_ENDED = hang_rule(
    "hang.library-peer-ended",
    "io-stall",
    matches="a thread sends or receives through a library such as ZeroMQ, and a child has ended",
    means="the library tries to reach its peer for ever",
    help=(
        "if that process was to answer, find out why it ended. Receive with a timeout, and check "
        "that it is alive each time that runs out"
    ),
)


class _Ending(NamedTuple):
    sentence: str
    is_error: bool


def deserted(thread: ThreadView) -> Wait | None:
    """A closed socket would end the wait, so this needs a copy of it that a fork left open."""
    ends = thread.call.ends if thread.call and thread.calls("read", "write", "poll") else ()
    if len(ends) != 1:
        return None
    if ends[0].kind == "other":
        return _through_library(thread)
    end = ends[0]
    holders = thread.node.holding(end.answerer)
    wait = io.transfer(thread) if end.kind in ("tcp", "unix") and holders else None
    if wait is None:
        return None
    others = [one for one in wakers.threads_of(holders) if one is not thread]
    endings = _endings(thread, holders)
    if not endings or any(_may_serve(one, end) for one in others):
        return None
    does = f"waits on a connection to {end.peer}" if end.peer else "waits on a connection"
    copies = wakers.names(holders)
    fact = f"the other end is still open in {copies}, where no thread uses it"
    if end.listener:
        fact = f"it was never accepted: {copies} has the listening socket, but does not accept"
    fault = Fault(
        _CONNECTION_DESERTED if thread.top_frames(known.CONNECTIONS) else _SERVER_ENDED,
        f"{does} that nobody is left to answer: {endings[0].sentence}",
        f"fix that error. {_CLOSE_COPIES}" if endings[0].is_error else "",
        evident=True,
        facts=(fact,),
    )
    return replace(wait, does=does, on=[], may_wake=[*wait.on, *wait.may_wake], fault=fault)


def _through_library(thread: ThreadView) -> Wait | None:
    """ZeroMQ hides its sockets behind a thread of its own, and tries to reconnect for ever."""
    endings = wakers.ended_children(thread.process)
    methods = [called.rpartition(".")[2] for called in thread.called_at(0) if "." in called]
    transfers = any(method.startswith(("recv", "send")) for method in methods)
    if not endings or not transfers or thread.process.children:
        return None
    does = "waits for a message on a library's socket"
    fault = Fault(_LIBRARY_PEER_ENDED, f"{does}, and {endings[0]}")
    return replace(running.running_or_sleeping(thread), does=does, fault=fault)


def _endings(thread: ThreadView, holders: list[ProcessView]) -> list[_Ending]:
    """Return how the threads and the processes ended that may have had the other end."""
    evidence = thread.node.evidence
    failures = [past for one in holders for past in one.data.failures[-1:]]
    endings = [_Ending(wakers.describe_failure(past), is_error=True) for past in failures]
    family = dict.fromkeys([*holders, *(one.parent for one in holders if one.parent)])
    for process in family:
        for death in wakers.bad_endings(process):
            is_error = wakers.fatal_error(death, evidence) is not None
            sentence = wakers.describe_death(death, evidence)
            if death.outlived:
                sentence = f"some steps ago, {sentence}"
            endings.append(_Ending(sentence, is_error))
    return endings


def _may_serve(other: ThreadView, end: End) -> bool:
    """A thread that waits for something known, such as a join or its own socket, does not."""
    call = other.call
    if other.is_idle_worker and not other.runs(known.RESOURCE_SHARER):
        return False
    if call is None or other.works or call.name in ("accept", "sleep", "other", "open", "fault"):
        return True
    if any(one.target in (end.listener, end.other_end) for one in call.ends):
        return True
    return call.name == "futex" and not other.is_in(known.THREAD_JOIN + known.THREADS_EXIT)
