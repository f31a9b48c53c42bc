"""The processes of one node at one moment. Durations count back from that moment, so snapshots
of different nodes can be compared without their clocks."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from hangwatch import known
from hangwatch.model.frame import Frame
from hangwatch.model.gpu import Cuda
from hangwatch.model.kinds import BlockKind, CallName, EndKind, LoopKind, RefKind
from hangwatch.model.loops import Loop, Sample
from hangwatch.model.meeting import Meeting
from hangwatch.model.parting import History
from hangwatch.model.role import Role

_CALLED = re.compile(r"[\w.\[\]]+(?=\()|(?<=iter\()[\w.]+(?=,)")


def _uncounted() -> None:
    """Return None. A field with a factory is always saved, so only an older file lacks it."""


@dataclass(frozen=True, slots=True)
class Gap:
    """A reading that failed."""

    what: str
    reason: str
    remedy: str | None = None


@dataclass(frozen=True, slots=True)
class Block:
    """The lines from `first` to `last`, which run or not as the statement at `line` decides."""

    kind: BlockKind
    line: int
    first: int
    last: int
    test: str = ""
    tests_rank: bool = False


@dataclass(frozen=True, slots=True)
class Site:
    """What the source says about one line."""

    text: str
    mentions: tuple[str, ...] = ()  # objects that the line enters or calls a method of
    held: tuple[str, ...] = ()  # objects of the enclosing `with` statements
    rebound: tuple[str, ...] = ()  # those of them whose names the code assigns more than once
    acquired: tuple[str, ...] = ()  # objects acquire()d earlier in the function, not yet released
    loop: LoopKind | str | None = None  # the innermost loop
    polled: tuple[str, ...] = ()  # objects that this loop tests, if it does nothing else but sleep
    goes_on: bool = False  # its function has more than sleeping and exiting left to do
    cleans_up: bool = False  # it is in a `finally`, or in an `except` that goes on to raise or exit
    blocks: tuple[Block, ...] = ()  # for the user's code, those around it, innermost first
    around: tuple[str, ...] = ()  # for the user's code, the lines from `around_from` on
    around_from: int = 0
    edited: bool = False  # the file changed after the process started
    calls: tuple[str, ...] = field(default_factory=tuple)  # on the line, such as "time.sleep"
    loop_calls: tuple[str, ...] = ()  # those that the condition of its `while` loop calls
    loop_may_work: bool = False  # its loop does more than read clocks and test this machine
    catches_ctrl_c: bool = False  # its function would catch a KeyboardInterrupt from this line
    enters: bool = False  # a `with` statement begins on it
    names_timeout: bool = False  # its statement has a keyword or a variable of such a name
    loops: tuple[Loop, ...] = ()  # those around it, innermost first

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        """Fill in what a line calls, of which older releases saved only the text."""
        if "calls" in saved:
            return saved
        text = saved.get("text", "")
        heads = [row for row in saved.get("around", ()) if row.lstrip().startswith("while ")]
        return saved | {
            "calls": _CALLED.findall(text),
            "loop_calls": _CALLED.findall("\n".join(heads)),
            "enters": text.startswith(("with ", "async with ")),
            "names_timeout": "timeout" in text,
        }


@dataclass(frozen=True, slots=True)
class Ref:
    """An object that a frame names, as the watchdog identified it."""

    depth: int
    expr: str
    kind: RefKind
    key: str
    lock: str | None = None  # key of the lock that entering it takes
    taken: bool = False  # whether that lock is taken
    thread: int | None = None  # the ident of a Thread, or of the thread that owns an RLock
    pid: int | None = None  # of a child process, or of the worker that owes a loader's next batch
    rank: int | None = None  # the other end of a send or recv
    unfinished: int = 0  # the items of a queue that still lack their task_done()
    batch: int | None = None  # the number of a loader's next batch
    members: tuple[int, ...] = ()  # pids of workers
    timed: bool = False

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        """Convert an older release's `owner` and `count`, whose meanings depend on the kind."""
        fields = dict(saved)
        kind = saved.get("kind", "")
        if "owner" in fields:
            name = {"process": "pid", "loader": "pid", "rank": "rank"}.get(kind, "thread")
            fields[name] = fields.pop("owner")
        if (count := fields.pop("count", None)) is not None:
            name = {"queue": "unfinished", "loader": "batch"}.get(kind, "taken")
            fields[name] = bool(count) if name == "taken" else count
        return fields


