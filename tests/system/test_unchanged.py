"""Healthy jobs leave the same, watched and bare. scripts/matrix runs these under other Pythons."""

import json
import os
import sys

import pytest
import unchanged
from test_descriptors import start
from test_inside import bare_and_watched

QUICK = (
    *("variables", "interpreter", "children fork", "forks", "greenlets gevent", "event_loop"),
    *("debugger", "loader fork", "variables under cProfile"),
)
CASES = [
    pytest.param(case, id=str(case), marks=[] if str(case) in QUICK else [pytest.mark.slow])
    for case in unchanged.cases()
]


@pytest.mark.parametrize("case", CASES)
def test_a_healthy_job(case, tmp_path):
    if package := case.lacking():
        pytest.skip(f"needs {package}")
    bare = unchanged.run(case, tmp_path / "run", watched=False)
    assert bare.status == 0, bare.output
    assert unchanged.run(case, tmp_path / "run", watched=True) == bare


def test_no_file_closes_late_however_often_the_watchdog_looks(sandbox):
    sandbox.expect("handing in the pulse")
    go = sandbox.folder / "go"
    sandbox.env |= {"TEST_GO_FILE": str(go), "PYTHONPATH": str(unchanged.FOLDER)}
    source = (unchanged.FOLDER / "files.py").read_text()
    job, pulse = start(sandbox, source.replace("waiter.start()", "waiter.start(); print('ready')"))
    reads_of_variables = 0
    while reads_of_variables < 10:
        for _ in range(20):
            pulse.ask({"paths": None}, 60)
        threads = pulse.ask({"paths": {}}, 60)["threads"]
        reads_of_variables += any("unread" not in thread for thread in threads)
    pulse.close()
    go.touch()
    assert (job.wait(), job.output) == (0, "ready\nshort reads [] 0.0005\n")


def test_the_variables_of_a_thread_that_computes_are_not_read(sandbox):
    sandbox.expect("handing in the pulse")
    source = """
        import hangwatch, queue, threading, zlib
        def compute(own):
            while True:
                zlib.crc32(bytes(1 << 20))
        hangwatch.beat()
        threading.Thread(target=compute, args=[queue.Queue()], name="computes").start()
        print("ready")
        queue.Queue().get()
    """
    _, pulse = start(sandbox, source)
    threads = {"MainThread": {"unread": True}}
    while "unread" in threads["MainThread"]:
        threads = {thread["name"]: thread for thread in pulse.ask({"paths": {}}, 60)["threads"]}
    pulse.close()
    assert "queue" in [ref["kind"] for ref in threads["MainThread"]["refs"]]
    assert threads["computes"]["unread"] and not threads["computes"]["refs"]


def test_no_hook_lies_on_a_hot_path(sandbox):
    source = """
        import copy, json, os, sys, traceback
        import hangwatch
        hangwatch.beat()
        files = set()
        def note(frame, event, _):
            files.add(os.path.basename(frame.f_code.co_filename))
        def work():
            copy.deepcopy([id(note), sys._getframe().f_lineno])
            try:
                int("x")
            except ValueError:
                traceback.format_exc()
        work()  # The first call imports ast, and an import passes hangwatch's finders.
        sys.setprofile(note)
        work()
        sys.setprofile(None)
        print(json.dumps(sorted(file for file in files if "importlib._" not in file)))
    """
    bare, watched = bare_and_watched(sandbox, source)
    assert set(watched) <= set(bare)


def test_every_error_of_the_jobs_signal_handler_passes_through_the_hooks(sandbox):
    source = """
        import hangwatch, json, multiprocessing, signal
        class TimeIsUp(Exception):
            pass
        raised = False
        def time_is_up(*_):
            global raised
            raised = True
            raise TimeIsUp
        signal.signal(signal.SIGALRM, time_is_up)
        hangwatch.beat()
        lock, lost = multiprocessing.Lock(), 0
        def spin():  # In Python 3.13, a `try` does not cover the jump back of its own loop.
            signal.setitimer(signal.ITIMER_REAL, 0.0002)
            while not raised:
                lock._make_methods()
        for _ in range(500):
            raised = False
            try:
                spin()
                lost += 1
            except TimeIsUp:
                pass
        print(json.dumps(lost))
    """
    assert bare_and_watched(sandbox, source) == [0, 0]


def test_an_error_that_the_job_handled_is_not_saved_and_one_of_a_pool_is(sandbox):
    source = """
        import hangwatch, logging, multiprocessing, time
        hangwatch.beat()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(float, ["in a " + "pool"]).wait()
            try:
                int("by the " + "job")
            except ValueError:
                logging.exception("retrying")
                time.sleep(600)
    """
    job = sandbox.run(source, "--timeout=3", "--grace=1")
    assert job.wait() == 124
    saved = "".join(path.read_text() for path in job.out.rglob("*.json"))
    assert "in a pool" in saved and "by the job" not in saved


def test_a_forked_child_gets_its_watchdog_once_it_trains(sandbox):
    source = """
        import hangwatch, json, os
        hangwatch.beat()
        if os.fork() == 0:
            before = len(os.listdir("/proc/self/task"))
            hangwatch.beat()
            print(json.dumps([before, len(os.listdir("/proc/self/task"))]))
            os._exit(0)
        os.wait()
    """
    assert bare_and_watched(sandbox, source) == [[1, 1], [1, 2]]


def test_a_python_without_a_gil_gets_no_watchdog_and_the_report_says_so(sandbox):
    """TEST_FREE_THREADED_PYTHON names a real one. Otherwise this Python only says that it is."""
    python = os.environ.get("TEST_FREE_THREADED_PYTHON", sys.executable)
    source = f"""
        import os, sys, time
        if {python == sys.executable}:
            sys._is_gil_enabled = lambda: False
        import hangwatch
        hangwatch.beat()
        print("threads", len(os.listdir("/proc/self/task")))
        time.sleep(600)
    """
    sandbox.expect("runs without a GIL", "gap in .*py-spy")
    job = sandbox.run(source, "--timeout=2", "--busy-timeout=4", command=(python, "train.py"))
    assert job.wait() == 124
    assert "threads 1\n" in job.output
    assert "runs without a GIL" in json.dumps(job.report())
