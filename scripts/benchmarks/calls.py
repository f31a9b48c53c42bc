"""What the job's own threads pay: beat(), and the automatic hooks."""

from __future__ import annotations

import json
import os
import statistics
import sys
from collections.abc import Iterator

from benchmarks.figures import Figure, at_most, spread
from benchmarks.launch import JOBS, WATCHED, free_port, started

_TIMES_CHEAPER = 50


def beat() -> Iterator[Figure]:
    venv = os.environ["PEER_VENV"]
    launcher = [f"{venv}/bin/python", f"{venv}/nvrx/bin/ft_launcher", "--nproc-per-node=1"]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    command = [*launcher, *meeting, "--local-addr=127.0.0.1", JOBS / "heartbeats.py"]
    with started(*WATCHED, *command, PYTHONPATH=f"{venv}/nvrx") as job:
        ours, theirs = json.loads(job.await_line("microseconds:"))
    ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
    yield Figure("`beat()`", spread(ours, "µs", 3))
    yield Figure("the peer's `send_heartbeat`", spread(theirs, "µs"))
    holds = statistics.median(ratios) >= _TIMES_CHEAPER
    yield Figure(
        "`beat()` is cheaper by", spread(ratios, "times", 0), f"{_TIMES_CHEAPER} times", holds
    )


def hooks() -> Iterator[Figure]:
    with started(*WATCHED, sys.executable, JOBS / "hooks.py") as job:
        added = json.loads(job.await_line("microseconds:"))
    yield at_most("all hooks, for one step and one batch of 32", added, 10, "µs", 2)
