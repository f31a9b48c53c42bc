"""The only code that may call a finding proven. It also names its doubts.

A proof of a hang accounts for everyone who could end the wait, in two steps:

1. The *knot* is the threads that wait only for one another. A wait with a doubt of its own, such
   as a timeout, counts as free to end, and so does each wait for it.
2. Every other thread of the job is accounted for: it is stuck too, it rests in a wait that is known
   to be harmless, or it belongs to a rank that is only the knot's victim.

Whatever is unknown is a doubt, so taking a reading away can never turn `likely` into `proven`.
A search of a thread's code or objects may add a doubt. It never takes one away.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from hangwatch import known
from hangwatch.diagnose.finding import Caveat, Finding, Grounds
from hangwatch.diagnose.graph import Basis, Graph, Vertex, Wait
from hangwatch.diagnose.views import JobView, ProcessView, RankGroup, ThreadView
from hangwatch.model import words
from hangwatch.model.kinds import ABOUT_MEMORY
from hangwatch.model.meeting import Meeting
from hangwatch.policy import PROOF_S

_MAX_DOUBTS = 30  # A large job may have the same doubt for each of thousands of ranks.
_BY_GROUNDS = {
    Grounds.WORDS: "this rests on the words of a message",
    Grounds.INFERRED: "this is inferred, and was not seen",
}
_NEVER_PROVEN = {
    Basis.ANY_PROCESS: "any process that has the pipe or semaphore could end the wait of {}",
    Basis.ARRIVAL: "a rank that has not arrived may still come, on any of its threads",
    Basis.GUESS: "the wait of {} is only inferred, so who can end it is not known for certain",
}
# Nothing shows that these waits belong to Python's threads, so native ones count too.
_OPEN_TO_NATIVE_THREADS = (Basis.LOST_OWNER, Basis.FILE_HOLDER, Basis.ANY_THREAD)
_BY_RECORDS = (Basis.RECORD, Basis.DEATH)
# A job is told to end by these, and cannot rely on them to break a deadlock.
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_TIMER_SIGNALS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}
# No alarm of another program can be seen from outside. These set none, a shell only for `read -t`.
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh"}
_WRAPPERS = {"time", "uv", "xargs", "make", "flock", "setsid", "tini", "dumb-init"}
_FILTERS = {"tee", "cat", "grep", "sed", "gzip"}
_RESTARTS = re.compile(r"--max[-_]restarts[= ]0*[1-9]")


class Judgement(NamedTuple):
    certainty: str
    doubts: tuple[str, ...]


def judge(finding: Finding) -> Judgement:
    """Decide whether a finding is proven: all of its headline was seen, and it has no doubt."""
    doubts = list(dict.fromkeys(finding.doubts))
    if len(doubts) > _MAX_DOUBTS:
        doubts.sort(key=lambda doubt: not isinstance(doubt, Caveat))
        kept = _MAX_DOUBTS - 1
        doubts[kept:] = [f"there are {len(doubts) - kept:,} more doubts"]
    if doubts:
        return Judgement("likely", tuple(doubts))
    if finding.basis is not Grounds.SEEN:
        return Judgement("likely", (_BY_GROUNDS[finding.basis],))
    return Judgement("proven", ())


class Proof:
    """Decides whether the training threads in `starts` can never move again.

    `guards` are the threads that may give up on them: the drivers above, and a main thread that
    does not train itself. The graph must have been built from both.
    """

    def __init__(
        self, job: JobView, graph: Graph, starts: Sequence[ThreadView], guards: Sequence[ThreadView]
    ) -> None:
        self._job = job
        self._graph = graph
        self._starts = dict.fromkeys(starts)
        self._guards = guards
        self._doubts_of_process = cache(lambda process: list(_doubts_of_process(process)))
        self._doubts_of_world = cache(lambda key: list(_doubts_of_world(job, key)))
        self._wait_doubts: dict[Vertex, list[str]] = {}

        self.stuck = graph.never_woken(self._is_doubted, _all_wakers)
        self.knot = graph.closure([one for one in starts if one in self.stuck], self.stuck)
        self._outside_doubts = list(self._doubts_outside_knot()) if self.knot else []
        self.holds = bool(self.knot) and not self._outside_doubts  # once it has lasted long enough

    def doubts(self, path: Sequence[Vertex], still_s: float) -> list[str]:
        """Return why the hang is not proven. `path` leads from a victim to the root."""
        if not self.holds:
            return self._outside_doubts or self._doubts_along(path)
        if still_s < PROOF_S:
            return [f"it has not yet stayed unchanged for {PROOF_S:.0f} s"]
        return []

    def _doubts_along(self, path: Sequence[Vertex]) -> list[str]:
        """Return why the waits make no knot, beginning at the root."""
        last_start = max((n for n, one in enumerate(path) if one in self._starts), default=0)
        chain = [*self._graph.way_round(path), *reversed(path[last_start:])]
        found = [doubt for vertex in chain for doubt in self._wait_doubts[vertex]]
        for vertex in chain:
            wait = self._graph.waits[vertex]
            if wait.basis is Basis.OPEN:
                continue
            others = [one for one in wait.possible_wakers if one not in chain]
            live: list[Any] = [one for one in others if one not in self.stuck]
            found += [f"{one.name} could still end the wait" for one in live[:2]]
        return found or ["not all of the waits were seen to close"]

    # Step 1: the waits.

    def _is_doubted(self, vertex: Any, wait: Wait) -> bool:
        if vertex not in self._wait_doubts:
            self._wait_doubts[vertex] = list(self._doubts_of_wait(vertex, wait))
        return bool(self._wait_doubts[vertex])

    def _doubts_of_wait(self, vertex: ThreadView | RankGroup, wait: Wait) -> Iterator[str]:
        if wait.basis is Basis.OPEN:
            yield f"{vertex.name} may still go on, since {_why_open(vertex, wait)}"
            return
        if wait.basis in _NEVER_PROVEN:
            yield _NEVER_PROVEN[wait.basis].format(vertex.name)
        if isinstance(vertex, RankGroup):
            if wait.basis in _BY_RECORDS:
                key = self._job.world_key(vertex.thread.process) if vertex.thread else None
                yield from self._doubts_of_world(key)
            return
        if wait.timed:
            yield f"{vertex.name} polls, or has a timeout of its own"
        if vertex.is_launcher:
            return
        yield from _doubts_of_timeout(vertex, wait)
        yield from self._doubts_of_process(vertex.process)
        yield from _doubts_of_native_threads(vertex, wait)
        if wait.basis is Basis.ANY_THREAD:
            # A queue or an event is how a handler wakes a job, even for a signal that ends it.
            for number in vertex.process.data.handlers or ():
                yield _doubt_of_handler(vertex.process, number)
            if _catches_ctrl_c(vertex):
                yield f"{vertex.name} catches KeyboardInterrupt, and may be waiting for Ctrl-C"

    # Step 2: everyone else.

    def _doubts_outside_knot(self) -> Iterator[str]:
        yield from self._doubts_of_other_trainers()
        for guard in self._guards:
            if guard not in self.stuck:
                yield f"{guard.name} may give up on the stuck part of the job, and go on"
        if any(isinstance(one, RankGroup) for one in self.knot) and self._may_victims_time_out:
            yield "another rank may time out and leave, which would end the collective"
        yield from _doubts_of_unseen_nodes(self._job)
        for process in self._neighbours:
            for thread in process.threads:
                if not self._is_accounted_for(thread):
                    yield _doubt_of_live_thread(thread, process in self._drivers)
            yield from _doubts_of_neighbour(process)
            if self._may_outlive_ranks(process) and self._may_victims_time_out:
                yield f"a timeout may end the ranks, after which {process.name} could go on"

    def _doubts_of_other_trainers(self) -> Iterator[str]:
        """A stuck rank dooms its world, but not another trial of a sweep."""
        stuck_by_world = {}
        for start in self._starts:
            if start in self.stuck and start.process.is_distributed:
                stuck_by_world[self._job.world_key(start.process)] = start.process
        for start in self._starts:
            if start in self.stuck:
                continue
            process = start.process
            stuck = stuck_by_world.get(self._job.world_key(process))
            if stuck is None or not process.is_distributed:
                yield f"{start.name} was not shown to be stuck too, and may go on"
            elif not _are_in_one_group(process, stuck):
                yield f"{start.name} was not seen to be in the group of {stuck.name}"

    def _may_outlive_ranks(self, process: ProcessView) -> bool:
        """Whether it could start the ranks again, or the next trial, once a rank has failed."""
        command = process.data.command
        if not command or _RESTARTS.search(command):
            return True
        if any(child.data.may_be_restarted for child in process.children):
            return True
        is_script = process.main.runs_users_code or not process.is_python
        return is_script and process in self._drivers

    @cached_property
    def _may_victims_time_out(self) -> bool:
        victims = [one for one in self._starts if one not in self.stuck]
        return not all(map(self._is_in_untimed_collective, victims))

    def _is_in_untimed_collective(self, thread: ThreadView) -> bool:
        wait = self._graph.waits[thread]
        if wait.basis is not Basis.RECORD or wait.timed:
            return False
        return not any(_doubts_of_timeout(thread, wait))

    @cached_property
    def _sharers(self) -> set[ProcessView]:
        """The processes that may have a lock for which a stuck thread waits."""
        waits = [self._graph.waits[vertex] for vertex in self.stuck]
        return {process for wait in waits for process in wait.sharers}

    @cached_property
    def _involved(self) -> set[ProcessView]:
        """The processes of the knot and those that share its locks, with their ancestors."""
        in_knot = {vertex.process for vertex in self.knot if isinstance(vertex, ThreadView)}
        return {one for process in in_knot | self._sharers for one in process.lineage}

    @cached_property
    def _drivers(self) -> set[ProcessView]:
        trainers = {start.process for start in self._starts}
        return {one for trainer in trainers for one in trainer.ancestors()} - trainers

    @cached_property
    def _neighbours(self) -> dict[ProcessView, None]:
        """All processes, but for the ranks that only wait for another, and their children."""
        neighbours: dict[ProcessView, None] = {}
        for process in self._job.processes:
            rank = process.owning_rank
            if rank is None or rank in self._involved or not self._awaits_arrival(rank):
                neighbours[process] = None
        return neighbours

    def _awaits_arrival(self, rank: ProcessView) -> bool:
        wait = self._graph.waits.get(rank.training_thread)
        if wait is None or not wait.on:
            return False
        groups = [one for one in wait.on if isinstance(one, RankGroup)]
        return any(group.wait.basis is Basis.ARRIVAL for group in groups)

    def _is_accounted_for(self, thread: ThreadView) -> bool:
        if thread in self.stuck or self._is_victim(thread) or _is_passive(thread):
            return True
        if thread.process in self._drivers or _may_send_signal(thread):
            return False
        return _only_writes(thread) or thread in self._stuck_neighbours

    def _is_victim(self, thread: ThreadView) -> bool:
        """Whether it trains in a world that the knot dooms, so that its own wait needs no proof."""
        if thread not in self._starts or thread.process in self._sharers:
            return False
        # Under Lightning, rank 0 is the parent of the others, and may still be only their victim.
        return thread.process not in self._involved or self._is_in_untimed_collective(thread)

    @cached_property
    def _stuck_neighbours(self) -> set[Vertex]:
        """The threads that no trainer waits for and that are stuck too, as on the same lock."""

        def is_free(vertex: Any, wait: Wait) -> bool:
            is_shared_further = any(one not in self._involved for one in wait.sharers)
            return is_shared_further or self._is_doubted(vertex, wait)

        threads = [thread for process in self._neighbours for thread in process.threads]
        return self._graph.including(threads).never_woken(is_free, _all_wakers)


def is_understood(thread: ThreadView) -> bool:
    """Return whether a thread is on the short list of those that can end no wait.

    The list names what is safe. A thread that it does not know costs a proof, and never a job.
    """
    return _is_passive(thread) or (_only_writes(thread) and not _may_send_signal(thread))


def is_harmless(process: ProcessView) -> bool:
    """Return whether a process is no doubt to any proof."""
    return all(map(is_understood, process.threads)) and not any(_doubts_of_neighbour(process))


def _is_passive(thread: ThreadView) -> bool:
    """Whether it acts only when another thread or process of the job gives it cause."""
    if not thread.process.is_python:
        return _waits_within_job(thread)
    if thread.is_launcher and thread is thread.process.main:
        # A launcher polls for ever, but a user's call of its parts may have a timeout.
        return _has_no_timeout(thread) or not thread.runs_users_code
    if thread.runs_users_code or thread.serves_runtime:  # A runtime can cancel its task.
        return False
    if thread.is_idle_worker:
        return thread.call is not None or thread.data.loop is not None
    return thread.runs(known.LAUNCHER_THREADS + known.RANK_OBSERVER)


def _waits_within_job(thread: ThreadView) -> bool:
    """Whether a program waits for its children, as a shell does, or for their output, like tee."""
    if thread.call is None or not _has_no_timeout(thread):
        return False
    program = thread.process.data.command.partition(" ")[0].rpartition("/")[2]
    if thread.calls("wait"):
        return program in _SHELLS | _WRAPPERS and bool(thread.process.children)
    ends = thread.call.ends
    if program not in _FILTERS or not ends:
        return False
    return all(end.kind == "pipe" and thread.node.holding(end.other_end) for end in ends)


def _only_writes(thread: ThreadView) -> bool:
    """Whether it is blocked while it passes on what others gave it, as a queue's feeder does."""
    is_writer = thread.runs(known.FEEDER + known.EVENT_WRITER)
    return is_writer and thread.calls("futex", "poll", "write") and not thread.runs_users_code


