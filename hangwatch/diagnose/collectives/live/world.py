"""Collectives: who is in which, and who is missing or differs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from hangwatch import known
from hangwatch.diagnose.collectives import compare
from hangwatch.diagnose.collectives.live import signs, transport
from hangwatch.diagnose.collectives.live.absence import Absence, account_for
from hangwatch.diagnose.collectives.live.held import Held, held_up
from hangwatch.diagnose.collectives.parting.calls import awaited_call
from hangwatch.diagnose.collectives.parting.fault import mismatch
from hangwatch.diagnose.collectives.parting.flow import of_lone_call
from hangwatch.diagnose.collectives.parting.threads import unrecorded_race
from hangwatch.diagnose.collectives.parting.why import Party
from hangwatch.diagnose.collectives.phrases import pick
from hangwatch.diagnose.graph import Basis, Fault, Wait
from hangwatch.diagnose.hang_rules import hang_rule
from hangwatch.diagnose.views import Absent, ProcessView, RankGroup, ThreadView
from hangwatch.model import words
from hangwatch.model.dumps import DEFAULT_GROUP
from hangwatch.model.snapshot import Collective, Recorder

_RANK_LEFT = hang_rule(
    "hang.rank-left-early",
    "collective-mismatch",
    matches="ranks wait in a collective for a rank that has ended",
    means="that rank made fewer calls than the others",
    help=(
        f"{compare.SAME_ORDER}, up to the last. Look for what let this rank finish sooner: fewer "
        "batches, an early stop that it decided alone, or a call that only the others make"
    ),
)
_OTHER_GROUP = hang_rule(
    "hang.collective-in-other-group",
    "collective-mismatch",
    matches="all ranks on one machine's CPUs are in the same call, which has no record",
    means="no network can be at fault, so their groups or shapes most likely differ",
    help="use the process groups in the same order on every rank, with the same shapes",
)
_OUT_OF_SIGHT = hang_rule(
    "hang.rank-out-of-sight",
    "stall",
    matches="ranks wait in a collective for ranks that hangwatch cannot see",
    means="the cause lies with ranks that this hangwatch does not watch",
    help="the cause lies with those ranks; read the report of their node",
)


def collective(thread: ThreadView) -> Wait | None:
    """Recognise a wait in a collective, a send or a recv."""
    if helpers := _autograd_threads(thread):
        return Wait(
            "waits in backward for the autograd thread", helpers, basis=Basis.GUESS, spins=True
        )
    held = held_up(thread)
    if held is None:
        return None
    job = thread.job
    process = thread.process
    world = job.once((_World, job.world_key(process)), lambda: _World(job.world_of(process)))
    return Wait(
        None,
        [world.rank_group_of(held)],
        basis=Basis.RECORD if held.is_seen and not held.is_unaligned else Basis.GUESS,
        timed=held.is_timed,
        spins=True,
        framework_timed=True,
    )


def _autograd_threads(thread: ThreadView) -> list[ThreadView]:
    """Return the threads on which a GPU's backward runs hooks and custom functions."""
    if not thread.frames or not thread.frames[0].module.startswith(known.AUTOGRAD):
        return []
    others = (one for one in thread.siblings if one.frames)
    return [one for one in others if one.data.name.startswith(known.AUTOGRAD_THREAD)]


def _held_threads(process: ProcessView) -> list[Held]:
    """Return one thread for each collective that holds the rank up, its training thread first."""
    others = [one for one in process.threads if one is not process.training_thread]
    found: list[Held] = []
    for thread in (process.training_thread, *others):
        held = held_up(thread)
        if held and (not found or _is_another_call(held, found)):
            found.append(held)
    return found


def _is_another_call(held: Held, found: list[Held]) -> bool:
    """Return whether the recorder shows this thread in a collective that it has made itself."""
    if not held.is_seen or held.slot in [one.slot for one in found]:
        return False
    return awaited_call(held).data.thread == held.thread.data.ident


def _side_key(held: Held) -> object:
    """Return what the ranks that wait in one and the same call of a slot have in common."""
    entry = held.entry
    if entry.point_to_point:
        return held.rank
    if held.is_recorded:
        return compare.of_record(entry).binding
    place = signs.place_of(held.thread, held.thread.blamed)
    return entry.operation, place, held.peer, held.is_inferred


