"""When hangwatch acts. It looks early and acts late."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hangwatch.diagnose.hang import Hang
from hangwatch.model.evidence import Progress
from hangwatch.policy import DEFAULT_IDLE_S, PROOF_S, WARN_S, Policy

_BUSY_WITHIN_S = 10.0  # a root that has worked this recently is busy


class Ruling(NamedTuple):
    state: str  # proven, idle or busy
    act: bool
    warn: bool
    due_s: float  # until it would act, if nothing changes


def rule(hang: Hang, everywhere: Sequence[Progress], policy: Policy) -> Ruling:
    if hang.proven and not hang.prompt:
        return Ruling("proven", True, False, 0.0)
    stalled_s = hang.verdict.stalled_s or 0.0
    stepped = any(progress.stepped for progress in everywhere)
    longest_pause_s = max(progress.longest_pause_s for progress in everywhere)
    is_idle = hang.idle_s >= min(policy.timeout or _BUSY_WITHIN_S, _BUSY_WITHIN_S, stalled_s / 2)
    phases = [p.phase_timeout or math.inf for p in everywhere if p.phase is not None]
    due = [PROOF_S - hang.still_s if hang.closed else math.inf]
    if phases:
        due.append(max(phases) - stalled_s)
    else:
        if policy.timeout:
            due.append(policy.timeout - hang.idle_s)
        elif stepped and not hang.bounded:
            due.append(max(DEFAULT_IDLE_S, 3 * longest_pause_s) - hang.idle_s)
        if policy.busy_timeout and stepped and not (is_idle and policy.timeout):
            due.append(policy.busy_timeout - stalled_s)
    # A pause that the job has been through before needs no second warning.
    warn = not phases and stalled_s >= max(WARN_S, 1.5 * longest_pause_s)
    act = min(due) <= 0 and not hang.prompt
    return Ruling("idle" if is_idle else "busy", act, warn and not hang.prompt, min(due))