def _may_send_signal(thread: ThreadView) -> bool:
    data = thread.data
    is_searched = thread.process.data.answered and data.reaches is not None and not data.unread
    return data.signals or not is_searched


def _catches_ctrl_c(thread: ThreadView) -> bool:
    """Whether the user's code around its wait is a handler for SIGINT in all but name."""
    sites = [thread.site(frame) for frame in thread.frames if frame.is_users]
    return thread is thread.process.main and any(site.catches_ctrl_c for site in sites if site)


def _has_no_timeout(thread: ThreadView) -> bool:
    return thread.call is not None and thread.call.timed is False


def _all_wakers(wait: Wait) -> Sequence[Vertex]:
    return wait.possible_wakers


def _why_open(vertex: ThreadView | RankGroup, wait: Wait) -> str:
    if wait.unseen:
        return "what is awaited is out of sight"
    if isinstance(vertex, ThreadView):
        if vertex.process.is_stopped:
            return "a stopped process can be resumed"
        if vertex.calls("sleep"):
            return "it is only sleeping"
        if wait.fault and wait.fault.kind in ABOUT_MEMORY:
            return "the lack of memory only slows it"
        if vertex.works and not wait.spins:
            return "it is working"
    if wait.prompt or wait.excused or (wait.fault and wait.fault.kind == "io-stall"):
        return "what it waits for may yet answer"
    return "nothing that was seen rules out an end to the wait"


