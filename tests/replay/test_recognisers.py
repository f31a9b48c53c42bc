"""A recogniser that raises, and evidence that another release saved."""

from dataclasses import replace

import pytest
from catalog import Job, verdict_on

from hangwatch import debug
from hangwatch.diagnose import waits
from hangwatch.diagnose.hang import find_hang
from hangwatch.diagnose.report import build_report
from hangwatch.model.codec import decode, encode
from hangwatch.model.evidence import Death
from hangwatch.model.snapshot import Ref


def test_a_recogniser_that_raises_is_a_gap_and_proves_nothing(monkeypatch):
    def broken(thread):
        return {}["oops"] if thread.process.data.is_worker else None

    evidence, logged = [Job.named("libraries/stateful_loader_worker_deadlocks").evidence()], []
    assert find_hang(evidence).proven
    monkeypatch.setattr(waits, "_RECOGNISERS", (broken, *waits._RECOGNISERS))
    monkeypatch.setattr(debug, "swallowed", logged.append)
    hang = find_hang(evidence)
    assert not hang.provable and not hang.closed
    gap = build_report(evidence, None, hang).gaps[0]
    assert "DataLoader worker" in gap.what and "KeyError" in gap.reason
    assert gap.what in logged[0]


@pytest.mark.parametrize(
    "kind, saved, meant",
    [
        ("rlock", {"owner": 7, "count": 1}, {"thread": 7, "taken": True}),
        ("lock", {"count": 0}, {}),
        ("thread", {"owner": 7}, {"thread": 7}),
        ("process", {"owner": 7}, {"pid": 7}),
        ("loader", {"owner": 7, "count": 0}, {"pid": 7, "batch": 0}),
        ("queue", {"count": 3}, {"unfinished": 3}),
        ("rank", {"owner": 0}, {"rank": 0}),
        ("of-a-newer-release", {}, {}),
    ],
)
def test_a_saved_ref_keeps_its_meaning(kind, saved, meant):
    ref = decode(Ref, {"depth": 0, "expr": "x", "kind": kind, "key": "k", **saved})
    assert ref == Ref(0, "x", kind, "k", **meant) == decode(Ref, encode(ref))


def test_a_call_under_a_rank_branch_is_explained_when_the_other_rank_has_ended():
    evidence = Job.named("hangs/one_rank_validates_through_wrapper").evidence()
    processes = evidence.snapshot.processes
    gone = next(one for one in processes if one.is_rank and one.rank == 1)
    death = Death(evidence.at - 1, gone.pid, gone.parent, gone.command, rank=1, is_rank=True)
    left = replace(evidence.snapshot, processes=tuple(one for one in processes if one is not gone))
    finding = find_hang([replace(evidence, snapshot=left, deaths=(death,))]).finding
    assert "ended without joining" in finding.summary and "model.module" in finding.advice


def test_a_poll_of_a_pool_is_known_though_it_was_caught_awake():
    job = Job.named("hangs/pool_callback_raises")
    evidence = job.evidence()
    parent, *others = evidence.snapshot.processes
    awake = [
        replace(one, call=None, state="R") if one.name == "MainThread" else one
        for one in parent.threads
    ]
    processes = (replace(parent, threads=tuple(awake)), *others)
    verdict = verdict_on(
        replace(evidence, snapshot=replace(evidence.snapshot, processes=processes))
    )
    assert verdict.rule == "hang.pool-result-thread-died"