class _World:
    """The ranks of one world, sorted into sides that each wait in one and the same collective."""

    def __init__(self, world: dict[int, ProcessView]) -> None:
        self._world = world
        self._held: dict[int, Held] = {}  # by rank; of several, that of its training thread
        self._in_slot: dict[tuple[int, object], Held] = {}  # by rank and slot
        self._sides: dict[object, dict[object, list[Held]]] = defaultdict(lambda: defaultdict(list))
        self._rank_groups: dict[object, RankGroup] = {}
        for rank, process in world.items():
            for held in _held_threads(process):
                self._held.setdefault(rank, held)
                self._in_slot[rank, held.slot] = held
                self._sides[held.slot][_side_key(held)].append(held)

    def rank_group_of(self, held: Held) -> RankGroup:
        """Return the vertex for all ranks that wait in the same call as this one."""
        side_key = _side_key(held)
        key = (held.slot, side_key)
        if key not in self._rank_groups:
            side = self._sides[held.slot].get(side_key) or [held]
            self._rank_groups[key] = RankGroup(_ranks(side), self._wait(side), side[0].thread)
        return self._rank_groups[key]

    def _members(self, held: Held) -> Iterable[int]:
        data = held.thread.process.data
        if held.peers:
            return held.peers
        spans = data.recorder.groups.get(held.entry.group) if data.recorder else None
        if spans:
            return (rank for span in spans for rank in range(*span))
        return range(data.world or max(self._world, default=0) + 1)

    def _has_arrived(self, rank: int, first: Held) -> bool:
        """Return whether a rank has made its part of the call that `first` waits in."""
        other = self._held.get(rank)
        if other and (first.is_inferred or other.is_inferred):
            return True
        if first.peers:
            return other is not None and _pair_up(first, other)
        in_same_slot = self._in_slot.get((rank, first.slot))
        if in_same_slot:
            return in_same_slot.peer is None
        recorder = self._recorder_of(rank)
        if recorder is None or not first.is_recorded or first.entry.point_to_point:
            return False
        lane, sequence = first.slot
        earlier = _pending_up_to(recorder, first)
        in_slot = [entry for entry in earlier if entry.sequence == sequence]
        if any(entry.operation != first.entry.operation for entry in in_slot):
            return False  # It started another collective in this place, and went on.
        # Under gloo a collective that was started goes on by itself; a GPU runs them in order.
        is_behind = other is not None and other.entry.backend not in ("", "gloo")
        queued = bool(earlier) and first.entry.backend != "gloo" and is_behind
        return recorder.last.get(lane, 0) >= sequence and not queued

    def _missing(self, first: Held) -> list[int]:
        missing = [rank for rank in self._members(first) if not self._has_arrived(rank, first)]
        # Some peers of a batch may have done their part, and be waiting in a later one.
        outside = [rank for rank in missing if rank not in self._held]
        return outside if first.peers and outside else missing

    def _wait(self, side: list[Held]) -> Wait:
        first = side[0]
        missing = self._missing(first)
        absence = account_for(missing, first.thread.process)
        disagree = len(self._rivals(first)) > 1 and not (first.is_pairwise or first.is_inferred)
        present = side if missing or disagree else self._present(first)
        does = f"{pick(side, 'waits', 'wait')} in {first.label}{_group_note(first)}"
        if missing:
            does += f" for {words.ranks(missing)}"
        if missing and len(absence.unseen) == len(missing):
            does += ", out of sight"

        fault: Fault | None
        if disagree:
            fault = self._mismatch(first, evident=first.is_recorded or not missing)
        elif missing:
            fault = self._fault_of_missing(side, missing, absence)
        else:
            fault = self._fault_of_present(first, present)
        return Wait(
            does,
            [] if absence.gone else absence.awaited,
            needs_all=True,
            basis=_basis(first, absence, disagree),
            unseen=bool(absence.unseen) and not absence.gone,
            idle_s=None if missing else transport.idle_s(present, disagree),
            fault=fault,
        )

    def _fault_of_missing(
        self, side: list[Held], missing: list[int], absence: Absence
    ) -> Fault | None:
        """Return the fault, unless live ranks are merely late. The waits then lead on to those."""
        first = side[0]
        if absence.gone:
            return _left_early(side, list(absence.gone))
        if any(rank in self._held for rank in missing):
            return replace(self._cycle_fault, vague=len(first.peers) > 1 and self._has_outsider)
        if absence.unseen:
            summary = f"waits in {first.label} for {words.ranks(missing)}, out of sight"
            return Fault(_OUT_OF_SIGHT, summary, vague=True, blame=_nobody(absence.unseen))
        return None

    def _fault_of_present(self, first: Held, present: list[Held]) -> Fault:
        if not first.is_recorded and self._has_no_transport():
            summary = f"is in {first.label} like all ranks, but probably in another group or shape"
            return Fault(_OTHER_GROUP, summary)
        if first.is_recorded and not first.is_on_gpu:
            held = _held_threads(first.thread.process)
            in_lane = [one for one in held if one.entry.lane == first.entry.lane]
            if len(in_lane) > 1:
                return unrecorded_race(awaited_call(in_lane[0]), awaited_call(in_lane[1]))
        # These may in truth be waiting for a third rank.
        unsure = any(one.is_inferred or len(one.peers) > 1 for one in present)
        return transport.fault(present, self._finished(first), unsure and self._has_outsider)

    def _rivals(self, first: Held) -> list[list[Held]]:
        """Return the sides of this slot that are known to wait in a collective."""
        sides = self._sides[first.slot].values()
        return [side for side in sides if not (side[0].is_pairwise or side[0].is_inferred)]

    def _present(self, first: Held) -> list[Held]:
        """Return the ranks that wait in this collective or may do so, those seen to do so first."""
        others = [rank for rank in self._members(first) if rank != first.rank]
        found = [first, *(self._held[rank] for rank in others if rank in self._held)]
        if first.is_recorded and not first.is_pairwise:
            found = [one for one in found if one.is_inferred or one.slot == first.slot]
        return sorted(found, key=lambda held: held.is_inferred)

    def _finished(self, first: Held) -> list[int]:
        """Return the members whose recorders show that they have completed this collective."""
        if not first.is_recorded or first.is_pairwise:
            return []
        finished = []
        for rank in self._members(first):
            recorder = self._recorder_of(rank)
            if recorder and not _pending_up_to(recorder, first):
                finished.append(rank)
        return finished

    def _recorder_of(self, rank: int) -> Recorder | None:
        return self._world[rank].data.recorder if rank in self._world else None

    @property
    def _has_outsider(self) -> bool:
        """Whether some live rank waits in no collective."""
        return len(self._held) < len(self._world)

    def _mismatch(self, first: Held, evident: bool) -> Fault:
        def make() -> Fault:
            sides = self._rivals(first)
            return mismatch([awaited_call(held) for side in sides for held in side], evident)

        return first.thread.job.once((self, first.slot, evident), make)

    def _has_no_transport(self) -> bool:
        """Return whether all ranks use one machine's CPUs, so that no link or GPU can be stuck."""
        processes = self._world.values()
        on_cpus = not any(held.is_on_gpu for held in self._held.values())
        return on_cpus and len({process.node for process in processes}) == 1

    @cached_property
    def _cycle_fault(self) -> Fault:
        """The fault of ranks that wait for each other in different groups, or in send and recv."""
        return mismatch([awaited_call(held) for held in self._held.values()], evident=False)


