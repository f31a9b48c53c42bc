"""Supervisors of one run, who meet in its folder.

While the job steps, each only writes a small status now and then. In a stall each saves its
evidence and reads two small files; one, the lead, reads everyone's and judges for all. Freshness
is told by serial numbers and the reader's own clock, never by another node's.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import threading
import time
from dataclasses import replace
from typing import NamedTuple

from hangwatch import store
from hangwatch.capture import deadline
from hangwatch.model.codec import decode, encode
from hangwatch.model.evidence import Evidence, Status
from hangwatch.model.report import Decision
from hangwatch.supervise.clock import Clock
from hangwatch.supervise.identity import Identity

_SILENT_INTERVALS = 4


def status_interval(peers: int) -> float:
    """At most about 50 writes a second in all, however many nodes."""
    return max(2.0, peers / 50)


class View(NamedTuple):
    others: tuple[Evidence, ...] = ()
    someone_moves: bool = False


class _Heard(NamedTuple):
    status: Status
    at: float
    evidence: Evidence | None


class Peers:
    def __init__(self, folder: store.RunFolder, identity: Identity, clock: Clock) -> None:
        self._folder, self._me, self._clock = folder, identity.peer, clock
        self._alone = identity.peers_expected == 1
        self._interval = status_interval(identity.peers_expected) / 2
        self._lease_s = 6 * self._interval
        self._heard: dict[str, _Heard] = {}
        self._lead: tuple[object, float] = None, 0.0
        self._view: View | None = None
        self._round_at = 0.0
        self._turns = 0
        self.stalled = False
        self.decision: Decision | None = None
        if not self._alone:
            threading.Thread(target=self._run, daemon=True).start()

    def view(self) -> View | None:
        """What the others know, or None while it is for another supervisor to judge."""
        folder_hangs = self._clock.now() - self._round_at > 2 * self._lease_s
        return View() if self._alone or folder_hangs else self._view

    def claim(self, decision: Decision) -> Decision:
        """The decision that holds for all: the first to be made, or ours if none can be shared."""

        def publish() -> Decision:
            with contextlib.suppress(FileExistsError):
                self._folder.write_text(
                    store.DECISION, json.dumps(encode(decision)), only_first=True
                )
            return decode(Decision, self._folder.read(store.DECISION))

        held = deadline.attempt("decision", publish, 3)
        return held if isinstance(held, Decision) else decision

    def last_word(self) -> Decision | None:
        """For a job that is ending: has a peer already decided why?"""
        if not self._alone and self.decision is None:
            deadline.attempt("decision", self._read_decision, 3)
        return self.decision

    def _run(self) -> None:
        while True:
            try:
                self._round()
            except (OSError, ValueError):
                self._view = View()
            self._round_at = self._clock.now()
            time.sleep(self._interval * random.uniform(0.5, 1.0))

    def _round(self) -> None:
        if not self.stalled:
            if self._turns:
                self._folder.remove(store.LEAD)
            self._view, self._heard, self._turns = None, {}, 0
            return
        names = self._read_decision()
        lead = self._folder.read(store.LEAD) if store.LEAD in names else None
        now = self._clock.now()
        if lead != self._lead[0]:
            self._lead = lead, now
        is_ours = lead == [self._me, self._turns]
        if not is_ours and lead is not None and now - self._lead[1] < self._lease_s:
            self._view, self._heard, self._turns = None, {}, 0
            return
        # If several take the lead at once, the last write wins, and the rest see that next round.
        self._turns += 1
        self._folder.write(store.LEAD, [self._me, self._turns])
        if now - self._round_at > self._lease_s:
            self._heard = {}  # It was we who could not listen.
        self._view = self._gather() if is_ours else None

    def _read_decision(self) -> list[str]:
        names = os.listdir(
            self._folder.path
        )  # On NFS this also ends the caching of "no such file".
        if store.DECISION in names:
            self.decision = decode(Decision, self._folder.read(store.DECISION))
        return names

    def _gather(self) -> View:
        others, someone_moves = [], False
        for peer in self._folder.peers(".status.json"):
            if peer == self._me:
                continue
            with contextlib.suppress(OSError, ValueError):  # Unreadable is out of sight.
                status, at, evidence = self._heard[peer] = self._listen_to(peer)
                silent_s = self._clock.now() - at
                if status.state == "ended" and evidence:
                    others.append(replace(evidence, snapshot=None))
                elif silent_s > _SILENT_INTERVALS * status.interval_s:
                    ranks = tuple(r.rank for r in status.ranks if r.rank is not None)
                    stub = Evidence(status.node, peer, status.command, status.at, ranks=ranks)
                    others.append(replace(stub, silent_s=silent_s))
                elif status.state == "suspect" and evidence and evidence.snapshot:
                    others.append(evidence)
                else:
                    someone_moves = True
        return View(tuple(others), someone_moves)

    def _listen_to(self, peer: str) -> _Heard:
        status = decode(Status, self._folder.read(store.status_file(peer)))
        before = self._heard.get(peer)
        if before and before.status.serial == status.serial:
            return before
        evidence = before.evidence if before else None
        if status.state not in ("suspect", "ended"):
            evidence = None
        elif not (before and evidence and before.status.evidence_serial == status.evidence_serial):
            evidence = decode(Evidence, self._folder.read(store.evidence_file(peer)))
        return _Heard(status, self._clock.now(), evidence)
