"""Notes what only the inside sees: signals sent, how children ended, and threads that died."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.queues
import multiprocessing.synchronize
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from hangwatch import wire
from hangwatch.inside import history, objects, pulse


def observe(owner: Any, name: str, observer: Callable[..., object], after: bool = False) -> None:
    """Show `observer` the arguments of each call (or, `after`, its result), if `name` exists."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if not after:
            with contextlib.suppress(Exception):
                observer(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            with contextlib.suppress(Exception):
                observer(result)
        return result

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(observed) if is_static else observed)


def install() -> None:
    observe(os, "kill", _note_signal)
    observe(os, "killpg", lambda group, number: _note_signal(-group, number))
    observe(os, "waitpid", lambda result: _note_ending(*result), after=True)
    # Popen.poll bound the plain os.waitpid when subprocess was imported.
    observe(
        subprocess.Popen, "_handle_exitstatus", lambda child, sts, **_: _note_ending(child.pid, sts)
    )
    observe(multiprocessing.synchronize.SemLock, "_make_methods", objects.process_locks.add)
    observe(multiprocessing.queues.Queue, "_on_queue_feeder_error", _note_dropped_item)
    _observe_thread_deaths()
    atexit.register(_note_uncaught_error)


def _note_signal(pid: int, number: int) -> None:
    if number:
        pulse.note(wire.SENT_SIGNAL, pid, number)


def _note_ending(pid: int, status: int) -> None:
    if pid and not os.WIFSTOPPED(status) and not os.WIFCONTINUED(status):
        pulse.note(wire.CHILD_ENDED, pid, status)


def _note_dropped_item(error: BaseException, _item: object) -> None:
    history.record_error(error)
    history.failures.append(history.describe_failure("QueueFeederThread", error))


def _note_uncaught_error() -> None:
    with contextlib.suppress(Exception):
        history.record_error(sys.last_value)  # type: ignore[arg-type]


def _observe_thread_deaths() -> None:
    # threading.excepthook is the job's to replace, so listen one level below it.
    make_hook = getattr(threading, "_make_invoke_excepthook", None)
    if make_hook is None:
        return

    def make_observed_hook() -> Callable[[threading.Thread], None]:
        invoke = make_hook()

        def on_death(thread: threading.Thread) -> None:
            error = sys.exc_info()[1]
            with contextlib.suppress(Exception):
                if error is not None:
                    history.failures.append(history.describe_failure(thread.name, error))
            invoke(thread)

        return on_death

    vars(threading)["_make_invoke_excepthook"] = make_observed_hook
