"""Says where a frame is, and whose code that is."""

from __future__ import annotations

import dis
import itertools
import os
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

from hangwatch import known, wire


class CopiedFrame(NamedTuple):
    """Where a frame was, under a frame's own names. It keeps no variable alive."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int | None


Frame = TypeVar("Frame", FrameType, CopiedFrame)
Place = tuple[str, int, str]  # file, line and function
OUTERMOST = known.functions(known.OUTERMOST + known.THREAD_START)
_INSIDE = os.path.dirname(__file__)
_OWN = _INSIDE + os.sep, os.path.join(os.path.dirname(_INSIDE), "__init__.py")  # That has beat().
_STDLIB = os.path.dirname(os.__file__) + os.sep
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def is_own(filename: str) -> bool:
    return filename.startswith(_OWN)


def is_stdlib(filename: str) -> bool:
    """Tell whether the file is Python's own. hangwatch's wrappers count as that."""
    if is_own(filename):
        return True
    return filename.startswith((_STDLIB, "<frozen")) and "-packages/" not in filename


def is_library(filename: str) -> bool:
    """Tell whether the file is of a known library. Only the supervisor can tell for others."""
    package = filename.partition("-packages/")[2].partition("/")[0].removesuffix(".py")
    return is_stdlib(filename) or package in known.INFRASTRUCTURE or filename == "<string>"


def walk(top: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers. Those of another thread come from `threads.stacks`."""
    stack = []
    while top is not None:
        stack.append(top)
        top = top.f_back
    return trimmed(stack)


def of_error(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yield each frame of an error's traceback with its line, the outermost first."""
    trace = error.__traceback__
    while trace is not None:
        yield trace.tb_frame, trace.tb_lineno
        trace = trace.tb_next


def trimmed(stack: list[Frame], limit: int = wire.MAX_FRAMES) -> list[Frame]:
    """Return the stack without hangwatch's wrappers. A deep one loses its middle."""
    kept = [frame for frame in stack if not frame.f_code.co_filename.startswith(_OWN)]
    if len(kept) <= limit:
        return kept
    return kept[: limit // 2] + kept[-limit // 2 :]


def own(stack: Sequence[Frame]) -> list[Frame]:
    """Drop the frames that start a thread or a child, and the parent's frames below those."""
    return list(itertools.takewhile(lambda frame: frame.f_code.co_name not in OUTERMOST, stack))


def describe(stack: Sequence[Frame]) -> list[Place]:
    return [(f.f_code.co_filename, line_of(f), f.f_code.co_name) for f in stack]


def line_of(frame: FrameType | CopiedFrame) -> int:
    return frame.f_lineno or _line_that_leads_to(frame.f_code, frame.f_lasti)


def _line_that_leads_to(code: CodeType, offset: int) -> int:
    """The jump back of a loop that ends in an `if` has no line, and is where the GIL is let go."""
    source = offset
    for step in dis.get_instructions(code):
        # With EXTENDED_ARG in front, a jump's target lies one instruction earlier.
        if step.opcode in _JUMPS and offset - 2 <= step.argval <= offset:
            source = step.offset
            break
    lines = [line for start, _, line in code.co_lines() if line and start <= source]
    return lines[-1] if lines else code.co_firstlineno


def users_place(places: Sequence[Place]) -> Place | None:
    """Return the innermost place in the user's code."""
    for file, line, function in places:
        if function in OUTERMOST:
            break
        if not is_library(file):
            return file, line, function
    return None


def pack(place: Place) -> str:
    """Write a place as the model's Frame is written."""
    return "{}:{}:{}".format(*place)