def _left_early(side: list[Held], gone: list[int]) -> Fault:
    summary = f"ended without joining the {side[0].label} that the others wait in"
    fault = Fault(_RANK_LEFT, summary, evident=True, blame=Absent(gone[0], words.ranks(gone)))
    why = of_lone_call(Party(awaited_call(side[0]), _ranks(side)))
    return replace(fault, help=why.advice, facts=(why.because, *why.facts)) if why else fault


def _pair_up(one: Held, other: Held) -> bool:
    """Return whether each is the other end of the other's send, recv or batch."""
    if other.peers and one.rank not in other.peers:
        return False
    kinds = {held.entry.operation.partition("_")[0] for held in (one, other)}
    return kinds == {"send", "recv"} or (bool(other.peers) and "batch" in kinds)


def _pending_up_to(recorder: Recorder, held: Held) -> list[Collective]:
    """Return a rank's unfinished collectives in the lane of `held`, up to its place."""
    lane, sequence = held.slot
    found = (entry for entry in recorder.pending if not entry.point_to_point)
    return [entry for entry in found if entry.lane == lane and entry.sequence <= sequence]


def _basis(first: Held, absence: Absence, disagree: bool) -> Basis:
    """Return how it is known that the collective cannot end."""
    entry = first.entry
    if first.is_unaligned and (disagree or absence.gone):
        return Basis.GUESS
    if absence.gone:
        counts = [death.collectives or {} for death in absence.gone.values()]
        never_queued = any(last.get(entry.lane, math.inf) < entry.sequence for last in counts)
        is_seen = first.is_recorded and never_queued and not first.is_pairwise
        return Basis.DEATH if is_seen and first.thread.process.data.age_s else Basis.GUESS
    if absence.awaited:
        return Basis.ARRIVAL
    if absence.unseen or not disagree:
        return Basis.OPEN
    return Basis.RECORD if first.is_recorded else Basis.GUESS


def _nobody(ranks: list[int]) -> Absent:
    return Absent(ranks[0] if len(ranks) == 1 else None, words.ranks(ranks))


def _ranks(side: list[Held]) -> str:
    return words.ranks(held.rank for held in side)


def _group_note(held: Held) -> str:
    if not held.is_recorded or held.entry.point_to_point:
        return ""
    group = "" if held.entry.group == DEFAULT_GROUP else f" of group {held.entry.group}"
    return f" (collective {held.entry.sequence}{group})"