def _doubts_of_timeout(thread: ThreadView, wait: Wait) -> Iterator[str]:
    if wait.basis is Basis.RECORD:
        recorder = thread.process.data.recorder
        if recorder is None or any(entry.timeout_s is None for entry in recorder.pending):
            yield f"the timeout of the collective of {thread.name} is unknown"
        # The timeout of a wait() is in no record. Under NCCL, the thread spins or polls.
        if not thread.process.is_on_nccl and not _has_no_timeout(thread):
            yield f"{thread.name} may wait for its collective with a timeout"
    elif not thread.data.loop:  # A task's timeouts show in the wait of its loop.
        call = thread.call
        if call is None or (call.timed is None and not wait.spins):
            yield f"the system call of {thread.name} was not read, so it may have a timeout"


def _doubts_of_native_threads(thread: ThreadView, wait: Wait) -> Iterator[str]:
    awaited = [one.process for one in wait.on if isinstance(one, ThreadView)]
    # A timer can interrupt any wait of its own process too, unless that is inside a collective.
    own = [] if wait.basis is Basis.RECORD else [thread.process]
    for process in dict.fromkeys([*own, *awaited]):
        if process.data.native_timers:
            yield f"a native thread of {process.name} may be a timer that ends the wait"
    if wait.basis in _OPEN_TO_NATIVE_THREADS:
        for process in dict.fromkeys([thread.process, *wait.sharers]):
            if process.data.native_threads:
                yield f"a native thread of {process.name} could end the wait, through a callback"


