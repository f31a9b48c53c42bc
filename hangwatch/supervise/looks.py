"""When to take a snapshot: soon after a stall begins, then ever more rarely."""

from __future__ import annotations

import math

from hangwatch.policy import Policy
from hangwatch.supervise.clock import StallClock

_FIRST_S = 2.0
_ROUTINE_S = 4.0  # even a job with slow steps is looked at by then, to prove a deadlock in time
_ROUTINE_BUDGET = 0.01  # of a core
_STALL_BUDGET = 0.02
_MIN_INTERVAL_S = 0.4
_MAX_INTERVAL_S = 4.0


class Looks:
    def __init__(self) -> None:
        self._next_at: float | None = None  # None between stalls
        self._routine_at = 0.0

    @property
    def following(self) -> bool:
        return self._next_at is not None

    @staticmethod
    def is_unusual(stalled_s: float, stall: StallClock) -> bool:
        return stalled_s >= 3 * stall.usual_gap_s

    def is_due(self, now: float, stalled_s: float, stall: StallClock, policy: Policy) -> bool:
        if self._next_at is not None:
            return now >= self._next_at
        limit = min(policy.timeout or math.inf, policy.busy_timeout or math.inf)
        if stalled_s >= max(limit / 3, 0.5):
            return True
        if self.is_unusual(stalled_s, stall):
            return stalled_s >= _FIRST_S
        return stalled_s >= _ROUTINE_S and now >= self._routine_at

    def taken(
        self, began: float, now: float, cost_s: float, stalled_s: float, due_s: float
    ) -> None:
        """`due_s` is the time from `began` until hangwatch would act, if nothing changes."""
        interval = min(max(1.0, stalled_s / 4), _MAX_INTERVAL_S)
        if stalled_s > 30:
            interval = max(interval, cost_s / _STALL_BUDGET)
        took_s, left_s = now - began, began + due_s - now
        # Another look before then would still be going on when it is time to act.
        wait_s = left_s if left_s < interval + min(took_s, _MAX_INTERVAL_S) else interval
        self._next_at = now + max(_MIN_INTERVAL_S, wait_s)
        self._routine_at = max(self._routine_at, now) + min(cost_s / _ROUTINE_BUDGET, 60)

    def stop(self) -> None:
        self._next_at = None
