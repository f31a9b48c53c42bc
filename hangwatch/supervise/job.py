"""The watched job: follows its processes, and puts together the evidence on them."""

from __future__ import annotations

import ipaddress
import math
import select
import socket
import time
from dataclasses import replace

from hangwatch import debug, linux, wire
from hangwatch.capture.gpu.machine import MachineWatch
from hangwatch.capture.job.crashes import CrashReader
from hangwatch.capture.job.deaths import DeathLog
from hangwatch.capture.job.errors import ErrorLog
from hangwatch.capture.job.inference import StepInference
from hangwatch.capture.job.memory import MemoryWatch
from hangwatch.capture.job.tree import Member, Tree
from hangwatch.capture.linux import rights
from hangwatch.capture.linux.root import Root
from hangwatch.capture.python.cells import Cells
from hangwatch.capture.python.child_samples import ChildSampler
from hangwatch.capture.python.installed import Installed
from hangwatch.capture.python.pulses import Pulse
from hangwatch.capture.python.source import Sources
from hangwatch.capture.snapshot import SnapshotTaker
from hangwatch.model.evidence import Death, Evidence, OpenPhase, Progress, StepHistory
from hangwatch.model.rescue import Rescue
from hangwatch.model.snapshot import Process, Snapshot
from hangwatch.supervise.censuses import Censuses
from hangwatch.supervise.clock import Clock, Pace, StallClock
from hangwatch.supervise.heartbeats import Heartbeats
from hangwatch.supervise.profiler import Profiler
from hangwatch.supervise.scans import Scans
from hangwatch.supervise.setup import Setup

_PROBE_AFTER_S = 5.0
_JUST_POLLED_S = 0.02
_INFERENCE_BUDGET = 0.05  # of a core
_MIN_INFERENCE_GAP_S = 0.5
_MAX_INFERENCE_GAP_S = 3.0


