"""Waits that the outside world may end at any time: sockets, named pipes, terminals and files."""

from __future__ import annotations

from hangwatch.diagnose.finding import Rule
from hangwatch.diagnose.graph import Fault, Wait
from hangwatch.diagnose.hang_rules import hang_rule
from hangwatch.diagnose.views import ThreadView
from hangwatch.diagnose.waits import wakers
from hangwatch.model.snapshot import End

_SOCKET = hang_rule(
    "hang.socket",
    "io-stall",
    matches="the waits end at a socket",
    means="the server does not answer, or the network drops what is sent",
    help="give this request a timeout and a retry, and check that the peer is healthy",
)
_NO_CLIENT = hang_rule(
    "hang.no-client",
    "io-stall",
    matches="the waits end at a listening TCP socket",
    means="the job serves, and no client has connected",
    help="check that its client runs and has this address, or move the server to a thread",
)
_FIFO = hang_rule(
    "hang.fifo",
    "io-stall",
    matches="the waits end at a named pipe, or at a pipe from outside the job",
    means="the program at its other end has not opened it, or sends nothing",
    help="a named pipe blocks until its other end is opened and used; check on that program",
)
_FIFO_FULL = hang_rule(
    "hang.fifo-full",
    "pipe-full",
    matches="the waits end at a write to a named pipe",
    means="the program at its other end has stopped reading",
    help=_FIFO.help,
)
_TERMINAL = hang_rule(
    "hang.terminal",
    "io-stall",
    matches="the waits end at a terminal that shows no prompt",
    means="its output is paused, or nobody reads it",
    help="press Ctrl-Q there if output is paused",
)
_FILE = hang_rule(
    "hang.file-system",
    "io-stall",
    matches="the waits end at a file, or at a page of a mapped file",
    means="the file system's server or daemon does not answer",
    help=(
        "the file system does not answer. Check its server or daemon; copying the data to a local "
        "disk takes it out of the job's path"
    ),
)
_SLOW_HELP = (
    "the transfer is slow, or has no end. If it is meant to take so long, raise --busy-timeout, or "
    "mark it with hangwatch.phase()"
)
_FILE_VERBS = {"fault": "read a mapped page of", "poll": "read"}


def wait_on(thread: ThreadView, end: End) -> Wait:
    """Return the thread's wait on this end, which is never proven."""
    rule, does = _describe(end, thread.call.name if thread.call else "read")
    # A server in the job itself may be at work on the answer, or be stuck for a reason of its own.
    servers = wakers.threads_of(thread.node.holding(end.answerer))
    on = [one for one in servers if one is not thread and not one.is_idle_worker]
    is_on_mount = end.kind == "file" and bool(end.mount)
    summary = does if rule is _NO_CLIENT else f"{does}, and gets no answer"
    is_held_up = bool(end.listener and on)  # Whatever keeps the server from accepting is the cause.
    fault = Fault(rule, summary, evident=not is_held_up, node_at_fault=is_on_mount)
    if thread.works and thread.node.snapshot.watched_s:
        fault = Fault(
            rule, f"{does}, and gets answers, but makes no step", _SLOW_HELP, evident=True
        )
    return Wait(does, on, timed=thread.has_timeout, fault=fault)


def _describe(end: End, call: str) -> tuple[Rule, str]:
    if end.kind == "tcp" and (end.peer or "").endswith(":0"):  # Only a listener has no peer's port.
        return _NO_CLIENT, "waits for a client to connect"
    if end.kind in ("tcp", "unix", "socket"):
        verb = "to send to" if end.writing else "for data from"
        if call == "connect":
            verb = "to connect to"
        return _SOCKET, f"waits {verb} {end.peer or 'a socket'}"
    if end.kind in ("fifo", "pipe"):
        other = "a reader" if end.writing else "the other end"
        name = "a pipe from outside the job" if end.kind == "pipe" else f"the FIFO {end.target}"
        rule = _FIFO_FULL if end.kind == "fifo" and call == "write" else _FIFO
        return rule, f"waits for {other} of {name}"
    if end.kind == "terminal":
        return _TERMINAL, f"waits on the terminal {end.target}"
    does = f"waits to {_FILE_VERBS.get(call, call)} {end.target or 'a file'}"
    return _FILE, f"{does}, on the {end.mount}" if end.mount else does
