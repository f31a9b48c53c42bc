"""Runs the user's --notify command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable

from hangwatch import wire
from hangwatch.render.plain import printable

DEADLINE_S = 20.0


class Notifier:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._running: list[threading.Thread] = []

    def send(self, command: str, report_json: str, **facts: str) -> None:
        """The job's text reaches the command only as data: on stdin and in variables."""
        variables = {f"HANGWATCH_{name.upper()}": printable(text) for name, text in facts.items()}
        thread = threading.Thread(
            target=self._run, args=(command, report_json, variables), daemon=True
        )
        self._running = [*(t for t in self._running if t.is_alive()), thread]
        thread.start()

    @property
    def is_busy(self) -> bool:
        return any(thread.is_alive() for thread in self._running)

    def _run(self, command: str, report_json: str, added: dict[str, str]) -> None:
        variables = {k: v for k, v in os.environ.items() if k != wire.SUPERVISOR_VARIABLE} | added
        try:
            child = subprocess.Popen(
                command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            self._say(f"warning: cannot start the --notify command: {error.strerror}")
            return
        try:
            child.communicate(report_json.encode(), DEADLINE_S)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            self._say(f"warning: the --notify command was ended after {DEADLINE_S:.0f} s")
            return
        if child.returncode:
            self._say(f"warning: the --notify command failed with status {child.returncode}")
