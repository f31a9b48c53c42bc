"""Follows the larger holders from walk to walk, and picks those that hold the growth."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping

from hangwatch.inside.census import tensors
from hangwatch.inside.census.edges import Edges
from hangwatch.inside.census.roots import Roots
from hangwatch.inside.census.tree import GRAPH, ROOT, by_device
from hangwatch.inside.census.walk import Walk

_SHORTEST = 3
_SMALLEST = 256 << 10
_FEWEST_NODES = 30
_NODE_BYTES = 500  # about what an autograd node takes, without what it has saved
_MAX_POINTS = 8
_MAX_PLACES = 3000
_DEEPEST = 30
_NOISE = 0.02
_MOST = 0.6
_SURE_MARKS = 4


class Mark:
    """One holder at one walk."""

    def __init__(self, at: float, length: int, sizes: dict[str, int], graph: int) -> None:
        self.at = at
        self.length = length
        self.sizes = sizes  # by device
        self.graph = graph

    @property
    def heft(self) -> int:
        return sum(self.sizes.values()) + _NODE_BYTES * self.graph


class Trail:
    def __init__(self, node: int, marks: tuple[Mark, ...], is_container: bool) -> None:
        self.node = node  # in the latest walk
        self.marks = marks
        self.is_container = is_container

    @property
    def lengthens(self) -> bool:
        return self.is_container and self.marks[-1].length > self.marks[0].length

    @property
    def gain(self) -> float:
        """What it gains in a second, in bytes."""
        first = self.marks[0]
        last = self.marks[-1]
        gained = last.heft - first.heft
        if self.lengthens:  # A sample's estimates are too rough to be subtracted.
            gained = last.heft * (last.length - first.length) // last.length
        return gained / max(last.at - first.at, 0.001)


class Ledger:
    """It keeps numbers only, and nothing of the job's."""

    def __init__(self) -> None:
        self._marks: dict[Hashable, tuple[Mark, ...]] = {}

    def enter(self, walk: Walk, roots: Roots, edges: Edges, at: float) -> list[Trail]:
        """Note a walk, and return the holders that have grown, with none that only leads to one."""
        before = self._marks
        self._marks = {}
        grown = []
        places_left = _MAX_PLACES
        for node in _notable(walk):
            mark = _mark(walk, node, at)
            keys: list[Hashable] = [(walk.identities[node], walk.shapes[node].name)]
            # It may be made anew each time, so that only its place stays the same.
            if (mark.heft >= _SMALLEST or node in walk.graphs) and places_left:
                places_left -= 1
                keys.append(_place(walk, roots, edges, node))
            trails = []
            for key in keys:
                trails.append(_extended(before.get(key, ()), mark, node, walk.is_container(node)))
                self._marks[key] = trails[-1].marks
            longest = max(trails, key=lambda trail: len(trail.marks))
            if len(longest.marks) > 1:
                grown.append(longest)
        return _innermost(grown, walk.parents)


def _notable(walk: Walk) -> Iterator[int]:
    """Yield the nodes that are large enough to follow, and stand for themselves alone."""
    depths: list[int] = []
    for node, size in enumerate(walk.sizes):
        parent = walk.parents[node]
        depths.append(0 if parent == ROOT else depths[parent] + 1)
        if walk.weights[node] != 1 or not 0 < depths[node] <= _DEEPEST:
            continue
        tally = walk.tallies.get(node)
        shortest = 1 if tally else _SHORTEST  # One figure or decoder may take a great deal.
        is_long = walk.lengths.get(node, 0) >= shortest and walk.is_container(node)
        is_heavy = tally and (tally[GRAPH] >= _FEWEST_NODES or sum(tally.values()) >= _SMALLEST)
        if is_long or is_heavy or size >= _SMALLEST:
            yield node


def _mark(walk: Walk, node: int, at: float) -> Mark:
    tally: Mapping[str, int] = walk.tallies.get(node, {})
    sizes = {tensors.HOST: round(walk.sizes[node]), **by_device(tally)}
    length = walk.graphs.get(node) or walk.lengths.get(node, 0)
    return Mark(at, length, sizes, tally.get(GRAPH, 0))


def _place(walk: Walk, roots: Roots, edges: Edges, node: int) -> Hashable:
    """Return what tells the variable, attribute or item that refers to a node from all others."""
    parent = walk.parents[node]
    edge = edges.to(node)
    if not edge.form:
        return walk.identities[parent], walk.identities[node]
    root = roots.by_node.get(parent)
    owner = (root.module, id(root.code)) if root else walk.identities[parent]
    return hash((owner, edge.form, edge.name))


def _extended(earlier: tuple[Mark, ...], mark: Mark, node: int, is_container: bool) -> Trail:
    """Return the marks since a holder began to grow. Only the last is left if it has not."""
    alone = Trail(node, (mark,), is_container)
    if not earlier:
        return alone
    last = earlier[-1]
    if is_container and mark.length != last.length:
        has_risen = mark.length > last.length
        has_fallen = not has_risen
    else:
        has_risen = _is_heavier(mark, last)
        has_fallen = mark.heft < (1 - _NOISE) * last.heft
    if has_fallen or (not has_risen and _has_stopped(earlier, mark.at)):
        return alone
    marks = (*earlier, mark)
    if len(marks) > _MAX_POINTS:
        marks = (marks[0], *marks[2:])
    return Trail(node, marks, is_container)


def _has_stopped(marks: tuple[Mark, ...], now: float) -> bool:
    """Tell whether a holder that stands still has done so for too long to be between two stairs."""
    rises = [
        (before.at, after.at)
        for before, after in itertools.pairwise(marks)
        if after.length != before.length or _is_heavier(after, before)
    ]
    if not rises:
        return True
    rose_at = rises[-1][1]
    return rose_at < marks[-1].at and now - rose_at > max(end - start for start, end in rises)


def _is_heavier(mark: Mark, before: Mark) -> bool:
    """Tell whether a holder has gained more than it might by being reached another way."""
    if mark.graph > before.graph:
        return True
    return mark.heft - before.heft > max(_SMALLEST, _NOISE * before.heft)


def _innermost(grown: list[Trail], parents: list[int]) -> list[Trail]:
    """Drop each holder that grows only because one within it does."""
    by_node = {trail.node: trail for trail in grown}
    within = dict.fromkeys(by_node, 0.0)  # the gain of the holders that were kept, below each
    kept = []
    for trail in reversed(grown):  # A node comes after its parent.
        explained = within[trail.node]
        if explained <= _MOST * trail.gain or (trail.lengthens and not explained):
            kept.append(trail)
            explained = max(explained, trail.gain)
        above = parents[trail.node]
        while above != ROOT and above not in by_node:
            above = parents[above]
        # An object that is made anew may get an old one's address, and so a short trail by chance.
        is_sure = trail.lengthens or within[trail.node] > 0 or len(trail.marks) >= _SURE_MARKS
        if above != ROOT and (is_sure or len(trail.marks) >= len(by_node[above].marks)):
            within[above] += explained
    return kept
