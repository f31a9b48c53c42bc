"""Whether a job that is being ended gets another attempt."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch import store
from hangwatch.capture import deadline
from hangwatch.model.codec import decode
from hangwatch.model.evidence import Evidence
from hangwatch.model.report import DEATH_KINDS, Decision, Verdict
from hangwatch.policy import Policy
from hangwatch.supervise import slurm
from hangwatch.supervise.setup import Setup


class Plan(NamedTuple):
    decision: Decision
    requeue: bool
    outcome: str


def plan(
    verdict: Verdict,
    evidence: Sequence[Evidence],
    status: int,
    setup: Setup,
    policy: Policy,
    may_restart: bool,
) -> Plan:
    """`may_restart` is whether a keeper is there to start the command again."""
    culprit, progress = verdict.culprit, [one.progress for one in evidence]
    decision = Decision(
        setup.identity.peer,
        status,
        is_death=verdict.kind in DEATH_KINDS,
        fingerprint=f"{verdict.kind} {culprit.file}:{culprit.line}",
        steps=max(one.steps for one in progress),
        global_step=max(
            (p.global_step for p in progress if p.global_step is not None), default=None
        ),
    )
    by_slurm = policy.on_stall == "requeue"
    if by_slurm and not slurm.job_id():
        if not (policy.restarts and may_restart):
            return Plan(decision, False, "it cannot be requeued, since this is not a SLURM job")
        by_slurm = False
    if not by_slurm and not (policy.restart_limit and may_restart):
        return Plan(decision, False, "")
    done = slurm.restarts_so_far() if by_slurm else len(setup.earlier)
    if done >= policy.restart_limit:
        return Plan(
            decision,
            False,
            f"it is not started again: --restarts {policy.restart_limit} is used up",
        )
    previous = deadline.attempt("earlier attempt", lambda: _previous(setup, by_slurm), 3)
    saved = any(one.saves for one in progress)
    if isinstance(previous, Decision) and is_repeat(previous, decision, saved):
        return Plan(
            decision,
            False,
            "it is not started again: the same fault recurred with no progress gained",
        )
    how = "requeued" if by_slurm else "started again"
    outcome = f"it is {how} (restart {done + 1} of at most {policy.restart_limit})"
    return Plan(replace(decision, again=not by_slurm), by_slurm, outcome)


def is_repeat(before: Decision, now: Decision, saved_checkpoint: bool) -> bool:
    if before.fingerprint != now.fingerprint:
        return False
    if before.global_step is not None and now.global_step is not None:
        return now.global_step <= before.global_step
    # Steps count from each start, so equal counts mean the same place only if nothing was saved.
    return not saved_checkpoint and now.steps in (0, before.steps)


def _previous(setup: Setup, by_slurm: bool) -> Decision | None:
    folders = list(setup.earlier[-1:])
    if by_slurm:
        name = f"slurm-{slurm.job_id()}-r{slurm.restarts_so_far() - 1}-*"
        folders = glob.glob(os.path.join(glob.escape(os.path.dirname(setup.folder.path)), name))
    runs = (store.RunFolder(folder) for folder in folders)
    decided = (run for run in runs if os.path.exists(run.file(store.DECISION)))
    return next((decode(Decision, run.read(store.DECISION)) for run in decided), None)
