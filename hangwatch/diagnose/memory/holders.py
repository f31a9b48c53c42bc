"""Decides from a census what holds the growth. To name a wrong thing is worse than to name none.

Much in a job grows harmlessly, such as a list of losses. So a holder is named only if its bytes
are a good part of the growth, or if it keeps what cannot be weighed and grows in step with memory.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass

from hangwatch.model.growth import HOST, SHARED, Census, GrowthKind, Point, Series, Walk

_LEAST_GROWTH = 8 << 20
_MOST = 0.5
_A_GOOD_PART = 0.2
_AFTER_TWO_WALKS = 0.7  # the share that a container needs, if it was seen to grow only once
_LEAST_OTHER = 0.1
_LEAST_SPAN = 0.3  # of the growth of the last walks, that a series must have seen
_LAST_WALKS = 10
_UNEVENNESS = 5.0
_FIGURES = 3  # To leave so many more open is a fault, however evenly memory grew.
_MANY_CALLBACKS = 20
_LEAST_GRAPH = 100  # nodes
_LEAST_OPAQUE_BYTES = 2 << 10  # for an item
_BLOCK_BYTES = 32  # of a small Python object
_STRAY_BLOCKS = 3  # a step
_NOISE_BLOCKS = 100  # between two walks
_SURE_BLOCKS = 250
_TENSOR_TYPES = ("Tensor", "ndarray")


@dataclass(frozen=True)
class Holding:
    """What a census explains. Without a `series`, no Python object holds the growth."""

    kind: GrowthKind
    census: Census
    first: Walk
    last: Walk
    series: Series | None = None
    share: float | None = None  # None where its bytes cannot be counted
    others: tuple[tuple[Series, float], ...] = ()  # with the share of each


def of_host(census: Census) -> Holding | None:
    """Return what holds the growth of a process's RAM, or None if the census cannot tell."""
    if len(census.walks) < 2:
        return None
    host = [one for one in census.series if one.device in (HOST, SHARED)]
    counted = _counted(census, host)
    if counted and _total(counted) >= _MOST:
        return counted
    return _copied(census) or _unweighed(census, host) or counted or _outside_python(census)


def of_copying(census: Census, copied: int) -> Holding | None:
    """Return the dataset's container, if it is large enough for the bytes that a fork has copied.

    That pages are copied is seen from outside, so one walk is enough.
    """
    largest = census.largest
    if largest is None or largest.points[-1].size < _MOST * copied:
        return None
    return Holding("copied", census, census.walks[0], census.walks[-1], largest)


def of_gpu(census: Census) -> Holding | None:
    """Return what holds the growth of a process's GPU memory."""
    on_gpu = [one for one in census.series if one.device not in (HOST, SHARED)]
    counted = _counted(census, on_gpu)
    if counted and _total(counted) >= _MOST:
        return counted
    graphs = [one for one in census.series if one.keeps_graphs]
    return _unweighed(census, graphs, on_gpu=True) or counted


def of_slowing(census: Census, slow_line: str) -> Holding | None:
    """Return what piles up and makes each step longer. `slow_line` is where the time goes."""
    rising = [one for one in census.series if _rises(one) >= 2]
    callbacks = [one for one in census.series if one.kind in ("hooks", "handlers")]
    # Walks among so many take long, so the warning may be due before the third.
    piles = [one for one in callbacks if one in rising or _are_many(one)]
    piles += [one for one in rising if one.kind == "graph" and one.frame]
    piles += [one for one in rising if one.name and one.name in slow_line.split()]
    for series in piles:
        span = _span(census, series)
        if span and _has_piled_up(series, *span):
            return Holding(series.kind, census, *span, series)
    return None


def grown(first: Walk, last: Walk, *, on_gpu: bool = False) -> int:
    return last.gpu - first.gpu if on_gpu else last.memory - first.memory


def freed_share(holding: Holding) -> float:
    """Return the share of the growth that is free, but kept by malloc."""
    first = holding.first
    last = holding.last
    if first.malloc_free is None or last.malloc_free is None or grown(first, last) <= 0:
        return 0.0
    return max(0.0, (last.malloc_free - first.malloc_free) / grown(first, last))


def has_seen_all(census: Census) -> bool:
    """Tell whether two walks, with growth between them, reached all that a name leads to."""
    return any(a.is_whole and b.is_whole for a, b in itertools.pairwise(census.walks))


def has_a_candidate(census: Census) -> bool:
    """Tell whether something grew that cannot be weighed, though it was not seen to be in step."""
    return any(_may_hold_more(census, series) for series in census.series)


