"""The census: that a level job takes none, and what it costs a job with 10 million objects."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.launch import JOBS, WATCHED, started

_LEVEL_S = 12
_LEAKING_S = 45  # With memory to spare, samples are 3 s apart, and growth shows after some 20 s.


def cost() -> Iterator[Figure]:
    walks, _, _ = _run("level", _LEVEL_S)
    yield Figure(
        "walks of a census in a job whose memory is level", f"{len(walks)}", "0", not walks
    )

    walks, figures, seconds = _run("leaks", _LEAKING_S)
    what = f"a census among {figures['objects'] / 1e6:.0f} million objects"
    has_answer = len(walks) >= 3
    gil_ms = 1000 * figures["gil_s"]
    added_mb = figures["added"] / 1e6
    share = 100 * sum(walks) / seconds
    yield Figure(f"{what}: longest hold of the GIL", f"{gil_ms:.0f} ms", "50 ms", gil_ms <= 50)
    yield Figure(f"{what}: memory added", f"{added_mb:.0f} MB", "50 MB", added_mb <= 50)
    measured = f"{share:.2f}%, in {len(walks)} walks"
    yield Figure(f"{what}: share of the job's time", measured, "1%", has_answer and share <= 1)


def _run(how: str, seconds: int) -> tuple[list[float], dict[str, float], float]:
    """Return the time of each walk, the job's own figures, and how long it ran."""
    began = time.monotonic()
    argv = (*WATCHED, sys.executable, JOBS / "hoard.py", how, seconds)
    with started(*argv, HANGWATCH_DEBUG="debug.log") as job:
        figures = json.loads(job.await_line("figures:"))
        log = (job.folder / "debug.log").read_text()
    walks = [float(took) for took in re.findall(r"of the census: ([\d.]+) s", log)]
    return walks, figures, time.monotonic() - began
