"""The watchdog thread: answers the supervisor, and notes where the process was last seen."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import os
import select
import socket
import time

from hangwatch import wire
from hangwatch.inside import answers, forks, frames, pulse, ranks, torch_hooks

_SYNCING = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/")
# Functions on the main stack that put a process under watch, though no hook has said so.
scope_functions: set[str] = set()


class Watchdog:
    def __init__(self) -> None:
        self.address = wire.new_address()
        self.ident: int | None = None
        self._tid = 0
        # A bare descriptor: a socket object would close it when freed, whoever owns it by then.
        listener = wire.listen(self.address, 8)
        listener.setblocking(False)
        self._descriptor = listener.detach()
        self._inode = os.fstat(self._descriptor).st_ino

    def start(self) -> None:
        if self.ident is not None:
            pulse.cells[wire.WATCHDOG] = self._tid
            return
        # The thread inherits the mask, so the job's signals go to the job's threads. It is a
        # bare thread, so that the job's threading.enumerate() does not show it.
        # The signal module's wrappers would slow each fork, by making enums.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            self.ident = _thread.start_new_thread(self._serve, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def close(self) -> None:
        if self._owns_descriptor():
            os.close(self._descriptor)

    def _owns_descriptor(self) -> bool:
        """False once the job has closed it, as daemons do with all descriptors."""
        try:
            return os.fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False

    def _serve(self) -> None:
        pulse.cells[wire.WATCHDOG] = self._tid = _thread.get_native_id()
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        while self._owns_descriptor():
            # An uneven interval, so that the samples do not fall in time with the steps.
            asked = poller.poll(300 + time.monotonic_ns() // 1000 % 400)
            with contextlib.suppress(Exception):
                self._sample()
            with contextlib.suppress(Exception):
                if asked and self._owns_descriptor():
                    self._answer()

    def _sample(self) -> None:
        torch_hooks.install_once_imported()
        torch_hooks.collect_compiled_steps()
        cells, tops = pulse.cells, frames.of_other_threads()
        stack = frames.walk(tops.get(cells[wire.STEPPER]) or tops.get(forks.main_ident or 0))
        ranks.publish(stack)
        places = frames.describe(stack)
        cells[wire.IN_SCOPE] = any(function in scope_functions for _, _, function in places)
        cells[wire.SAMPLES] += 1
        if any(file.endswith("/data/dataloader.py") for file, _, _ in places):
            cells[wire.SAMPLES_LOADING] += 1
        elif places and any(part in places[0][0] for part in _SYNCING):
            cells[wire.SAMPLES_SYNCING] += 1
        for place in places:
            if place[2] in frames.OUTERMOST:
                break
            if not frames.is_library(place[0]):
                pulse.put(wire.LAST_LINE, [time.monotonic(), place])
                break

    def _answer(self) -> None:
        with socket.socket(fileno=os.dup(self._descriptor)) as listener:
            connection, _ = listener.accept()
        with connection:
            if wire.peer(connection)[1] not in (0, os.geteuid()):
                return
            request = wire.receive(connection, 2)
            if "exit" in request:
                os._exit(request["exit"])
            wire.send(connection, answers.answer(request.get("paths")), 2)
