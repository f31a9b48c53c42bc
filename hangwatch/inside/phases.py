"""The open phases of this process, of which the supervisor sees the most patient."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator

from hangwatch import wire
from hangwatch.inside import pulse

_open: dict[object, tuple[str, float | None]] = {}
os.register_at_fork(after_in_child=_open.clear)


@contextlib.contextmanager
def open_phase(name: str, timeout: float | None) -> Iterator[None]:
    token = object()
    _open[token] = name[:80], timeout
    _publish()
    try:
        yield
    finally:
        _open.pop(token, None)
        _publish()


def _publish() -> None:
    phases = list(_open.values())
    longest = max((timeout or math.inf for _, timeout in phases), default=math.inf)
    limit = None if longest == math.inf else longest
    pulse.put(wire.PHASE, [phases[-1][0], limit] if phases else None)
    pulse.cells[wire.PHASE_CHANGES] += 1
