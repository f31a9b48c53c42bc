"""Reads saved runs. What is damaged is noted, and the rest is still read."""

from __future__ import annotations

import os
import time
from typing import TypeVar

from hangwatch import store
from hangwatch.capture import proc
from hangwatch.model.codec import decode
from hangwatch.model.evidence import Evidence, Status
from hangwatch.model.report import Report
from hangwatch.model.snapshot import Gap
from hangwatch.policy import FORMAT, UsageError

T = TypeVar("T")
_STALE_S = 120.0  # for another node's status, whose clock may differ from ours


def runs_in(path: str) -> list[store.RunFolder]:
    try:
        runs = store.find_runs(path)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None
    if not runs:
        raise UsageError(f"{path!r} holds no hangwatch run")
    return runs


class SavedRun:
    def __init__(self, folder: store.RunFolder) -> None:
        self.folder = folder
        self.gaps: list[Gap] = []
        marker = self._read(store.MARKER)
        written = marker.get("format") if isinstance(marker, dict) else FORMAT
        if written != FORMAT:
            reason = f"it has format {written}, and this release knows format {FORMAT}"
            self.gaps.append(Gap(f"all of {folder.path}", reason, "upgrade hangwatch"))

    def has(self, name: str) -> bool:
        return os.path.exists(self.folder.file(name))

    def report(self) -> Report | None:
        return self._load(Report, store.REPORT)

    def statuses(self) -> list[Status]:
        names = map(store.status_file, self._peers(".status.json"))
        return [status for name in names if (status := self._load(Status, name))]

    def evidence(self) -> list[Evidence]:
        names = map(store.evidence_file, self._peers(".evidence.json"))
        return [evidence for name in names if (evidence := self._load(Evidence, name))]

    @staticmethod
    def is_running(status: Status) -> bool:
        if status.state == "ended":
            return False
        if status.host == os.uname().nodename:
            return proc.is_alive(status.pid, status.pid_started)
        return time.time() - status.written < _STALE_S + 3 * status.interval_s

    def _peers(self, suffix: str) -> list[str]:
        return (
            self.folder.peers(suffix)
            if os.access(self.folder.file("peers"), os.R_OK | os.X_OK)
            else []
        )

    def _load(self, kind: type[T], name: str) -> T | None:
        data = self._read(name)
        try:
            return None if data is None else decode(kind, data)
        except ValueError as error:
            self.gaps.append(Gap(self.folder.file(name), f"it is {error}"))
            return None

    def _read(self, name: str) -> object:
        try:
            return self.folder.read(name)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.gaps.append(
                Gap(self.folder.file(name), getattr(error, "strerror", None) or str(error))
            )
            return None