@dataclass(frozen=True, slots=True)
class End:
    """A file, pipe or socket that a system call waits on."""

    target: str  # as /proc/PID/fd shows it
    kind: EndKind | str
    writing: bool = False
    other_end: str | None = None  # the entry in `Process.ends` of whoever could end the wait
    peer: str | None = None  # a network address
    mount: str | None = None
    listener: str | None = None  # like `other_end`, for a connection that is not accepted yet
    stream: str | None = None  # "stdout" or "stderr", for a pipe that is written as one
    file_system: str | None = None  # of a file that it waits to lock, such as "ext4"

    @property
    def answerer(self) -> str | None:
        """The entry in `Process.ends` of whoever must accept the connection, or else answer."""
        return self.listener or self.other_end


@dataclass(frozen=True, slots=True)
class AwaitedFile:
    """A file that a thread polls for, or waits to lock."""

    path: str  # with its links resolved
    age_s: float | None = None  # None if there is no such file
    is_locked: bool = False  # in this machine's kernel
    pid: int | None = None  # of that lock's holder, or else as the file itself says
    host: str | None = None  # as the file says, if that is another machine
    command: str | None = None  # of that pid, if it lives
    open_in: tuple[int, ...] = ()  # pids in the job


@dataclass(frozen=True, slots=True)
class Launch:
    """How a process was started, by its variables."""

    by: str | None = None  # torchrun, mpirun, srun, or sbatch for an allocation with no step
    tasks: int = 0
    rank: int | None = None  # that the launcher gave it; the code may join as another


@dataclass(frozen=True, slots=True)
class Call:
    """The system call that a thread is blocked in."""

    name: CallName | str
    timed: bool | None = None
    ends: tuple[End, ...] = ()
    pids: tuple[int, ...] = ()  # the child awaited, or the holders of a file lock
    shared: bool = False  # a futex that another process may wake
    semaphore: str | None = None  # the named semaphore that it is in
    library: str | None = None  # the native library that made the call


@dataclass(frozen=True, slots=True)
class Thread:
    tid: int
    name: str = ""
    state: str = "S"
    frames: tuple[Frame, ...] = ()  # innermost first
    native: tuple[str, ...] = ()
    ident: int | None = None
    daemon: bool = False
    holds_gil: bool = False
    call: Call | None = None
    refs: tuple[Ref, ...] = ()
    reaches: tuple[str, ...] | None = None  # keys of the objects that it could touch
    reach_complete: bool = False
    unread: bool = False  # some of its variables could not be read, so `refs` may lack objects
    releases: bool = False  # its code calls release()
    signals: bool = False  # its code can send a signal, or end a process
    communicates: bool = False  # its code can call a collective
    loop: int | None = None  # for an asyncio task, the thread of its loop
    awaits: tuple[int, ...] = ()  # asyncio tasks
    samples: tuple[Sample, ...] = ()  # its other stacks in this stall, if it has been awake
    idle_s: float = 0.0  # since it last computed or moved data
    asleep_s: float = 0.0  # since it last woke at all
    unchanged_s: float = 0.0  # since its stack last differed
    cpu: float = 0.0  # share of a core since the previous snapshot
    load: float | None = None  # about that share over the last 10 s; None after one snapshot
    advanced_s: float | None = None  # since it got further in a file or a transfer, if it has


@dataclass(frozen=True, slots=True)
class PastThread:
    """A thread that died of an error, or that a fork left behind."""

    name: str
    frames: tuple[Frame, ...] = ()
    error: str | None = None
    reaches: tuple[str, ...] = ()
    ident: int | None = None  # of the thread in which the error came


@dataclass(frozen=True, slots=True)
class Collective:
    group: str
    sequence: int
    backend: str
    operation: str
    shapes: str = ""
    types: str = ""
    started: bool = False
    point_to_point: bool = False
    timeout_s: float | None = None
    elements: int | None = None  # of all its input tensors
    peers: tuple[int, ...] = ()  # of a send, a recv or a batch of them, as ranks of the world

    @property
    def lane(self) -> str:
        """The order in which it pairs up. gloo and NCCL count apart, even in one group."""
        return known.lane(self.backend, self.group)


