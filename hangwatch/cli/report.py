"""`hangwatch report`."""

from __future__ import annotations

import argparse
import gc
from dataclasses import replace

from hangwatch import store
from hangwatch.cli.output import show
from hangwatch.cli.saved import SavedRun, runs_in
from hangwatch.diagnose.report import reconstruct
from hangwatch.model.report import Report
from hangwatch.policy import FORMAT, UsageError


def main(arguments: argparse.Namespace) -> int:
    gc.disable()  # Thousands of ranks make millions of objects, and none of them is garbage.
    found = [runs_in(path) for path in arguments.folders]
    runs = [SavedRun(folder) for folder in {f[-1].path: f[-1] for f in found}.values()]
    report = _load(runs)
    notes = list(report.notes)
    if len(found) == 1 and len(found[0]) > 1:
        earlier = ", ".join(folder.path for folder in found[0][-4:-1])
        notes.append(f"this is the latest of {len(found[0])} runs here; before it: {earlier}")
    gaps = tuple(gap for run in runs for gap in run.gaps)[:20]
    show(replace(report, notes=tuple(notes), gaps=(*report.gaps, *gaps)), arguments.format)
    return 0


def _load(runs: list[SavedRun]) -> Report:
    reports = [report for run in runs if (report := run.report())]
    statuses = [status for run in runs for status in run.statuses()]
    warnings = tuple(warning for status in statuses for warning in status.warnings)
    if len(runs) == 1 and reports:
        return replace(reports[0], warnings=warnings or reports[0].warnings)
    evidence = list({one.peer: one for run in runs for one in run.evidence()}.values())
    if not evidence:
        if reports:
            return reports[0]
        problems = [f"{gap.what}: {gap.reason}" for run in runs for gap in run.gaps]
        if problems and not statuses:
            raise UsageError(f"nothing can be read; {problems[0]}")
        command = statuses[0].command if statuses else ""
        return Report(FORMAT, None, warnings, command, outcome="nothing more was saved of it")
    is_running = any(SavedRun.is_running(status) for status in statuses)
    decided = any(report.verdict for report in reports) or any(
        run.has(store.DECISION) for run in runs
    )
    broken_off = not is_running and not decided and not all(one.ended for one in evidence)
    merged = reconstruct(evidence, stalled=decided, broken_off=broken_off)
    outcome = (
        "it is still running" if is_running else next((r.outcome for r in reports), merged.outcome)
    )
    verdict = merged.verdict or next((r.verdict for r in reports if r.verdict), None)
    return replace(merged, verdict=verdict, outcome=outcome, warnings=warnings or merged.warnings)