def _total(holding: Holding) -> float:
    return (holding.share or 0.0) + sum(share for _, share in holding.others)


def _points(census: Census, series: Series) -> list[tuple[Walk, Point]]:
    walks = {walk.at: walk for walk in census.walks[-_LAST_WALKS:]}
    return [(walks[point.at], point) for point in series.points if point.at in walks]


def _span(census: Census, series: Series) -> tuple[Walk, Walk] | None:
    """Return the first and the last of the recent walks that have seen a series."""
    points = _points(census, series)
    return (points[0][0], points[-1][0]) if len(points) >= 2 else None


def _rises(series: Series) -> int:
    pairs = itertools.pairwise(series.points)
    return sum(b.length > a.length or b.size > a.size or b.graph > a.graph for a, b in pairs)


def _gain(series: Series, since: Walk) -> int:
    points = [point for point in series.points if point.at >= since.at]
    return points[-1].size - points[0].size if points else 0


def _saw_the_growth(census: Census, first: Walk, last: Walk, *, on_gpu: bool) -> bool:
    """Tell whether enough of the growth lies between two walks to judge by it."""
    recent = grown(census.walks[-_LAST_WALKS:][0], last, on_gpu=on_gpu)
    return grown(first, last, on_gpu=on_gpu) >= max(_LEAST_GROWTH, _LEAST_SPAN * recent)


def _counted(census: Census, candidates: list[Series]) -> Holding | None:
    """Return the holder whose bytes have grown the most, if they are a good part of the growth."""
    spans = [(series, span) for series in candidates if (span := _span(census, series))]
    spans.sort(key=lambda pair: -_gain(pair[0], pair[1][0]))
    for series, (first, last) in spans:
        on_gpu = series.device not in (HOST, SHARED)
        if not _saw_the_growth(census, first, last, on_gpu=on_gpu):
            continue
        total = grown(first, last, on_gpu=on_gpu)
        share = _gain(series, first) / total
        if share < _share_needed(series):
            continue
        rest = [one for one, _ in spans if one is not series and _rises(one) >= 2]
        shares = [(one, _gain(one, first) / total) for one in rest]
        scale = max(1.0, share + sum(part for _, part in shares))
        others = tuple((one, part / scale) for one, part in shares if part >= _LEAST_OTHER)
        return Holding(series.kind, census, first, last, series, share / scale, others)
    return None


def _share_needed(series: Series) -> float:
    if _rises(series) >= 2:
        return _A_GOOD_PART
    # Any other may only have been reached by another way.
    is_container = series.kind not in ("value", "object")
    has_lengthened = series.points[-1].length > series.points[0].length
    return _AFTER_TWO_WALKS if is_container and has_lengthened else float("inf")


def _unweighed(census: Census, candidates: list[Series], *, on_gpu: bool = False) -> Holding | None:
    """Return a holder of figures, graphs or native objects that has grown in step with memory."""
    figures = [one for one in candidates if one.kind == "figures"]
    graphs = [one for one in candidates if one.keeps_graphs and _graph_grows(census, one)]
    # All that is computed from a graph leads to it too. The cause is the one that is carried on.
    graphs.sort(key=lambda one: (one.frame is None, one.kind == "graph"))
    opaque = [one for one in candidates if one.opaque and _has_room_in_items(census, one)]
    for series in (*figures, *graphs, *opaque):
        span = _span(census, series)
        if not (span and _saw_the_growth(census, *span, on_gpu=on_gpu)):
            continue
        is_even = _rises(series) >= 2 and _is_in_step(_points(census, series), on_gpu=on_gpu)
        if is_even or (series.kind == "figures" and _are_left_open(census, series)):
            return Holding(series.kind, census, *span, series)
    return None


def _are_left_open(census: Census, figures: Series) -> bool:
    """Tell whether many were added, or a few with which memory grew, and little without."""
    added = figures.points[-1].length - figures.points[0].length
    if added >= _FIGURES:
        return True
    gains: dict[bool, list[int]] = {True: [], False: []}
    for (walk, point), (next_walk, next_point) in itertools.pairwise(_points(census, figures)):
        gains[next_point.length > point.length].append(grown(walk, next_walk))
    # A walk between two figures finds less growth than one figure has brought.
    return added >= 2 and bool(gains[False]) and sum(gains[False]) < sum(gains[True]) / added


