"""Whole PyTorch jobs from tests/jobs, each with its model-labelled answer in its header."""

import ast
import re
import shlex

import pytest
from harness import JOBS, marked_lines

pytestmark = pytest.mark.torch


def each_in(folder):
    paths = sorted((JOBS / folder).glob("*.py"))
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def launch(sandbox, path, *flags):
    source = path.read_text()
    rows = re.findall(r"^# (launch|kinds|ranks) = (.*)$", source, re.MULTILINE)
    header = {name: ast.literal_eval(value) for name, value in rows}
    command = shlex.split(header["launch"].format(file="train.py", port=sandbox.port))
    return sandbox.run(source, "--grace=1", *flags, command=command), header


@each_in("hangs")
def test_a_hang_is_named(sandbox, path):
    job, header = launch(sandbox, path, "--timeout=3", "--busy-timeout=12")
    assert job.wait() == 124, job.output
    verdict = job.verdict()
    culprit = verdict["culprit"]
    assert verdict["kind"] in header["kinds"], job.output
    assert culprit["rank"] in header.get("ranks", [culprit["rank"]]), job.output
    assert culprit["line"] in marked_lines(path.read_text()), job.output
    assert sandbox.processes() == []


@each_in("healthy")
def test_a_lookalike_is_left_alone(sandbox, path):
    job, _ = launch(sandbox, path, "--timeout=6")
    assert (job.wait(), job.report()["verdict"]) == (0, None), job.output
    assert sandbox.processes() == []
