"""A child that runs the script's top level again, and so does what only the rank should."""

from __future__ import annotations

from hangwatch import known
from hangwatch.diagnose.graph import Fault, Wait
from hangwatch.diagnose.hang_rules import hang_rule
from hangwatch.diagnose.views import ThreadView

_NO_MAIN_GUARD = hang_rule(
    "hang.no-main-guard",
    "rendezvous",
    matches="a child waits in torch.distributed while it imports the script",
    means="a child that is not forked runs the script's top level again, and joins as the rank",
    help=(
        'put init_process_group and all that follows it under `if __name__ == "__main__":`. '
        "Spawned workers import the script, and from Python 3.14 so does the default fork server"
    ),
    source="Lib/multiprocessing/spawn.py in CPython",
)


def script_run_again(thread: ThreadView) -> Wait | None:
    if not (thread.runs(known.MAIN_IMPORT) and thread.top_frames("torch.distributed")):
        return None
    data = thread.process.data
    where = f", in its child process {data.pid}" if data.is_rank else ""
    does = f"runs the script's top level a second time{where}, and waits there for other ranks"
    return Wait(does, spins=True, framework_timed=True, fault=Fault(_NO_MAIN_GUARD, does))
