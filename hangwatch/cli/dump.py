"""`hangwatch dump`: one look, at a job here or at all nodes of a SLURM job."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import time
from dataclasses import replace

from hangwatch import store
from hangwatch.capture import deadline, proc
from hangwatch.capture.extent import slurm_tasks
from hangwatch.cli.output import show, write
from hangwatch.diagnose.hang import find_hang
from hangwatch.diagnose.report import build_report
from hangwatch.model import words
from hangwatch.model.codec import decode, encode
from hangwatch.model.evidence import Evidence
from hangwatch.model.report import Report
from hangwatch.policy import UsageError
from hangwatch.render import text
from hangwatch.render.plain import printable
from hangwatch.supervise.attached import find_job, job_of
from hangwatch.supervise.console import wants_colour
from hangwatch.supervise.identity import identify
from hangwatch.supervise.job import Job
from hangwatch.supervise.setup import Setup

_WATCH_S = 2.0
_NODES_S = 60.0


def main(arguments: argparse.Namespace) -> int:
    if arguments.evidence_of_job:
        return _serve_node(arguments.evidence_of_job)
    if (arguments.pid is None) == (arguments.job is None):
        raise UsageError("give either a PID or --job JOBID")
    if arguments.job:
        evidence = _ask_nodes(arguments.job)
    else:
        evidence = [_observe(find_job(arguments.pid, _setup))]
    report = _conclude(evidence)
    if report.verdict or arguments.format != "text":
        show(report, arguments.format)
    else:
        stacks = text.render_stacks(report, colour=wants_colour(sys.stdout))
        write(f"hangwatch: {printable(report.outcome)}\n\n{stacks}")
    return 1 if report.verdict else 0


def _setup(command: str) -> Setup:
    node = {name: value for name, value in os.environ.items() if name == "SLURMD_NODENAME"}
    return Setup(command, {}, identify([], node), store.RunFolder(os.devnull))  # It saves nothing.


def _observe(job: Job) -> Evidence:
    job.memory.tick()
    job.infer_steps()
    job.look()
    began = job.poll()
    while job.poll() - began < _WATCH_S:
        job.infer_steps()
        time.sleep(0.1)
    evidence = job.evidence(job.look(thorough=True))
    moved = job.stall.moved_at > began
    return replace(
        evidence, progress=replace(evidence.progress, stalled_s=0.0 if moved else evidence.at)
    )


def _conclude(evidence: list[Evidence]) -> Report:
    hang = find_hang(evidence)
    if any(one.progress.stalled_s == 0 for one in evidence):
        return build_report(evidence, None, outcome="making progress")
    if hang is None:
        return build_report(evidence, None, outcome="the job has ended")
    verdict = hang.verdict
    if hang.idle_s < _WATCH_S / 2 and not hang.closed:
        place = (
            f", at {verdict.culprit.file}:{verdict.culprit.line}" if verdict.culprit.file else ""
        )
        outcome = f"making progress, or looping: {verdict.summary}{place}"
        return build_report(evidence, None, outcome=outcome)
    outcome = f"it is left as it was; this was one look of {words.duration(_WATCH_S)}"
    return build_report(evidence, replace(verdict, stalled_s=None), hang, outcome)


def _ask_nodes(job: str) -> list[Evidence]:
    if not re.fullmatch(r"\d+(_\d+)?", job):
        raise UsageError(f"{job!r} is not a SLURM job id")
    try:
        listed = deadline.run(
            ["squeue", "-h", "-j", job, "-o", "%A %T %D"], _NODES_S
        ).stdout.split()
        if listed[1:2] != ["RUNNING"]:
            raise UsageError(f"SLURM job {job} is {listed[1].lower() if listed else 'not known'}")
        number, nodes = listed[0], listed[2]
        step = [
            "srun",
            "--overlap",
            f"--jobid={number}",
            f"-N{nodes}",
            f"-n{nodes}",
            "--ntasks-per-node=1",
            "--label",
        ]
        done = deadline.run(
            [*step, sys.executable, "-m", "hangwatch", "dump", "--evidence-of-job", number],
            _NODES_S,
        )
    except OSError as error:
        raise UsageError(f"cannot ask SLURM: {error}") from None
    # srun may cut long lines, so each node's JSON comes in labelled pieces.
    pieces: dict[str, list[str]] = {}
    for task, piece in re.findall(r"^ *(\d+): >(.*)$", done.stdout, re.MULTILINE):
        pieces.setdefault(task, []).append(piece)
    try:
        found = [decode(Evidence, store.parse_json("".join(p).encode())) for p in pieces.values()]
    except ValueError as error:
        raise UsageError(f"a node's answer cannot be read: {error}") from None
    if not found:
        reason = done.stderr.strip().rpartition("\n")[2] or "it runs no process"
        raise UsageError(f"no node of job {job} could be looked at: {reason}")
    return [replace(one, peers_expected=int(nodes)) for one in found]


def _serve_node(job: str) -> int:
    roots = slurm_tasks(job, os.environ.get("SLURMD_NODENAME", ""))
    if roots:
        data = json.dumps(encode(_observe(job_of(roots, _setup(proc.command(roots[0]))))))
        write("".join(f">{data[at : at + 900]}\n" for at in range(0, len(data), 900)))
    return 0
