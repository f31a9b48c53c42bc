"""Errors that say that no file descriptor is left, or that a port is taken."""

from __future__ import annotations

import errno
import re

from hangwatch import known
from hangwatch.diagnose.errors.patterns import Pattern, os_error
from hangwatch.diagnose.errors.rule import Case, Details, ErrorRule
from hangwatch.model.error import OpenFiles

NO_DESCRIPTOR = (
    *os_error(errno.EMFILE, "Too many open files"),
    Pattern("RuntimeError", "unable to open shared memory object <*: Too many open files (24)"),
    Pattern("RuntimeError", "Too many open files. Communication", raised_in="torch.utils.data"),
    # The kernel drops a descriptor that the receiver has no room for.
    Pattern("RuntimeError", "received 0 items of ancdata"),
)
_PORT = re.compile(r"(?:port:? |\]:)(\d+)")


def _measured(case: Case) -> OpenFiles | None:
    """Return the measurement, which the job takes once for a whole chain of exceptions."""
    for raised in (case.raised, *case.error.chain):
        if raised.open_files:
            return raised.open_files
    return None


def _mostly_tensors(case: Case) -> bool:
    files = _measured(case)
    return files is not None and files.share >= 0.5 and files.commonest == "shared memory"


def _open_files(case: Case) -> Details:
    files = _measured(case)
    if files is None:
        return Details()
    limit = (
        f"the process may have {files.limit:,} files open (the hard limit is {files.hard_limit:,})"
    )
    if files.share < 0.5:
        return Details((limit,))
    if files.commonest == "shared memory":
        return Details((f"{limit}, and most are tensors in shared memory",))
    if files.commonest.startswith("/"):
        return Details((f"{limit}, and most are files in {files.commonest}",))
    help_ = (
        "close the loaders, pools, children or connections that the job keeps making; if all are "
        "needed, raise the limit with `ulimit -n`"
    )
    return Details((f"{limit}, and most are of the kind {files.commonest}",), help_)


def _port(case: Case) -> Details:
    number = _PORT.search(case.raised.message)
    port = f"port {number[1]}" if number else "that address"
    return Details((f"another socket already holds {port}",))


_PORT_IN_USE = (
    Pattern("OSError", errno=errno.EADDRINUSE),
    Pattern("RuntimeError", "Address already in use", raised_in="torch.distributed"),
    Pattern("RuntimeError", "The server socket has failed to *EADDRINUSE"),
    Pattern("RuntimeError", "The server socket has failed to *Address already in use"),
)
RULES = (
    ErrorRule(
        "errors.tensors-hold-files",
        "exception",
        matches="a call fails with EMFILE, and most open files are shared memory",
        when=NO_DESCRIPTOR,
        only_if=_mostly_tensors,
        means="each tensor that comes from a worker holds a file open for as long as it is kept",
        details=_open_files,
        help=(
            "each tensor that comes from a worker holds a file open for as long as it is kept: "
            "clone() those that you keep, or call "
            'torch.multiprocessing.set_sharing_strategy("file_system"), or raise the limit with '
            "`ulimit -n`"
        ),
        source="https://github.com/pytorch/pytorch/issues/25691",
        retry=False,
    ),
    ErrorRule(
        "errors.too-many-files",
        "exception",
        matches="a call fails with EMFILE",
        when=NO_DESCRIPTOR,
        means="the process has as many files open as it may",
        details=_open_files,
        help=(
            "close files after use, in a `with`; if all are needed, raise the limit with "
            "`ulimit -n`"
        ),
        retry=False,
    ),
    ErrorRule(
        "errors.port-taken-by-parent",
        "exception",
        matches="a port is in use, for a child that imports the script",
        when=_PORT_IN_USE,
        only_if=lambda case: any(frame.is_in(known.MAIN_IMPORT) for frame in case.raised.frames),
        means="a child that is not forked runs the script's top level again, as its parent has",
        help='put this line and the training under `if __name__ == "__main__":`',
        source="Lib/multiprocessing/spawn.py in CPython",
        retry=False,
    ),
    ErrorRule(
        "errors.port-in-use",
        "exception",
        matches="a call fails with EADDRINUSE, or torch's store says so",
        when=_PORT_IN_USE,
        means="another socket already holds the port",
        details=_port,
        help=(
            "give each job a port of its own (--master-port or MASTER_PORT), and open any other "
            "server on one rank only. `hangwatch clean` shows the ports that leftovers of a dead "
            "job hold"
        ),
        source="torch/csrc/distributed/c10d/socket.cpp in PyTorch",
    ),
)
