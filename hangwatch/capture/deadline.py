"""Runs readings side by side, and gives up on those that hang.

A read of /proc or of a file can block in the kernel beyond any timeout, so each runs on a thread
that may be abandoned.
"""

from __future__ import annotations

import subprocess
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from hangwatch.model.snapshot import Gap

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# A reading that still hangs is not started again, or a long stall would pile up threads.
_running: set[tuple[str, Hashable]] = set()


def gather(what: str, readings: Mapping[K, Callable[[], T]], seconds: float) -> dict[K, T | Gap]:
    late = Gap(what, f"no answer within {seconds:g} s")
    results: dict[K, T | Gap] = dict.fromkeys(readings, late)

    def take(key: K) -> None:
        try:
            results[key] = readings[key]()
        except Exception as error:
            results[key] = Gap(what, str(error) or type(error).__name__)
        finally:
            _running.discard((what, key))

    threads = []
    for key in readings:
        if (what, key) not in _running:
            _running.add((what, key))
            threads.append(threading.Thread(target=take, args=(key,), daemon=True))
            threads[-1].start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(results)


def attempt(what: str, reading: Callable[[], T], seconds: float) -> T | Gap:
    return gather(what, {0: reading}, seconds)[0]


def run(argv: Sequence[str], seconds: float) -> subprocess.CompletedProcess[str]:
    """Like subprocess.run, but it does not wait for a program that cannot be killed."""
    child = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        output, errors = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        threading.Thread(target=child.communicate, daemon=True).start()
        name = argv[0].rpartition("/")[2]
        raise TimeoutError(f"{name} gave no answer within {seconds:g} s") from None
    return subprocess.CompletedProcess(argv, child.returncode, output, errors)
