"""Decides which processes take a census, and when each walk is due.

A process is followed once its memory has grown steadily, or its steps have steadily slowed. Walks
come ever further apart, and take at most 1% of the job's time. Only where memory would run out
before there is an answer do they take more.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hangwatch import wire
from hangwatch.capture.job.tree import Member, Tree
from hangwatch.capture.python.census import CensusReader
from hangwatch.capture.python.source import Sources
from hangwatch.diagnose import growing_processes, grows_on_gpu
from hangwatch.model.evidence import Memory
from hangwatch.model.growth import Census, Walk

_BUDGET = 0.01  # of the job's time
_OF_EACH_ROLE = 2  # Ranks run the same code, and so do workers. A walk of one holds up them all.
_MAX_ENDED = 4
_ENOUGH_WALKS = 4
_LEAST_STRIDE = 6 << 20
_USUAL_STRIDE = 32 << 20
_STRIDES_IN_THE_ROOM = 6
_MOST_UNSEEN = 16 << 20
_LEAST_ROOM = 24 << 20  # A walk must not be what sets off the kill.
# To look at an object writes to it, so a fork or its parent copies the pages that a walk meets:
# up to 30 MB in a first walk, and 170 MB in one through torch, transformers and Lightning.
_ROOM_TO_COPY = 64 << 20
_ROOM_TO_COPY_FAR = 1 << 30
_NEAR_S = 0.05  # what a walk from the job's own names is taken to cost, at least
_FAR_S = 1.5  # and a pair of walks through all libraries
_LEAST_GAP_S = 0.5
_MAX_DOUBLINGS = 10
_KEEPS_PLACE_S = 120.0  # after it was last seen to grow
_SLOWING_GAP_S = 2.0
_AWAITED_S = 25.0
_FLOOR_S = 1.0
_GAUGE_EVERY_S = 2.0, 60.0  # the least and the most
_GAUGES = 40


@dataclass
class _Followed:
    reader: CensusReader
    is_worker: bool
    rate: float = 0.0  # bytes a second, once its memory has grown steadily
    slows_since: float | None = None
    grows_on_gpu: bool = False
    asked_at: float = -math.inf
    grew_at: float = -math.inf
    gauged_steps: int = 0
    gauges: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_GAUGES))

    @property
    def is_suspect(self) -> bool:
        return bool(self.rate) or self.slows_since is not None or self.grows_on_gpu

    def may_be_asked(self, now: float) -> bool:
        """Tell whether it is time. One that is blocked, or under a debugger, is asked ever less."""
        gap_s = _LEAST_GAP_S * 2 ** min(self.reader.misses, _MAX_DOUBLINGS)
        return self.is_suspect and not self.reader.is_busy and now - self.asked_at >= gap_s


class Censuses:
    def __init__(self, tree: Tree, new_sources: Callable[[], Sources]) -> None:
        self._tree = tree
        self._new_sources = new_sources  # Each reader has a thread of its own.
        self._followed: dict[int, _Followed] = {}
        self._ended: deque[_Followed] = deque(maxlen=_MAX_ENDED)
        self._ended_cost_s = 0.0
        self._rate = 0.0  # of all processes that grow, in bytes a second

    def record(self) -> tuple[Census, ...]:
        """Return the latest answer of each process."""
        followed = [*self._ended, *self._followed.values()]
        return tuple(one.reader.census for one in followed if one.reader.census)

    def review(self, memory: Memory, now: float) -> None:
        """Follow the processes that grow, on the host or on a GPU, and ask for walks."""
        climbs = growing_processes(memory, roughly=True)
        for pid in sorted(climbs, key=lambda pid: -climbs[pid].rate):
            if followed := self._follow(pid, now):
                followed.rate = climbs[pid].rate
                followed.grew_at = now
        for member in [member for member in self._tree if _trains_on_a_gpu(member)][:1]:
            if followed := self._follow(member.pid, now):
                _gauge(followed, member.steps, now)
        if climbs:
            self._rate = sum(climb.rate for climb in climbs.values())
        self._ask_for_walks(memory, now)

    def note_slowing(self, pid: int, now: float) -> None:
        if (followed := self._follow(pid, now)) and followed.slows_since is None:
            followed.slows_since = now
            followed.grew_at = now

    def is_awaited(self, pid: int, now: float) -> bool:
        """Tell whether the census of a process that slows will soon have an answer."""
        followed = self._followed.get(pid)
        if followed is None or followed.slows_since is None:
            return False
        census = followed.reader.census
        has_answer = census is not None and len(census.walks) >= _ENOUGH_WALKS - 1
        return not has_answer and now - followed.slows_since < _AWAITED_S

    def _ask_for_walks(self, memory: Memory, now: float) -> None:
        for pid in self._followed.keys() - self._tree.members.keys():
            self._retire(self._followed.pop(pid))
        idle = {pid: one for pid, one in self._followed.items() if one.may_be_asked(now)}
        if not memory.samples:
            return
        room = memory.limit - memory.samples[-1].used
        for pid, followed in idle.items():
            member = self._tree.members[pid]
            walk = _from_outside(member, followed, memory, now)
            age_s = now - memory.samples[-1].at
            if age_s > _LEAST_GAP_S and followed.rate * age_s > _MOST_UNSEEN:
                continue  # The walk would be set against too old a reading.
            copies = self._shares_pages(member)
            least_room = _ROOM_TO_COPY if copies and not followed.reader.taken else _LEAST_ROOM
            if room >= least_room and self._is_due(followed, walk, room):
                followed.asked_at = now
                has_room = room >= _ROOM_TO_COPY_FAR or not copies
                may_go_far = has_room and self._may_spend(_FAR_S, now, room)
                followed.reader.take(walk, may_go_far=may_go_far)

    def _shares_pages(self, member: Member) -> bool:
        return any(one.stat.forked and member.pid in (one.pid, one.parent) for one in self._tree)

    def _follow(self, pid: int, now: float) -> _Followed | None:
        member = self._tree.members.get(pid)
        if pid in self._followed or member is None or member.pulse is None:
            return self._followed.get(pid)
        is_worker = member.role.worker is not None
        alike = [one for one in self._followed.values() if one.is_worker == is_worker]
        growing = [one for one in alike if now - one.grew_at < _KEEPS_PLACE_S]
        if len(growing) >= _OF_EACH_ROLE or not member.pulse.has_watchdog:
            return None
        self._followed[pid] = _Followed(CensusReader(member, self._new_sources()), is_worker)
        return self._followed[pid]

    def _retire(self, followed: _Followed) -> None:
        self._ended_cost_s += sum(followed.reader.costs_s)
        if followed.reader.census:
            self._ended.append(followed)

    def _left_s(self, now: float) -> float:
        """Return the time that walks may still take."""
        spent_s = sum(sum(one.reader.costs_s) for one in self._followed.values())
        return _BUDGET * now - self._ended_cost_s - spent_s

    def _may_spend(self, cost_s: float, now: float, room: int) -> bool:
        """Tell whether the budget pays for this, or memory would be gone long before it does."""
        wait_s = (cost_s - self._left_s(now)) / _BUDGET
        return wait_s <= 0 or _ENOUGH_WALKS * wait_s * self._rate > room

    def _is_due(self, followed: _Followed, walk: Walk, room: int) -> bool:
        reader = followed.reader
        walks = reader.census.walks if reader.census else ()
        cost_s = max(_NEAR_S, min(reader.costs_s[-3:], default=0.0))
        is_affordable = cost_s <= self._left_s(walk.at)
        if not walks:
            return reader.taken < _ENOUGH_WALKS and self._may_spend(cost_s, walk.at, room)

        first = walks[0]
        last = walks[-1]
        covered = last.memory - first.memory
        grown = walk.memory - last.memory
        own_room = room * followed.rate / max(self._rate, followed.rate, 1.0)
        stride = min(max(_USUAL_STRIDE, covered / 2), own_room / _STRIDES_IN_THE_ROOM)
        least = _LEAST_STRIDE if reader.taken <= _ENOUGH_WALKS else _USUAL_STRIDE
        if followed.rate and grown >= max(least, stride):
            is_needed = reader.taken < 2 * _ENOUGH_WALKS or grown >= covered
            return is_affordable or (is_needed and self._may_spend(cost_s, walk.at, room))
        if followed.grows_on_gpu:
            stride = max(_USUAL_STRIDE, (last.gpu - first.gpu) / 2)
            if walk.gpu - last.gpu >= stride:
                return is_affordable
        if followed.slows_since is not None:
            gap_s = max(_SLOWING_GAP_S, last.at - first.at)
            return is_affordable and walk.at - last.at >= gap_s
        return False


def _from_outside(member: Member, followed: _Followed, memory: Memory, now: float) -> Walk:
    """Return the walk that would be taken now, as far as the supervisor knows it."""
    latest_at = memory.samples[-1].at
    recent = [sample for sample in memory.samples if sample.at >= latest_at - _FLOOR_S]
    usages = [one for sample in recent for one in sample.processes if one.pid == member.pid]
    held = min((usage.anon + usage.shared for usage in usages), default=0)
    copied = usages[-1].copied if usages else 0
    fetches = member.pulse.cells[wire.FETCHES] if member.pulse else 0
    return Walk(now, member.steps or fetches, held, copied, followed.reader.gpu or 0)


def _trains_on_a_gpu(member: Member) -> bool:
    return bool(member.pulse and member.steps and member.pulse.slot(wire.CUDA))


def _gauge(followed: _Followed, steps: int, now: float) -> None:
    """Read the memory of a process's GPU now and then, and note if it grows steadily."""
    least_s, most_s = _GAUGE_EVERY_S
    last_at = followed.gauges[-1][0] if followed.gauges else -math.inf
    if followed.reader.is_busy or now - last_at < min(max(least_s, now / _GAUGES), most_s):
        return
    if steps == followed.gauged_steps:
        return
    followed.gauged_steps = steps
    followed.gauges.append((now, followed.reader.gpu or 0))
    followed.reader.gauge()
    followed.grows_on_gpu = followed.grows_on_gpu or grows_on_gpu(followed.gauges)
