"""Requeues the SLURM job."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable

from hangwatch.capture import deadline
from hangwatch.model.report import Verdict
from hangwatch.render.plain import printable

MISPLACED = (
    "srun starts its tasks out of hangwatch's sight; put hangwatch inside it: "
    "srun hangwatch run -- python train.py"
)
# A bug in the code follows the job to any node.
_NODE_FAULTS = ("node-lost", "io-stall", "crash")


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def restarts_so_far() -> int:
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def node_to_exclude(verdict: Verdict) -> str | None:
    on_storage = verdict.kind != "io-stall" or " mount " in verdict.summary
    by_hardware = verdict.kind != "crash" or re.search("SIGBUS|SIGILL", verdict.summary)
    return (
        verdict.culprit.node
        if verdict.kind in _NODE_FAULTS and on_storage and by_hardware
        else None
    )


def comment(verdict: Verdict, say: Callable[[str], None]) -> None:
    culprit = verdict.culprit
    place = f" at {os.path.basename(culprit.file)}:{culprit.line}" if culprit.file else ""
    where = f" in {verdict.who}" if verdict.who else ""
    text = printable(f"hangwatch: {verdict.kind}{where}{place}")[:240]
    try:
        _scontrol("update", f"JobId={job_id()}", f"Comment={text}")
    except OSError as error:
        say(f"warning: cannot set the job's comment: {error}")


def requeue(excluded: str | None, say: Callable[[str], None]) -> None:
    # SLURM answers with TERM to every process, and there is a command still to run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _scontrol("requeue", job_id() or "")
    except OSError as error:
        say(f"cannot requeue the job, so it just ends: {error}")
        return
    if excluded:
        try:  # It is refused while the job runs, and replaces the list that the user gave.
            listed = re.search(r"ExcNodeList=([^\s(]+)", _scontrol("show", "job", job_id() or ""))
            nodes = f"{listed[1]},{excluded}" if listed else excluded
            _scontrol("update", f"JobId={job_id()}", f"ExcNodeList={nodes}")
            say(f"the next attempt avoids {excluded}")
        except OSError as error:
            say(f"warning: cannot exclude {excluded}: {error}")


def _scontrol(*arguments: str) -> str:
    try:
        done = deadline.run(["scontrol", *arguments], 20)
    except FileNotFoundError:
        raise OSError("scontrol is not on the PATH") from None
    if done.returncode:
        raise OSError(f"scontrol says: {(done.stderr or done.stdout).strip()[:200]}")
    return done.stdout