def _graph_grows(census: Census, series: Series) -> bool:
    """Tell whether more than one step's graph is kept. That of one step comes and goes."""
    points = _points(census, series)
    if len(points) < 2:
        return False
    first_walk, first = points[0]
    last_walk, last = points[-1]
    if series.kind != "graph" and last.length > first.length:
        return True
    return last.graph - first.graph >= max(_LEAST_GRAPH, (last_walk.steps - first_walk.steps) / 2)


def _has_room_in_items(census: Census, series: Series) -> bool:
    """Tell whether the new items are few enough to be objects with memory of their own."""
    points = _points(census, series)
    if len(points) < 2:
        return False
    added = points[-1][1].length - points[0][1].length
    return added > 0 and grown(points[0][0], points[-1][0]) >= _LEAST_OPAQUE_BYTES * added


def _is_in_step(points: list[tuple[Walk, Point]], *, on_gpu: bool) -> bool:
    """Tell whether both halves of the growth took about the same bytes for each item or node."""
    # A walk may fall between two stairs, and find as many as the one before.
    outer = [(point.length, point.graph) for _, point in (points[0], points[-1])]
    inner = [pair for pair in points if (pair[1].length, pair[1].graph) not in outer]
    if not inner:
        return False
    ends = points[0], inner[len(inner) // 2], points[-1]
    ratios = []
    for (walk, point), (next_walk, next_point) in itertools.pairwise(ends):
        added = (next_point.graph - point.graph) or (next_point.length - point.length)
        if added <= 0:
            return False
        ratios.append(grown(walk, next_walk, on_gpu=on_gpu) / added)
    return min(ratios) > 0 and max(ratios) <= _UNEVENNESS * min(ratios)


def _are_many(callbacks: Series) -> bool:
    """Tell whether one module or logger has more hooks or handlers than anybody means it to."""
    return callbacks.points[-1].length >= _MANY_CALLBACKS * callbacks.alike


def _has_piled_up(series: Series, first: Walk, last: Walk) -> bool:
    points = [point for point in series.points if point.at >= first.at]
    return last.steps > first.steps and points[-1].length > points[0].length


def _copied(census: Census) -> Holding | None:
    first = census.walks[0]
    last = census.walks[-1]
    total = grown(first, last)
    if census.largest and last.copied - first.copied > _MOST * total > 0:
        return Holding("copied", census, first, last, census.largest)
    return None


def _outside_python(census: Census) -> Holding | None:
    """Return what malloc's own figures say, where no Python object grows."""
    walks = census.walks[-_LAST_WALKS:]
    first = walks[0]
    last = walks[-1]
    total = grown(first, last)
    if len(walks) < 3 or total < _LEAST_GROWTH:
        return None
    if first.malloc_used is None or first.malloc_free is None:
        return None
    if has_a_candidate(census):
        return None
    if (last.malloc_free or 0) - first.malloc_free >= _MOST * total:
        return Holding("fragmentation", census, first, last, _keeper_of_small_tensors(census))

    if not has_seen_all(census) or last.reached - first.reached >= _A_GOOD_PART * total:
        return None
    stray = _stray_blocks(census, walks)
    if not last.collects or stray >= _SURE_BLOCKS:
        return Holding("unreachable", census, first, last)
    if stray >= _NOISE_BLOCKS:
        return None  # They may be the job's, or the records of the walks themselves.
    in_malloc = (last.malloc_used or 0) - first.malloc_used
    if in_malloc >= _MOST * total:
        return Holding("native", census, first, last)
    return None


def _may_hold_more(census: Census, series: Series) -> bool:
    is_unweighed = bool(series.opaque) or series.kind == "figures"
    if is_unweighed and series.points[-1].length > series.points[0].length:
        return True
    return series.keeps_graphs and _graph_grows(census, series)


def _stray_blocks(census: Census, walks: tuple[Walk, ...]) -> float:
    """Return the Python objects added between two walks, beyond a few a step and those seen."""
    steps = max(1, walks[-1].steps - walks[0].steps)
    seen = sum(_gain(series, walks[0]) for series in census.series) / _BLOCK_BYTES
    # The median leaves out the walks' own objects, which come and go.
    rises = [after.blocks - before.blocks for before, after in itertools.pairwise(walks)]
    stray = statistics.median_low(rises) * len(rises) - seen
    return (stray - _STRAY_BLOCKS * steps) / len(rises)


def _keeper_of_small_tensors(census: Census) -> Series | None:
    """Return the container whose small tensors lie between the large ones that were freed."""
    keepers = [one for one in census.series if one.items in _TENSOR_TYPES and _rises(one) >= 2]
    return keepers[0] if len(keepers) == 1 else None
