"""The jobs that were aimed at the teardown and the hooks leave the same, watched and bare.

Those aimed at the proof are replayed from their recordings. scripts/aimed runs them all.
"""

import re
import sys

import aimed
import pytest

_KINDS = ("hooks_", "teardown_", "service_")
_LONG = ("ctrl_c", "wakes_by_alarm", "retries_upload", "cache_daemon", "small_stacks", "service_")


def case(job):
    marks = [pytest.mark.torch] if re.search(r'import torch\n|"torch"', job.read_text()) else []
    if "torch_lazily" in job.name and sys.version_info >= (3, 13):
        marks.append(pytest.mark.skip("there torch cannot be imported lazily, even unwatched"))
    if any(part in job.name for part in _LONG):
        marks.append(pytest.mark.slow)
    return pytest.param(job, id=job.stem, marks=marks)


JOBS = [job for job in sorted(aimed.FOLDER.glob("*/*.py")) if job.name.startswith(_KINDS)]
# A known difference: while a crashed thread is held to be read, the other threads run on. So this
# job stays the same only on a machine that reads it within the job's 0.3 s.
JOBS.remove(aimed.FOLDER / "second" / "hooks_skips_shard_whose_decoder_aborts.py")


@pytest.mark.parametrize("job", [case(job) for job in JOBS])
def test_it_is_neither_ended_nor_changed(job, tmp_path):
    bare = aimed.run(job, tmp_path / "run", watched=False)
    assert bare.outcome.status == 0, bare.outcome.output
    watched = aimed.run(job, tmp_path / "run", watched=True)
    assert watched.outcome == bare.outcome, watched.said


@pytest.mark.slow
def test_a_job_that_waits_for_ctrl_c_is_left_to_wait(tmp_path):
    job = aimed.FOLDER / "second" / "proof_holds_weights_until_ctrl_c.py"
    watched = aimed.run(job, tmp_path / "run", watched=True)
    assert watched.outcome.status == 0, watched.said
    assert watched.outcome.output.endswith("released\n")
