"""Finds the whole job around one of its processes, and never the user's shell or another job.

It also takes in the processes that have the same rendezvous variables and working folder.
"""

from __future__ import annotations

import os
import re

from hangwatch import known
from hangwatch.capture.job import listing
from hangwatch.capture.job.listing import Listed
from hangwatch.capture.job.roles import LAUNCHER
from hangwatch.capture.linux import proc
from hangwatch.policy import UsageError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh")
_HELPER = re.compile(f"{known.HELPER_COMMAND}|{known.SPAWN_FLAG}")
_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


def find_roots(pid: int) -> list[int]:
    """Return the job's topmost process, then those of ranks that were started apart from it."""
    table = listing.take()
    root = _climb(_checked(pid, table))
    below = {process for process in table.values() if root in process.lineage()}
    meetings = {_rendezvous(process) for process in below} - {None}
    other_roots = {
        _climb(process).pid
        for process in table.values()
        if process.is_python and process not in below and _rendezvous(process) in meetings
    }
    return [root.pid, *sorted(other_roots - {root.pid, os.getpid()})]


def slurm_tasks(job: str, node: str) -> list[int]:
    """Return the topmost processes of a SLURM job on this node, but for our own step's."""
    found = [
        process
        for process in listing.take().values()
        if process.variables.get("SLURM_JOB_ID") == job
        and process.variables.get("SLURMD_NODENAME") == node
        and process.variables.get("SLURM_STEP_ID") != os.environ.get("SLURM_STEP_ID")
        and process.stat.name != "slurmstepd"
    ]
    # The batch script only waits for srun, unless it runs the training itself.
    tasks = [process for process in found if "SLURM_STEP_ID" in process.variables] or found
    return [task.pid for task in tasks if task.parent not in tasks]


def _checked(pid: int, table: dict[int, Listed]) -> Listed:
    """Return the process of the job that the user means by this pid, or raise UsageError."""
    leader = proc.numbers(f"/proc/{pid}/status").get("Tgid", pid)
    if leader != pid:
        raise UsageError(f"{pid} is a thread; its process is {leader}")
    process = table.get(pid)
    if process is None or process.stat.is_dead:
        raise UsageError(f"there is no process {pid}")
    if pid == 1 and not process.is_python:
        raise UsageError("pid 1 is the init process, not a job; give the pid of a launcher or rank")
    if os.geteuid() not in (0, process.uid):
        raise UsageError(f"process {pid} belongs to another user (uid {process.uid})")
    if process.runs_this_command:
        raise UsageError(f"process {pid} is what this command runs in, not a job")
    has_no_script = all(word.startswith("-") and word != "-c" for word in process.arguments[1:])
    if process.stat.name in _SHELLS and has_no_script:
        raise UsageError(f"process {pid} is an interactive shell; give the pid of the job in it")
    if re.search(r"(^|/| )hangwatch run ", process.command) and process.stat.name != "sh":
        children = (child for child in table.values() if child.parent is process)
        job = (child for child in children if not child.stat.forked and child.stat.name != "cat")
        return min(job, key=lambda child: child.stat.started, default=process)
    return process


def _climb(process: Listed) -> Listed:
    """Go up only along the ties that torch itself makes: a fork, a helper, or a launcher."""
    while (parent := process.parent) and parent.uid == process.uid and not parent.runs_this_command:
        above = parent.parent if parent.stat.name in _SHELLS else None
        if above and above.uid == process.uid and LAUNCHER.match(above.command):
            process = above  # torchrun --no-python
        elif parent.is_python and _is_part_of(process, parent):
            process = parent
        else:
            break
    return process


def _is_part_of(child: Listed, parent: Listed) -> bool:
    if child.stat.forked or child.stat.name == known.WORKER_NAME:
        return True
    if "ipykernel" in parent.command:
        return False
    inherited = parent.variables.get("LOCAL_RANK")
    by_lightning = child.variables.get("LOCAL_RANK", "0") not in ("0", inherited)
    return bool(by_lightning or _HELPER.search(child.command) or LAUNCHER.match(parent.command))


def _rendezvous(process: Listed) -> tuple[object, ...] | None:
    """Return where a rank's variables say that it meets the others, or None if it is no rank."""
    variables = process.variables
    folder = f"/proc/{process.pid}"
    is_rank = "MASTER_PORT" in variables and variables.keys() & {"RANK", "LOCAL_RANK"}
    if not is_rank or variables.get("WORLD_SIZE", "1") == "1":
        return None
    # Anyone can give a process these variables, so its user and its place must match too.
    user = process.uid, proc.read(f"{folder}/loginuid")
    place = proc.link(f"{folder}/ns/net"), proc.link(f"{folder}/cwd")
    return (user, place, *map(variables.get, _RENDEZVOUS))
