"""Processes that descend from the job's, and yet are not the job's to end.

Once the job has started a server such as tmux, a daemon that detaches before it was seen is spared
too.
"""

from __future__ import annotations

import os
import re
import stat as modes
from collections.abc import Container

from hangwatch import known
from hangwatch.capture.linux import proc, sockets

_TERMINAL_FIELD = 4  # tty_nr, counted from after the name in /proc/PID/stat
# An interpreter takes longer than this to start, so it cannot have had a child by then.
_BEFORE_EXEC_TICKS = 1


def serves_terminal(server: int, child: int) -> bool:
    """Tell whether `child` runs on a terminal that `server` holds for its clients, as tmux does.

    `script` and pexpect make terminals too, but nobody else can ask them for one.
    """
    terminal = _terminal(child)
    if not terminal or terminal == _terminal(server):
        return False
    opened = proc.open_files(server)
    if not any(target.endswith("/ptmx") for target in opened.values()):
        return False
    return sockets.is_listening(server) or _reads_named_pipe(server, opened)


def is_inherited(child: proc.Stat, root: proc.Stat) -> bool:
    """Tell from outside whether the root had this child before it became the job, by an exec.

    The kernel keeps no time of an exec, so a child that a shell had for longer can be missed.
    """
    if child.parent != root.pid or not proc.is_python(proc.link(f"/proc/{root.pid}/exe")):
        return False
    if child.forked:
        return not _runs_same_program(child.pid, root.pid)
    return child.started <= root.started + _BEFORE_EXEC_TICKS or _reads_output(child.pid, root.pid)


def is_unclaimed(child: proc.Stat, claimed: Container[int]) -> bool:
    """Tell whether a Python process's child is none that Python itself has started.

    `claimed` has the pids of its `subprocess.Popen` objects.
    """
    if child.pid in claimed:
        return False
    if child.forked:
        return not _runs_same_program(child.pid, child.parent)
    return not re.search(known.HELPER_COMMAND, proc.command(child.pid))


def _terminal(pid: int) -> int:
    """Return the device number of a process's controlling terminal, or 0."""
    fields = proc.read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    return int(fields[_TERMINAL_FIELD]) if fields else 0


def _reads_named_pipe(pid: int, opened: dict[int, str]) -> bool:
    """Tell whether it has a FIFO open, at which some builds of screen wait for clients."""
    for number, target in opened.items():
        if number <= 2 or not target.startswith("/") or target.startswith("/dev/"):
            continue
        try:
            if modes.S_ISFIFO(os.stat(f"/proc/{pid}/fd/{number}").st_mode):
                return True
        except OSError:
            continue  # It has just been closed.
    return False


def _runs_same_program(one: int, other: int) -> bool:
    return proc.link(f"/proc/{one}/exe") == proc.link(f"/proc/{other}/exe")


def _reads_output(reader: int, writer: int) -> bool:
    source = proc.link(f"/proc/{reader}/fd/0")
    outputs = [proc.link(f"/proc/{writer}/fd/{number}") for number in (1, 2)]
    return source.startswith("pipe:") and source in outputs