def _doubts_of_process(process: ProcessView) -> Iterator[str]:
    """Yield what keeps any wait in this process from being proven."""
    if not process.is_python:
        return
    if not process.data.answered:
        yield f"{process.name} was only seen from outside, so its locks were not identified"
    else:
        yield from _doubts_of_signals(process)
    for thread in process.threads:
        for frame in thread.frames:
            if frame.file.startswith("<"):
                continue
            site = thread.site(frame)
            if site is None:
                yield f"the source of {frame.file} was not read"
            elif site.edited:
                yield Caveat(f"the source of {frame.file} was edited after the job began")


def _doubts_of_neighbour(process: ProcessView) -> Iterator[str]:
    """Yield what could set a process going, though all of its threads are accounted for."""
    data = process.data
    if data.thread_count is None or len(data.threads) < data.thread_count:
        yield f"not all threads of {process.name} were read"
    if not process.is_python or any(thread.runs_users_code for thread in process.threads):
        yield from _doubts_of_signals(process)
    elif process.main.runs(known.TASK_RUNNERS + known.WORKER_LOOP):
        yield from _doubts_of_idle_worker(process)


def _doubts_of_idle_worker(process: ProcessView) -> Iterator[str]:
    """Its initializer, or an earlier task, may have left a timer that runs the user's code."""
    data = process.data
    if data.handlers is None:
        yield f"the signal handlers of {process.name} were not read"
    elif data.has_alarm or data.native_timers or _TIMER_SIGNALS.intersection(data.handlers):
        yield f"{process.name} may have an alarm or a timer set"


