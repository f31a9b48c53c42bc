"""Real programs under hangwatch. scripts/check-compatibility runs this in a venv that has them."""

from pathlib import Path

import pytest
from harness import HANGWATCH, marked_lines, wait_until

pytestmark = pytest.mark.timeout(900)

ACCELERATE = "accelerate launch --multi_gpu --num_processes=2 --num_machines=1 --mixed_precision=no --dynamo_backend=no --main_process_ip=127.0.0.1 --main_process_port={port}"
PROGRAMS = {
    "trainer.py": ("python", "lock-deadlock", None),
    "accelerated.py": (ACCELERATE, "queue-starved", 1),
    "compiled.py": ("python", "lock-deadlock", None),
}


def finish(sandbox, name, *, watch, hang=False):
    sandbox.write((Path(__file__).parent / name).read_text())
    watcher = [HANGWATCH, "run", "--out=out", "--timeout=20", "--"] if watch else []
    launcher = PROGRAMS[name][0].format(port=sandbox.port).split()
    variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(sandbox.folder / "inductor")}
    job = sandbox.start(*watcher, *launcher, "train.py", *["hang"] * hang, env=variables)
    wait_until(lambda: job.popen.poll() is not None, f"{name} to end", 600)
    sandbox.assert_nothing_left()
    return job


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_healthy_run_is_untouched(sandbox, name):
    watched, bare = finish(sandbox, name, watch=True), finish(sandbox, name, watch=False)
    assert (watched.wait(), bare.wait()) == (0, 0), watched.output
    ours, theirs = ([line for line in job.output.splitlines() if line.startswith("result:")] for job in (watched, bare))
    assert ours == theirs and len(ours) == 1
    assert "hangwatch:" not in watched.output
    report = watched.report()
    assert (report["verdict"], report["warnings"]) == (None, [])
    assert any(node["histories"] for node in report["steps"]), "no step was seen"


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_planted_hang_is_named(sandbox, name):
    job = finish(sandbox, name, watch=True, hang=True)
    print(job.output)
    assert job.wait() == 124
    verdict, (_, kind, rank) = job.verdict(), PROGRAMS[name]
    culprit = verdict["culprit"]
    assert (verdict["kind"], culprit["rank"]) == (kind, rank)
    assert culprit["file"].endswith("/train.py")
    assert culprit["line"] in marked_lines((sandbox.folder / "train.py").read_text())
