"""Notes what only the inside sees: errors, signals sent, and how children ended.

os.kill is not wrapped and no audit hook is added. So a direct call is known to be the job's own
only if the same function then reaps the child.
"""

from __future__ import annotations

import atexit
import dis
import functools
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangwatch import debug, known, wire
from hangwatch.inside import frames, pulse, stored
from hangwatch.inside.boot.hangwatch_after_torch import AfterTorch
from hangwatch.inside.distributed import groups
from hangwatch.inside.errors import failures, notes
from hangwatch.inside.hooks import observe
from hangwatch.inside.rescue import holds
from hangwatch.inside.waits import objects

_KILLS = frozenset(["kill", "killpg"])
_ENDING = signal.SIGKILL, signal.SIGTERM
_FLUSH_S = 1.0
_MULTIPROCESSING = [
    f"multiprocessing.{name}" for name in ("util", "popen_fork", "queues", "synchronize")
]

_hooked: set[str] = set()
_start_watchdog: Callable[[], None]


def install(start_watchdog: Callable[[], None]) -> None:
    global _start_watchdog
    _start_watchdog = start_watchdog
    for name in ("traceback", "subprocess"):
        if name not in sys.modules:
            _hook_after_import(name)
    _hook_multiprocessing()
    hook_loaded_modules()
    _observe_thread_deaths()
    atexit.register(_note_exit, os.getpid())
    with debug.guard("awaiting the main thread's end"):  # It may have ended already.
        getattr(threading, known.BEFORE_JOINING_THREADS)(_note_main_thread_end)


def hook_loaded_modules(*_args: object, **_kwargs: object) -> None:
    """Hook the modules that hangwatch must not import, once the job has."""
    for name in _LATE_HOOKS:
        module = sys.modules.get(name)
        if type(module) is not ModuleType:  # A look at a lazy module would load it.
            continue
        if not getattr(module.__spec__, "_initializing", False):
            _hook_module(name)


class _AfterImport(AfterTorch):
    """Waits in the same way for another module."""


def _hook_multiprocessing() -> None:
    """Hook its modules, but never be the first to import the one with its exit handler.

    That would change the order in which the job's exit handlers run.
    """
    has_exit_handler = "multiprocessing.util" in sys.modules
    for name in _MULTIPROCESSING:
        if has_exit_handler:
            importlib.import_module(name)
        else:
            _hook_after_import(name)


def _hook_after_import(name: str) -> None:
    _AfterImport(functools.partial(_hook_module, name), name).install()


def _hook_module(name: str) -> None:
    if name not in _hooked:
        _hooked.add(name)
        with debug.guard(f"hooking {name}"):
            _LATE_HOOKS[name](sys.modules[name])


def _hook_printing(traceback: Any) -> None:
    # A function that the job has imported by name would no longer pickle, once replaced.
    if sys.version_info >= (3, 11):
        observe(traceback.TracebackException, "print", notes.note_printing)
    else:
        observe(traceback.TracebackException, "format", _note_if_printed)


def _note_if_printed(*_args: object, **_kwargs: object) -> None:
    if sys._getframe(2).f_code.co_name == "print_exception":
        notes.note_printing()


def _hook_programs(subprocess: Any) -> None:
    observe(subprocess.Popen, "_handle_exitstatus", _note_exit_status)
    observe(subprocess.Popen, "send_signal", _note_signal)
    observe(subprocess.Popen, "_get_handles", hook_loaded_modules)  # as a program is started


def _hook_child_start(util: Any) -> None:
    observe(util, "_close_stdin", hook_loaded_modules)  # It runs in each new child.


def _hook_locks(synchronize: Any) -> None:
    observe(synchronize.SemLock, "_make_methods", objects.process_locks.add)


def _hook_children(popen_fork: Any) -> None:
    # The launchers for spawn and forkserver inherit from this one.
    popen_fork.Popen.returncode = _NotedReturnCode()
    observe(popen_fork.Popen, "_send_signal", _note_signal)


def _hook_queues(queues: Any) -> None:
    observe(queues.Queue, "_on_queue_feeder_error", _note_dropped_item)
    util = sys.modules[f"{queues.__package__}.util"]

    def watch_a_stuck_exit(feeder_reference: Callable[[], threading.Thread | None]) -> None:
        """Give a watchdog to a child whose work is over, if its queue keeps it from exiting."""
        feeder = feeder_reference()
        if feeder and util.is_exiting() and pulse.cells[wire.WATCHDOG] == wire.UNKNOWN:
            feeder.join(_FLUSH_S)  # The child is about to join it anyway.
            if feeder.is_alive():
                _start_watchdog()

    observe(queues.Queue, "_finalize_join", watch_a_stuck_exit)


def _hook_pool(pool: Any) -> None:
    observe(getattr(pool, known.POOL_ERROR), "__init__", notes.note_caught)


def _hook_executor(process: Any) -> None:
    observe(getattr(process, known.EXECUTOR_ERROR), "__init__", notes.note_caught)


