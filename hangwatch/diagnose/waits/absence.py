"""What has become of a rank that others wait for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hangwatch.diagnose.graph import Fault, Wait
from hangwatch.diagnose.scene import Absent, Home, Party, Scene
from hangwatch.model import words
from hangwatch.model.evidence import Evidence

_LOST_HELP = (
    "check that node: `scontrol show node`, its kernel log and its network. Requeue the job "
    "without it (--on-stall requeue --exclude-node)"
)


class Absence(NamedTuple):
    parties: list[Party]  # the live ranks, and the nodes that went silent
    gone: list[int]
    unseen: list[int]


def account_for(ranks: Iterable[int], asker: Home) -> Absence:
    scene = asker.machine.scene
    live, absence = scene.world_of(asker), Absence([], [], [])
    ended, silent = _fates(scene)
    for rank in ranks:
        if rank in live:
            absence.parties.append(_whole_rank(live[rank]))
        elif rank in silent:
            absence.parties.append(silent[rank])
        else:
            (absence.gone if rank in ended else absence.unseen).append(rank)
    return absence


def _whole_rank(home: Home) -> Party:
    """Its training thread has to arrive, though another might do so in its place."""
    cache = home.machine.scene.cache
    if home not in cache:
        others = (one for one in home.actors if one is not home.lead)
        able = [one for one in others if one.works or one.thread.communicates]
        cache[home] = Party(home.name, Wait(None, [home.lead], rescuers=able, sure=True))
    party: Party = cache[home]
    return party


def _fates(scene: Scene) -> tuple[set[int], dict[int, Party]]:
    if "fates" not in scene.cache:
        deaths = (death for one in scene.evidence for death in one.deaths)
        ended = {death.rank for death in deaths if death.is_rank and death.rank is not None}
        lost = [(one, lost_node(one)) for one in scene.evidence if one.silent_s]
        scene.cache["fates"] = ended, {rank: party for one, party in lost for rank in one.ranks}
    fates: tuple[set[int], dict[int, Party]] = scene.cache["fates"]
    return fates


def lost_node(evidence: Evidence) -> Party:
    does = f"has not answered for {words.duration(evidence.silent_s)}"
    ranks = f" ({words.ranks(evidence.ranks)})" if evidence.ranks else ""
    node = Absent(min(evidence.ranks, default=None), f"node {evidence.node}{ranks}", evidence.node)
    fault = Fault("node-lost", does, _LOST_HELP, blame=node)
    return Party(node.name, Wait(does, idle_s=evidence.silent_s, fault=fault))
