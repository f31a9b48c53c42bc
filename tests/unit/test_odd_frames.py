"""Frames whose file is not there: py-spy's garbled samples, and code that only names a file."""

import os

import pytest

from hangwatch import debug, wire
from hangwatch.capture.python import pyspy
from hangwatch.capture.python.source import Sources
from hangwatch.model.frame import Frame

MAIN = ("/job/train.py", "<module>")
STEP = ("/job/train.py", "Model.step")


def dumped(monkeypatch, *readings):
    """The frames that come of these readings of py-spy's, all of which must be asked for."""
    left = list(readings)

    def run(*_, **__):
        frames = [{"filename": file, "name": name, "line": 3} for file, name in left.pop(0)]
        ids = {"thread_id": 1, "os_thread_id": 1, "thread_name": "", "owns_gil": True}
        return [{**ids, "frames": frames}]

    monkeypatch.setattr(pyspy, "_run", run)
    (thread,) = pyspy._dump(os.getpid(), False, 1).threads
    assert not left
    return [(os.path.basename(frame.file), frame.function) for frame in thread.frames]


def test_usual_stacks_are_read_once(monkeypatch):
    stack = [("<eval_with_key>.3", "forward"), ("lib.py", "<lambda>"), ("/bin/torchrun", "größe")]
    assert len(dumped(monkeypatch, stack)) == 3


@pytest.mark.parametrize(
    "garbled", [("dropout_p", "step"), ("/job/a.py", "Return the loss."), ("/\0", "f"), ("", "")]
)
def test_a_garbled_sample_is_taken_again(monkeypatch, garbled):
    found = dumped(monkeypatch, [garbled, MAIN], [STEP, MAIN])
    assert found == [("train.py", "step"), ("train.py", "<module>")]


@pytest.mark.parametrize("shim", ["<shim>", "__init__"])
def test_the_interpreters_own_frames_are_left_out(monkeypatch, shim):
    stack = [STEP, (shim, shim), MAIN]
    assert dumped(monkeypatch, stack) == [("train.py", "step"), ("train.py", "<module>")]


def test_frames_that_are_garbled_each_time_are_left_out(monkeypatch):
    readings = [[(word, "step"), MAIN] for word in ("dropout_p", "bias", "weight")]
    assert dumped(monkeypatch, *readings) == [("train.py", "<module>")]


def test_an_odd_name_that_is_read_twice_is_real(monkeypatch):
    stack = [("template", "top-level template code"), MAIN]
    assert dumped(monkeypatch, stack, stack)[0] == ("template", "top-level template code")


@pytest.mark.parametrize("name", ["missing.py", "folder", "binary.py", "nul\0.py"])
def test_a_file_that_cannot_be_read_is_a_gap_and_no_error(tmp_path, monkeypatch, name):
    swallowed = []
    monkeypatch.setattr(debug, "swallowed", swallowed.append)
    (tmp_path / "folder").mkdir()
    (tmp_path / "binary.py").write_bytes(b"\xff\xfe\x00")
    (gap,) = Sources().load([(Frame(f"{tmp_path}/{name}", 1, "f"), 0.0)])
    assert gap.what == f"the source of {tmp_path}/{name}"
    assert swallowed == []


@pytest.mark.parametrize(
    "edited", ["def f(a): return a + 2", "def f(a): return a - 1", "\ndef f(a): return a + 1", "("]
)
def test_sent_code_gets_a_file_only_if_that_compiles_to_it(tmp_path, edited):
    text = "def f(a): return a + 1"
    code = compile(text, wire.SENT_CODE, "exec").co_consts[0]
    path = tmp_path / "sent.py"
    frame = Frame(f"{wire.SENT_CODE}{wire.code_digest(code)}{path}", 1, "f")
    path.write_text(text + "  # a comment changes nothing")
    assert Sources().claim(frame).file == str(path)
    path.write_text(edited)
    assert Sources().claim(frame).file == wire.SENT_CODE
