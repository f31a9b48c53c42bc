"""Real gloo jobs."""

import re
import textwrap

import pytest
from harness import explanation, marked_lines

pytestmark = pytest.mark.torch

PRELUDE = """\
import datetime, os, threading, time, torch, torch.distributed as dist, hangwatch
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(3)
dist.barrier()
hangwatch.beat()
"""
ODD_ONE_OUT = """
    if rank == 1:
        dist.broadcast(x, 0)  # culprit
    dist.all_reduce(x)
"""


def run(sandbox, body, *flags, ranks=2, **options):
    source = PRELUDE + textwrap.dedent(body)
    job = sandbox.run(source, "--grace=1", *flags, command=sandbox.torchrun(ranks), **options)
    return job, marked_lines(source)


def check(job, lines, kind, certainty, pattern, rank=None, status=124):
    assert job.wait() == status, job.output
    verdict = job.verdict()
    assert (verdict["kind"], verdict["certainty"]) == (kind, certainty), job.output
    assert verdict["culprit"]["line"] in lines and rank in (None, verdict["culprit"]["rank"])
    assert re.search(pattern, explanation(verdict), re.DOTALL), job.output


def test_the_minority_is_blamed_with_its_shapes(sandbox):
    job, lines = run(sandbox, ODD_ONE_OUT, ranks=3)
    pattern = r"rank 1 is in broadcast of \[3\].*ranks 0,2 are in all_reduce.*the `if` at line"
    check(job, lines, "collective-mismatch", "proven", pattern, rank=1)
    assert re.search(r"^ranks 0,2$", job.output, re.MULTILINE)  # their stacks, merged


def test_with_the_recorder_off_the_stacks_tell(sandbox):
    job, lines = run(sandbox, ODD_ONE_OUT, "--timeout=3", env={"TORCH_FR_BUFFER_SIZE": "0"})
    check(job, lines, "collective-mismatch", "likely", "broadcast.*all_reduce", rank=1)


def test_where_nothing_decides_both_sides_are_shown(sandbox):
    body = """
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(x, group=groups[rank])  # culprit
    """
    job, lines = run(sandbox, body)
    check(job, lines, "collective-mismatch", "proven", "group 1.*group 2.*nothing decides")


def test_ranks_that_both_receive_first(sandbox):
    job, lines = run(sandbox, "dist.recv(x, 1 - rank)  # culprit")
    check(job, lines, "collective-mismatch", "proven", "pair each send")


def test_a_rank_that_skips_a_sharded_forward(sandbox):
    body = """
        from torch.distributed.fsdp import fully_shard
        mesh = dist.init_device_mesh("cpu", (2,))
        model = fully_shard(torch.nn.Linear(3, 4), mesh=mesh)
        if rank == 0:
            model(x)  # culprit
        dist.barrier()
    """
    job, lines = run(sandbox, body)
    check(job, lines, "collective-mismatch", "proven", "all_gather.*barrier", rank=0)


def test_a_thread_pool_that_did_not_survive_the_fork_has_native_frames(sandbox):
    source = """\
        import multiprocessing, torch
        torch.set_num_threads(2)
        big = torch.ones(1 << 20) * 2
        child = multiprocessing.get_context("fork").Process(target=lambda: big * 2)  # culprit
        child.start(); child.join()
    """
    job = sandbox.run(source, "--grace=1")
    check(job, marked_lines(source), "fork-deadlock", "proven", "thread pool of libgomp")
    assert job.report()["stacks"][0]["native"]


def test_when_torchs_own_timeout_comes_first_the_last_look_explains_it(sandbox):
    body = """
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=7))
        hangwatch.beat()
        if rank == 1:
            threading.Event().wait()  # culprit
        dist.all_reduce(x, group=hasty)
    """
    job, lines = run(sandbox, body)
    check(job, lines, "queue-starved", "likely", "torch's own timeout", rank=1, status=1)


def test_an_exception_after_a_long_wait_is_no_verdict(sandbox):
    body = """
        if rank == 1:
            time.sleep(4)
            raise ValueError("bad batch")
        dist.barrier()
    """
    job, _ = run(sandbox, body)
    assert (job.wait(), job.report()["verdict"]) == (1, None)


def test_a_sleeping_thread_that_will_join_spoils_the_proof_of_a_cycle(sandbox):
    body = """
        side = dist.new_group([0, 1])
        def join_late():
            time.sleep(13)
            dist.all_reduce(x, group=side)
        if rank == 0:
            threading.Thread(target=join_late).start()
        else:
            dist.all_reduce(x, group=side)
        dist.barrier()
    """
    job, _ = run(sandbox, body)
    assert (job.wait(), job.report()["verdict"]) == (0, None)


def test_collectives_that_complete_are_progress(sandbox):
    body = """
        for _ in range(40):
            time.sleep(0.3)
            dist.all_reduce(x)
    """
    job, _ = run(sandbox, body, "--timeout=3", "--busy-timeout=9")
    assert (job.wait(), job.report()["verdict"]) == (0, None)
