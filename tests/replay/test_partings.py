"""What is said of ranks that have parted, and what must not be said."""

from dataclasses import replace

import pytest
from catalog import Job, verdict_on

from hangwatch.diagnose import build_report
from hangwatch.model.frame import Frame

STOPS_EARLY = "libraries/trainer_stops_early_on_one_rank"


def evidence_of(name):
    return Job.named(name).evidence()


def with_histories(evidence, change):
    processes = evidence.snapshot.processes
    changed = [replace(one, history=one.history and change(one.history)) for one in processes]
    return replace(evidence, snapshot=replace(evidence.snapshot, processes=tuple(changed)))


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("hangs/two_threads_share_a_group", "threads"),
        ("hangs/branch_while_threads_take_turns", "branch"),
        ("hangs/stop_flag_from_own_loss", "loop"),
        ("hangs/loaders_of_different_lengths", "loader-lengths"),
        (STOPS_EARLY, "flags"),
    ],
)
def test_each_reason_has_its_rule(name, rule):
    assert verdict_on(evidence_of(name)).rule == f"hang.collective-{rule}"


def test_two_threads_in_one_group_are_blamed_though_the_records_agree():
    evidence = evidence_of("hangs/two_threads_share_a_group")
    processes = evidence.snapshot.processes
    first = next(one for one in processes if one.is_rank)
    same = {name: getattr(first, name) for name in ("recorder", "history", "threads", "stepper")}
    alike = tuple(replace(one, **same) if one.is_rank else one for one in processes)
    verdict = verdict_on(replace(evidence, snapshot=replace(evidence.snapshot, processes=alike)))
    assert (verdict.rule, verdict.certainty) == ("hang.collective-threads", "likely")
    assert "neither completes" in verdict.summary


def test_each_of_two_threads_waits_in_its_own_call():
    verdict = verdict_on(evidence_of("hangs/two_threads_share_a_group"))
    lines = {"all_gather": "train.py:24", "all_reduce": "train.py:37"}
    for link in verdict.links:
        assert link.does.endswith(lines[link.does.split()[2]])
    assert not any("which side is wrong" in sentence for sentence in verdict.chain)


@pytest.mark.parametrize(
    ("name", "has_run_out"), [(STOPS_EARLY, False), ("hangs/loaders_of_different_lengths", True)]
)
def test_only_a_rank_with_fewer_batches_has_run_out_of_them(name, has_run_out):
    evidence = evidence_of(name)
    stops = build_report([evidence], verdict_on(evidence)).stops
    assert any("ran out of batches" in stop.did for stop in stops) == has_run_out


def test_a_callback_is_named_only_if_it_can_set_the_flag_on_one_rank_alone():
    evidence = evidence_of(STOPS_EARLY)
    verdict = verdict_on(evidence)
    assert "DefaultFlowCallback" not in verdict.parting.because
    assert "number of batches" not in verdict.help

    def without_early_stopping(history):
        kept = [one for one in history.flag_setters if one.owner != "EarlyStoppingCallback"]
        return replace(history, flag_setters=tuple(kept))

    unknown = verdict_on(with_histories(evidence, without_early_stopping))
    assert "can have set it" not in unknown.parting.because


def test_a_callback_of_the_users_does_not_get_the_advice_for_a_librarys():
    def as_the_users(history):
        frame = Frame("/job/train.py", 7, "on_evaluate")
        found = [one for one in history.flag_setters if one.owner == "EarlyStoppingCallback"]
        return replace(history, flag_setters=(replace(found[0], frame=frame),))

    verdict = verdict_on(with_histories(evidence_of(STOPS_EARLY), as_the_users))
    assert "EarlyStoppingCallback.on_evaluate at train.py:7" in verdict.parting.because
    assert "compute_metrics" not in verdict.help
