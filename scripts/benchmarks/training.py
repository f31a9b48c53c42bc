"""Training with 10 ms steps, watched against bare.

Three jobs take short turns: a bare one, a watched one, and a second bare one that shows the noise.
The two that wait are stopped, hangwatch included. Fresh processes differ a little in speed for
life, so the whole is repeated with new ones.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator

import psutil

from benchmarks.figures import Figure, at_most, spread
from benchmarks.launch import JOBS, WATCHED, Job, started

_STEP_S = 0.010
_STEPS_IN_A_TURN = 20
_ROUNDS, _LAUNCHES = 24, 6


def _take_turn(job: Job, layers: int) -> float:
    family = job.family()
    for process in reversed(family):
        process.resume()
    job.tell(f"{_STEPS_IN_A_TURN} {layers}")
    seconds = float(job.await_line("seconds:"))
    for process in job.family():
        with contextlib.suppress(psutil.NoSuchProcess):  # a py-spy that has just ended
            process.suspend()
    return seconds


def _rounds() -> Iterator[tuple[float, ...]]:
    """Seconds for a step: bare, watched, and bare again."""
    command = (sys.executable, JOBS / "steps.py")
    with (
        started(*command) as bare,
        started(*WATCHED, *command) as watched,
        started(*command) as twin,
    ):
        jobs, layers = (bare, watched, twin), 40
        for job in jobs * 2:
            layers = max(1, round(layers * _STEP_S / _take_turn(job, layers)))
        for order in itertools.islice(itertools.cycle(itertools.permutations(jobs)), _ROUNDS):
            taken = {job: _take_turn(job, layers) for job in order}
            yield tuple(taken[job] for job in jobs)


def slowdown() -> Iterator[Figure]:
    rounds = [one for _ in range(_LAUNCHES) for one in _rounds()]
    slower = [100 * (2 * watched / (bare + twin) - 1) for bare, watched, twin in rounds]
    noise = [100 * (twin / bare - 1) for bare, _, twin in rounds]
    yield Figure("a bare training step", spread([1000 * bare for bare, _, _ in rounds], "ms"))
    yield at_most("watched training is slower by", slower, 0.5, "%", 2)
    yield Figure("its noise: bare against bare", spread(noise, "%", 2))
