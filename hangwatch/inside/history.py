"""Errors that left no trace on any stack: threads that died, and items that a queue dropped."""

from __future__ import annotations

import collections
import traceback
from typing import Any

from hangwatch import wire
from hangwatch.inside import frames, pulse, reach

failures: collections.deque[dict[str, Any]] = collections.deque(maxlen=8)


def forget() -> None:
    failures.clear()


def describe_error(error: BaseException) -> str:
    # Only the arguments: str(error) could run the job's code.
    words = [str(part) for part in error.args if type(part) in (str, int)]
    # An error passed on from a worker holds a whole traceback, which ends with the cause.
    lines = " ".join(words).strip().splitlines()
    message = lines[-1 if "Traceback" in "".join(lines) else 0][:300] if lines else ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def describe_failure(name: str, error: BaseException) -> dict[str, Any]:
    trace = list(traceback.walk_tb(error.__traceback__))[::-1][: wire.MAX_FRAMES]
    stack = [frame for frame, _ in trace]
    return {
        "name": name,
        "error": describe_error(error),
        "frames": [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in trace],
        "reaches": reach.from_stack(stack, frames.read_locals(stack)).keys,
    }


def record_error(error: BaseException) -> None:
    """Keep the latest error where it outlives the process."""
    trace = list(traceback.walk_tb(error.__traceback__))
    own = [(f.f_code, line) for f, line in trace if not frames.is_library(f.f_code.co_filename)]
    place = [(code.co_filename, line, code.co_name) for code, line in own[-1:]]
    pulse.put(wire.LAST_ERROR, {"error": describe_error(error), "frames": place})