@dataclass(frozen=True, slots=True)
class Recorder:
    """One rank's Flight Recorder."""

    last: dict[str, int]  # lane -> number of the last collective that this rank entered
    pending: tuple[Collective, ...] = ()
    completed: int = 0
    groups: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)  # as ranges
    shows_starts: bool = False  # as under TORCH_NCCL_ENABLE_TIMING=1
    unaligned: tuple[str, ...] = ()  # groups whose ranks may number one collective differently


@dataclass(frozen=True, slots=True)
class Backends:
    """What a rank's process groups say without the entries of their recorders."""

    nccl: bool = False
    has_queued: bool | None = None  # whether an operation is unfinished; None if that is unknown
    is_blind: bool = False  # a back end that may spin as it waits has no recorder that can be read


@dataclass(frozen=True, slots=True)
class Paging:
    """How a process used storage over the last `seconds`."""

    seconds: float
    major_faults: int
    user_s: float
    system_s: float
    storage_bytes: int
    requested_bytes: int
    requests: int
    lifetime_storage_bytes: int
    file: str | None = None  # the largest that it maps or has open
    files_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Process(Role):
    pid: int
    parent: int
    started: int  # in clock ticks since boot; pids get reused, the pair does not
    name: str
    command: str = ""
    age_s: float | None = None
    state: str = "S"
    python: bool = False
    forked: bool = False
    steps: int = 0
    stalled_s: float | None = None  # for a process that has stepped, the time since
    stepper: int | None = None  # ident of the thread that steps
    position: str | None = None  # stage, epoch and step
    indices: tuple[int, ...] = ()
    batch_size: int = 0
    answered: bool = False
    threads: tuple[Thread, ...] = ()
    thread_count: int | None = field(default_factory=_uncounted)  # as they were read
    native_idle_s: float | None = None  # since a thread without Python frames last worked
    native_threads: int = 0
    native_timers: int = 0  # those, other than torch's own, that may be in a wait with a timeout
    left_behind: tuple[PastThread, ...] = ()
    failures: tuple[PastThread, ...] = ()
    past_known: bool = False  # it has told these two, though it has no watchdog to answer
    exiting: bool = False  # its interpreter has begun to shut down
    has_alarm: bool = False  # signal.alarm or a POSIX timer is set, perhaps as a timeout
    handlers: tuple[int, ...] | None = None  # the signals that have a handler in Python
    interrupting: tuple[int, ...] = ()  # those whose handler is not torch's or Lightning's own
    # "r:pipe:[7]", "w:pipe:[7]", "socket:[9]", "lock:/locked/file". Most pipes that no thread of
    # the job is blocked on are left out.
    ends: tuple[str, ...] = ()
    listens: bool = False  # on a TCP port
    semaphores: tuple[str, ...] = ()
    held_semaphores: tuple[str, ...] = ()
    recorder: Recorder | None = None
    launch: Launch | None = None
    may_be_restarted: bool = False  # its launcher has told it of a limit on restarts above 0
    meeting: Meeting | None = None  # None where it is unknown, or the process has made no group
    history: History | None = None
    empty_loader: str | None = None  # the class of a dataset whose passes all end without a batch
    backends: Backends | None = None
    launched: int | None = None  # stands in for `recorder.completed`, where no entries were read
    cuda: Cuda | None = None
    gpu_percent: int | None = None  # of the time in which some kernel ran on its GPU
    gpu_memory_percent: int | None = None  # of the time in which that GPU's memory was accessed
    paging: Paging | None = None
    inner_pid: int | None = None  # in its container, where that has pids of its own
    gaps: tuple[Gap, ...] = ()

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        """Fill in the count of threads, which older releases did not save."""
        return {"thread_count": len(saved.get("threads", ())), **saved}


@dataclass(frozen=True, slots=True)
class Snapshot:
    at: float  # seconds since the watch began
    processes: tuple[Process, ...]
    sites: dict[str, Site] = field(default_factory=dict)  # by "file:line"
    files: dict[str, AwaitedFile] = field(default_factory=dict)  # by the job's name for each
    watched_s: float = 0.0  # since the first snapshot of this stall
    root: int | None = None  # pid of the job's first process
    terminal: str | None = None  # hangwatch's own
    driver_has: tuple[str, ...] = ()  # the `ends` and `semaphores` of the root's parent
    whole_world: bool = False  # no rank can be starting on another machine
    gaps: tuple[Gap, ...] = ()
    process_count: int | None = field(default_factory=_uncounted)  # as they were found

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        """Fill in the count of processes, which older releases did not save."""
        return {"process_count": len(saved.get("processes", ())), **saved}
