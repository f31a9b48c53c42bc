"""What a process is in its job."""

from __future__ import annotations

from dataclasses import dataclass

from hangwatch import known
from hangwatch.model import words
from hangwatch.model.quote import Logged

UNSEEN_COMMAND = "a child process"  # of one that lived too briefly to be seen


@dataclass(frozen=True, slots=True, kw_only=True)
class Role:
    rank: int | None = None  # also of a rank's workers and other children
    world: int | None = None
    is_rank: bool = False
    joined: bool = False  # it has called init_process_group
    worker: int | None = None  # also of a DataLoader worker's children
    is_worker: bool = False
    trial: str | None = None  # of Ray Tune; also of the trial's children
    is_trial: bool = False
    logged: Logged | None = None  # only of a process that nobody watched

    def name_for(self, pid: int, command: str) -> str:
        """Return what a report calls the process that has this role."""
        if self.is_trial and not self.is_rank:
            return f"trial {self.trial}"
        name = self._name_in_trial(pid, command)
        return name if self.trial is None else f"{name} of trial {self.trial}"

    def _name_in_trial(self, pid: int, command: str) -> str:
        if self.is_rank:
            return f"rank {self.rank}"
        if self.logged:
            name = self.logged.name
        elif self.worker is not None:
            name = f"DataLoader worker {self.worker}"
        elif command == UNSEEN_COMMAND or _is_started_by_multiprocessing(command):
            name = f"child process {pid}"
        else:
            name = f"`{words.short_command(command)}` (pid {pid})"
        return name if self.rank is None else f"{name} of rank {self.rank}"


def _is_started_by_multiprocessing(command: str) -> bool:
    return command.endswith(known.SPAWN_FLAG) or f"from {known.FORK_SERVER} import" in command
