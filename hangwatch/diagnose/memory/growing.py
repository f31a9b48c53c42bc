"""Finds the processes whose memory grows steadily, long before that is worth a warning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hangwatch.diagnose.memory import floor, growers
from hangwatch.diagnose.memory.floor import Climb, Point
from hangwatch.model.evidence import Memory, MemorySample

_SHORTEST_S = 4.0
_SHORTEST_ROUGH_S = 1.5
_SHARE = 0.02  # of the limit, but within the next two
_LEAST_BYTES = 16 << 20
_ENOUGH_BYTES = 256 << 20
_SHARE_OF_ROOM = 0.25
_LEAST_GPU_BYTES = 64 << 20
# Before its first step every job grows, as it imports and loads.
_SHORTEST_START_UP_S = 15.0
_START_UP_SHARE = 0.4  # of the limit


def growing_processes(memory: Memory, *, roughly: bool = False) -> dict[int, Climb]:
    """Return, by pid, the job's processes whose floor has risen steadily up to now.

    `roughly` adds those that would fill the room before that could be seen, as in a few stairs.
    """
    samples = since_first_step(memory.samples)
    if not samples:
        return {}
    if samples[-1].steps:
        shortest_s = _SHORTEST_S
        least = min(max(_LEAST_BYTES, _SHARE * memory.limit), _ENOUGH_BYTES)
    else:
        shortest_s = _SHORTEST_START_UP_S
        least = _START_UP_SHARE * memory.limit

    room = memory.limit - samples[-1].used
    in_job = {holder.pid for holder in memory.holders if holder.in_job}
    found = {}
    for pid, points in _points_by_pid(samples).items():
        if pid not in in_job or points[-1].size - min(point.size for point in points) < least:
            continue
        steady = (climb for climb in floor.climbs(points, shortest_s) if climb.grown >= least)
        climb = next(steady, None)
        if climb is None and roughly and samples[-1].steps:
            climb = _in_few_stairs(points, max(least, _SHARE_OF_ROOM * room))
        if climb:
            found[pid] = climb
    if not found and samples[-1].steps:
        copiers = _copiers(samples, least)
        return {pid: climb for pid, climb in copiers.items() if pid in in_job}
    return found


def _in_few_stairs(points: Sequence[Point], least: float) -> Climb | None:
    climb = floor.rough_climb(points, _SHORTEST_ROUGH_S)
    return climb if climb and climb.grown >= least else None


def grows_on_gpu(readings: Iterable[tuple[float, int]]) -> bool:
    """Tell whether the peak of a process's GPU memory, as read at these times, rises steadily."""
    points = [Point(at, size) for at, size in readings if size]
    return any(climb.grown >= _LEAST_GPU_BYTES for climb in floor.climbs(points, _SHORTEST_S))


def since_first_step(samples: Sequence[MemorySample]) -> Sequence[MemorySample]:
    """Return the samples without those of the start-up, unless the job has not stepped yet."""
    return [sample for sample in samples if sample.steps] or samples


def totals(samples: Sequence[MemorySample]) -> list[Point]:
    """Return the use of all that falls under the limit, over time."""
    return [Point(sample.at, sample.used, sample.steps) for sample in samples]


def ends_of(climb: Climb, samples: Sequence[MemorySample]) -> tuple[MemorySample, MemorySample]:
    """Return the samples on the floor with which a climb of the totals begins and ends."""
    first = [sample for sample in samples if sample.used <= climb.began][-1]
    last = [sample for sample in samples if sample.used <= climb.reached][-1]
    return first, last


def _copiers(samples: Sequence[MemorySample], least: float) -> dict[int, Climb]:
    """Return the forks that copy their parent's pages, if nothing else makes the total rise.

    A fork's own pages are costly to count, and so are counted too seldom to show a steady rise.
    """
    if not any(usage.copied for usage in samples[-1].processes):
        return {}
    for climb in floor.climbs(totals(samples), _SHORTEST_S):
        if climb.grown < least:
            break
        first, last = ends_of(climb, samples)
        before = {usage.pid for usage in first.processes}
        gains = growers.gains(first, last)
        pids = [gain.pid for gain in gains if gain.pid in before and gain.copied > 0]
        allocated = sum(max(0, gain.size - gain.copied) for gain in gains)
        if pids and max(allocated, last.shared - first.shared) < climb.grown / 2:
            return dict.fromkeys(pids, climb._replace(rate=climb.rate / len(pids)))
    return {}


def _points_by_pid(samples: Sequence[MemorySample]) -> dict[int, list[Point]]:
    """Return the sizes over time of each process that the latest sample has."""
    points: dict[int, list[Point]] = {usage.pid: [] for usage in samples[-1].processes}
    for sample in samples:
        for usage in sample.processes:
            if usage.pid in points:
                points[usage.pid].append(Point(sample.at, growers.held(usage), sample.steps))
    return points