class Job:
    def __init__(self, setup: Setup, tree: Tree, root: int, listener: socket.socket | None) -> None:
        """Follow the processes of `tree`. `root` is the pid of the job's command."""
        linux.use_one_arena()
        self.setup = setup
        self.tree = tree
        self.root = root
        self.listens = listener is not None  # False if the job was not started under this watch.
        self.status: int | None = None
        self.rescue: Rescue | None = None  # if a process has asked for one
        self.clock = Clock()
        self.stall = StallClock()
        self._started = time.time()

        # Its files.
        self.user = rights.other_user(root)
        self.installed = Installed(self.user, self._commands, self._file_root())
        self.installed.choose(setup.settings.get("my_code"))
        self.sources = Sources(self.user, self.installed, Cells(self.pulses))

        # What is followed all the time.
        self._errors = ErrorLog(self.sources)
        self.deaths = DeathLog(self.sources, self._errors)
        self.crashes = CrashReader(listener, tree, self.sources)
        self.heartbeats = Heartbeats(
            tree, listener, self.stall, self._errors, self.deaths, {root: setup.command}
        )
        self.inference = StepInference(tree, self.sources)
        self.profiler = Profiler(tree)
        sources_for_memory = Sources(self.user, self.installed)  # It has a thread of its own.
        self.memory = MemoryWatch(
            tree, self.clock.now, lambda: self.stall.steps, sources_for_memory
        )
        self.censuses = Censuses(tree, lambda: Sources(self.user, self.installed))
        self._scans = Scans(tree)
        self._child_sampler = ChildSampler()
        self._ranks: set[int] = set()
        self._infer_at = -math.inf
        self._polled_at: float | None = None  # reset by each wait()

        # What is read in a stall.
        self._snapshots = SnapshotTaker(tree, self.sources)
        self._machine = MachineWatch(tree, self.clock.now)
        self._collectives: dict[int, int] = {}  # by pid, how many the last snapshot counted

    def pulses(self) -> list[Pulse]:
        """Return the pulses of the processes that have one."""
        return [member.pulse for member in self.tree if member.pulse]

    def wait(self, seconds: float, *also: socket.socket) -> None:
        """Sleep, but wake for a death, a new pulse, or a message on one of the sockets."""
        self._polled_at = None
        poller = select.poll()
        by_descriptor = {member.pidfd: member for member in self.tree if member.pidfd is not None}
        links = [link.fileno() for link in (*also, *self.crashes.bells)]
        for source in (*by_descriptor, *links):
            poller.register(source, select.POLLIN)
        deaf_s = self.heartbeats.listen_at - time.monotonic()
        if deaf_s > 0:
            seconds = min(seconds, deaf_s)
        elif self.heartbeats.listener:
            poller.register(self.heartbeats.listener, select.POLLIN)

        for descriptor, _ in poller.poll(seconds * 1000):
            if member := by_descriptor.get(descriptor):
                self.tree.refresh(member)
                self._scans.make_due()  # It may have left orphans.
                if member.pid in self.tree.members:
                    time.sleep(0.01)  # Its other threads are still on their way out.

    def poll(self, *, scan: bool = False) -> float:
        """Read the heartbeats, note new and ended processes, and return the time."""
        now = self.clock.now()
        self.clock.is_throttled = self.memory.is_throttled
        if not scan and self._has_just_stepped(now):
            return now
        self._polled_at = now

        has_new_pulses = self.heartbeats.take_new(now)
        in_danger = self.memory.in_danger
        has_scanned = self._scans.scan_if_due(now, forced=scan, memory_runs_out=in_danger)
        if has_scanned:
            self._machine.note_devices()
        gone = self.tree.take_gone()
        may_have_changed = has_new_pulses or has_scanned or bool(gone)
        self.heartbeats.read_all(gone, now, with_workers=may_have_changed)

        members = list(self.tree)
        if may_have_changed:
            limit = self.memory.limit
            self.deaths.count_oom_kills(limit.own_folder, limit.oom_kills(), now)
            self.deaths.await_victims(members, now)
            self._scans.assign_roles(gone)
        for member in gone:
            self._note_death(member, now)
        for pid, crash in self.crashes.take():
            self.deaths.note_crash(pid, crash)
        self._child_sampler.tick(members, is_calm=self.profiler.attention.is_calm)
        return now

    def infer_steps(self, *, at_once: bool = False) -> None:
        """Look from outside for the steps of processes without heartbeats, if that is due."""
        began = self.clock.now()
        if not at_once and began < self._infer_at:
            return
        self.inference.update()
        affordable_gap_s = (self.clock.now() - began) / _INFERENCE_BUDGET
        gap_s = min(_MAX_INFERENCE_GAP_S, max(_MIN_INFERENCE_GAP_S, affordable_gap_s))
        self._infer_at = began + gap_s

    def note_reaped(self, pid: int, parent: int, status: int) -> None:
        """Note a process that the keeper has reaped, which may never have been seen."""
        self.deaths.note_status(pid, status)
        if pid == self.root:
            root = Death(self.clock.now(), pid, parent, self.setup.command, is_root=True)
            self.deaths.note_reaped(root, status)
            self.status = wire.shell_status(status)

    def pace(self) -> Pace:
        """Return how the job has been stepping, as of now."""
        stall = self.stall
        now = self.clock.now()
        return Pace(
            stall=(stall.moved_at, self.clock.freezes),
            stalled_s=stall.stalled_s(now),
            slowest_s=stall.slowest_s(now),
            usual_gap_s=stall.usual_gap_s,
            longest_gap_s=stall.longest_gap_s,
            stepped_at=stall.stepped_at,
            saw_start=self.listens or self.setup.from_outside or self.inference.saw_import,
        )

    def snapshot(self, *, patient: bool = False) -> Snapshot:
        """Read every process and thread. `patient` is for the snapshot that a verdict rests on."""
        self._snapshots.throttled = self.memory.throttled_pids()
        snapshot = self._snapshots.take(self.clock.now(), patient=patient)
        if snapshot.watched_s >= _PROBE_AFTER_S:
            self._machine.probe()
        if not self.memory.reserve.is_taken:
            linux.trim_heap()
        now = self.poll()
        self._count_collectives_as_progress(snapshot, now)
        return replace(
            snapshot,
            processes=tuple(self._with_stalled_s(one, now) for one in snapshot.processes),
            root=self.root,
            terminal=self.setup.terminal,
            whole_world=self._is_whole_world(),
        )

    def forget_stall(self) -> None:
        """Have the next snapshot compared with none, since the job has moved."""
        self._snapshots.forget()
        self._machine.forget()
        self._collectives = {}

    def evidence(self, snapshot: Snapshot | None = None) -> Evidence:
        """Return all that is known of the job now, with this snapshot."""
        now = self.clock.now()
        if self.status:
            self._machine.probe()
        if pulses := self.pulses():
            self.installed.note_versions(pulses[0].slot(wire.VERSIONS))
        self._ranks |= {member.role.rank or 0 for member in self.tree if member.role.is_rank}
        for pid in self.memory.throttled_pids():
            self.memory.note_sampled_line(pid, self.sources)

        identity = self.setup.identity
        stepped_at = self.stall.stepped_at or 0.0
        may_have_failed = snapshot is not None or self.root not in self.tree.members
        latest_errors = [self._errors.latest(member.pid) for member in self.tree]
        evidence = Evidence(
            node=identity.node,
            peer=identity.peer,
            command=self.setup.command,
            at=now,
            started=self._started,
            taken=time.time(),
            progress=self._progress(now),
            snapshot=snapshot,
            memory=replace(self.memory.record(), censuses=self.censuses.record()),
            machine=self._machine.record(),
            deaths=self.deaths.deaths(stepped_at),
            errors=tuple({error.chain[0].text for error in latest_errors if error}),
            exceptions=self._errors.errors(stepped_at) if may_have_failed else (),
            versions=self.installed.versions,
            ranks=tuple(sorted(self._ranks)),
            peers_expected=identity.peers_expected,
            status=self.status,
            rescue=self.rescue,
        )
        _log_gaps(evidence)
        return evidence

    def _commands(self) -> list[str]:
        return [self.setup.command, *(member.command for member in self.tree)]

    def _file_root(self) -> Root:
        """Return where the job's paths start. One that was attached to may be in a container."""
        if self.listens:
            return Root(None)
        pythons = [member.pid for member in self.tree if member.is_python]
        return Root(pythons[0] if pythons else self.root)

    def _has_just_stepped(self, now: float) -> bool:
        if self._polled_at is None or now - self._polled_at >= _JUST_POLLED_S:
            return False
        return self.stall.stepped_at == self._polled_at

    def _note_death(self, member: Member, now: float) -> None:
        is_root = member.pid == self.root
        self._errors.note_role(member)
        self.deaths.note_death(member, now, is_root=is_root)
        if is_root and self.status is None:
            status = member.exit_status()
            self.status = None if status is None else wire.shell_status(status)
        if member.pulse:
            self.installed.note_versions(member.pulse.slot(wire.VERSIONS))
        self.heartbeats.retire(member.pid, now)
        member.close()

    def _count_collectives_as_progress(self, snapshot: Snapshot, now: float) -> None:
        counts = {}
        for process in snapshot.processes:
            if process.launched is not None:
                counts[process.pid] = process.launched
            elif process.recorder:
                counts[process.pid] = process.recorder.completed
        if any(count != self._collectives.get(pid, count) for pid, count in counts.items()):
            self.stall.progress(now)
        self._collectives = counts

    def _with_stalled_s(self, process: Process, now: float) -> Process:
        trainer = self.stall.trainers.get(process.pid)
        return replace(process, stalled_s=now - trainer.moved_at) if trainer else process

    def _is_whole_world(self) -> bool:
        """Tell whether the ranks meet on this very machine, and no peer is expected."""
        if self.setup.identity.peers_expected != 1:
            return False
        return all(_is_loopback(member.master) for member in self.tree if member.master)

    def _progress(self, now: float) -> Progress:
        stall = self.stall
        phases = self._open_phases()
        longest = max(phases, key=lambda phase: phase.timeout or math.inf, default=None)
        histories = [
            StepHistory(
                pid,
                trainer.rank,
                trainer.history.items(),
                self.profiler.loading(pid),
                self.profiler.epochs_ended(pid),
            )
            for pid, trainer in stall.trainers.items()
        ]
        return Progress(
            stalled_s=stall.stalled_s(now),
            stepped=stall.stepped_at is not None,
            running_s=now - stall.excused_s,
            steps=stall.steps,
            saves=self.heartbeats.saves,
            global_step=self.heartbeats.global_step,
            began_at=self.heartbeats.began_at,
            longest_pause_s=stall.longest_pause_s,
            usual_gap_s=stall.usual_gap_s,
            phase=longest.name if longest else None,
            phase_timeout=longest.timeout if longest else None,
            phases=tuple(phases),
            histories=tuple(histories),
            profiles=self.profiler.profiles(),
        )

    def _open_phases(self) -> list[OpenPhase]:
        phases = []
        for member in self.tree:
            told = member.pulse.slot(wire.PHASE) if member.pulse else None
            if told:
                phases.append(OpenPhase(member.pid, *told))
        return phases


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _log_gaps(evidence: Evidence) -> None:
    gaps = [gap for death in evidence.deaths if death.crash for gap in death.crash.gaps]
    if evidence.snapshot:
        gaps += evidence.snapshot.gaps
        gaps += [gap for process in evidence.snapshot.processes for gap in process.gaps]
    for gap in dict.fromkeys(gaps):
        debug.log(f"gap in {gap.what}: {gap.reason}")