def _hook_psutil(psutil: Any) -> None:
    observe(psutil.Process, "_send_signal", _note_signal)


def _hook_torchrun(api: Any) -> None:
    observe(api.SubprocessHandler, "close", _note_closing_of_rank)
    observe(api.MultiprocessContext, "_close", _note_closing_of_ranks)


_LATE_HOOKS: dict[str, Callable[[Any], None]] = {
    "traceback": _hook_printing,
    "subprocess": _hook_programs,
    "multiprocessing.util": _hook_child_start,
    "multiprocessing.synchronize": _hook_locks,
    "concurrent.futures.process": _hook_executor,
    "loky.process_executor": _hook_executor,
    "joblib.externals.loky.process_executor": _hook_executor,
    "psutil": _hook_psutil,
    known.RANK_STARTER: _hook_torchrun,
}
for _package in ("multiprocessing", *known.PROCESS_PACKAGES):
    _LATE_HOOKS[f"{_package}.popen_fork"] = _hook_children
    _LATE_HOOKS[f"{_package}.queues"] = _hook_queues
    _LATE_HOOKS[f"{_package}.pool"] = _hook_pool


def _note_signal(child: Any, sig: int) -> None:
    if sig:
        pulse.note(wire.SENT_SIGNAL, child.pid, sig)


def _note_closing_of_rank(handler: Any, death_sig: int | None = None) -> None:
    pulse.note(wire.SENT_SIGNAL, -handler.proc.pid, death_sig or signal.SIGTERM)


def _note_closing_of_ranks(context: Any, death_sig: int, *_args: object, **_kwargs: object) -> None:
    for process in context._pc.processes if context._pc else ():
        _note_signal(process, death_sig)


class _NotedReturnCode:
    """Sees a multiprocessing child's exit code as it is stored. Reads never come here."""

    def __set__(self, launcher: Any, code: int | None) -> None:
        vars(launcher)["returncode"] = code
        with debug.guard("noting a child's exit"):
            if code is None:
                hook_loaded_modules()
            else:
                _note_exit_status(launcher, -code if code < 0 else code << 8)


def _note_exit_status(child: Any, sts: int, **_kwargs: object) -> None:
    if child.pid and not os.WIFSTOPPED(sts) and not os.WIFCONTINUED(sts):
        if os.WIFSIGNALED(sts) and os.WTERMSIG(sts) in _ENDING and _has_just_killed():
            pulse.note(wire.SENT_SIGNAL, child.pid, os.WTERMSIG(sts))
        pulse.note(wire.CHILD_ENDED, child.pid, sts)
        if sts:  # If this is a launcher, it is about to end the other ranks.
            holds.await_supervisor(wire.HELD_BY_FAILED_CHILD)


def _has_just_killed() -> bool:
    """Tell whether the code that reaps a child has come past an os.kill, which no hook can see."""
    for frame in frames.walk(sys._getframe()):
        if frames.is_stdlib(frame.f_code.co_filename):
            continue
        if _KILLS.isdisjoint(frame.f_code.co_names):
            return False
        passed = [one for one in dis.get_instructions(frame.f_code) if one.offset < frame.f_lasti]
        names = [one.argval for one in passed if isinstance(one.argval, str)]
        pairs = zip(names, names[1:])  # noqa: B905, RUF007 (Python 3.9 has neither)
        return any(name == "os" and then in _KILLS for name, then in pairs)
    return False


def _note_dropped_item(error: BaseException, _item: object) -> None:
    failures.note(known.FEEDER_THREAD, error)


def _note_main_thread_end() -> None:
    with debug.guard("noting an uncaught error"):
        notes.note_uncaught()


def _note_exit(pid_at_install: int) -> None:
    """Leave in the pulse the collectives that this rank has queued, unless it has failed."""
    _note_main_thread_end()
    with debug.guard("noting the exit"):
        # A forked child has only a copy of the recorder.
        if os.getpid() == pid_at_install and not hasattr(sys, "last_value"):
            pulse.put(wire.COLLECTIVES, groups.final_counts() or {})


def _observe_thread_deaths() -> None:
    # threading.excepthook is the job's to replace, so listen one level below it.
    make_hook = getattr(threading, "_make_invoke_excepthook", None)
    if make_hook is None:
        return

    @functools.wraps(make_hook)
    def make_observed_hook() -> Callable[[threading.Thread], None]:
        invoke = make_hook()

        def on_death(thread: threading.Thread) -> None:
            with debug.guard("noting a thread's death"):
                _note_thread_death(thread, sys.exc_info()[1])
            invoke(thread)

        return on_death

    vars(threading)["_make_invoke_excepthook"] = make_observed_hook


def _note_thread_death(thread: threading.Thread, error: BaseException | None) -> None:
    if error is not None:
        notes.record(error, "ended thread")
        failures.note(str(stored.attribute(thread, known.THREAD_NAME)), error)