def _doubts_of_signals(process: ProcessView) -> Iterator[str]:
    data = process.data
    if data.has_alarm:
        yield f"{process.name} has an alarm or a timer set"
    if process.is_python and (data.handlers is None or not data.answered):
        yield f"the alarms and signal handlers of {process.name} were not read"
    for number in sorted(set(data.interrupting) - _ENDING_SIGNALS):
        yield _doubt_of_handler(process, number)


def _doubt_of_handler(process: ProcessView, number: int) -> str:
    return f"the {words.signal_name(number)} handler of {process.name} could end the wait"


def _doubt_of_live_thread(thread: ThreadView, is_in_driver: bool) -> str:
    if thread.is_timer:
        return f"{thread.name} is a timer that has not fired yet"
    if is_in_driver:
        return f"{thread.name} is live, and may be how the job's driver gives up on it"
    return f"{thread.name} is not shown to be stuck, and could end the wait"


def _doubts_of_unseen_nodes(job: JobView) -> Iterator[str]:
    if job.is_partial:
        yield "some of the job's nodes were not seen"
    for evidence in job.evidence:
        snapshot = evidence.snapshot
        if evidence.silent_s or (snapshot is None and not evidence.ended):
            yield Caveat(f"the processes on {evidence.node} were not seen")
        elif snapshot and len(snapshot.processes) != snapshot.process_count:
            yield f"not all processes on {evidence.node} were read"


def _doubts_of_world(job: JobView, key: object) -> Iterator[str]:
    """Records can be compared only among ranks that met at one store."""
    live = job.worlds[key]
    if not live:
        yield "the ranks were not seen to meet at one store"
        return
    first, *others = live.values()
    for process in (first, *others):
        if not _are_in_one_group(process, first):
            yield f"{process.name} was not seen to meet the other ranks at one store"
            return
    for rank, ended in job.ended_ranks(first).items():
        if rank not in live and not _is_same(ended.death.meeting, first.data.meeting):
            yield f"rank {rank}, which has ended, was not seen to meet the others at one store"


def _are_in_one_group(one: ProcessView, other: ProcessView) -> bool:
    meetings = (one.data.meeting, other.data.meeting)
    if any(meeting and meeting.has_left for meeting in meetings):
        return False
    return _is_same(*meetings)


def _is_same(one: Meeting | None, other: Meeting | None) -> bool:
    return one is not None and other is not None and one.is_same(other) is True
