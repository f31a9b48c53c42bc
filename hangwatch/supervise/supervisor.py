"""The supervisor's loop: watch, judge, and bring the job to its end."""

from __future__ import annotations

import os
import re
import resource
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hangwatch import wire
from hangwatch.capture.roles import LAUNCHER
from hangwatch.capture.tree import Member
from hangwatch.diagnose import deaths
from hangwatch.diagnose.hang import Hang, find_hang
from hangwatch.diagnose.report import build_report
from hangwatch.model.evidence import Evidence, Notice
from hangwatch.model.report import Decision, Verdict
from hangwatch.policy import EXIT_INTERRUPTED, EXIT_STALLED, Policy
from hangwatch.supervise import restarts, slurm
from hangwatch.supervise.host import Host
from hangwatch.supervise.memory_alerts import MemoryAlerts
from hangwatch.supervise.outlet import Outlet
from hangwatch.supervise.peers import Peers
from hangwatch.supervise.stalls import Finding, Stalls
from hangwatch.supervise.teardown import Teardown
from hangwatch.supervise.vitals import Vitals

_TICK_S = 0.25
_EVIDENCE_S = 60.0
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)


class Outcome(NamedTuple):
    status: int | None = None  # None for the job's own
    again: bool = False
    has_verdict: bool = False


def stand_apart(on_signal: Callable[[int], None]) -> None:
    """For a supervisor in a process of its own: outlive the job's signals, and hold no terminal."""
    for number in wire.PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: on_signal(received))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        if not _is_own(stream):
            os.dup2(nowhere, stream)


def _is_own(descriptor: int) -> bool:
    """If a standard stream was closed at the start, one of our sockets may have its number."""
    return not os.get_inheritable(descriptor)


class Supervisor:
    def __init__(self, host: Host) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._host, self._job, self._setup = host, host.job, host.job.setup
        self.policy = Policy(**self._setup.settings)
        self.outlet = Outlet(self._setup)
        self._peers = Peers(self._setup.folder, self._setup.identity, self._job.clock)
        self._stalls = Stalls(self._job, self._peers, self.outlet)
        self._vitals, self._alerts = Vitals(self._job), MemoryAlerts()
        self._signals: list[int] = []
        self._told_to_end = False  # by a signal, after which nothing is restarted
        self._outlived: Decision | None = None  # a peer's decision, after which this job moved on
        self._decided_at: float | None = None
        self._ended_at: float | None = None
        self._state, self._status_at, self._evidence_at, self._checked_at = "", -9.0, 0.0, 0.0
        self._kept_evidence: Evidence | None = None

    def run(self) -> Outcome:
        self._job.memory.start()
        outcome = None
        while outcome is None:
            outcome = self._tick()
        self._job.memory.stop()
        now = self._job.poll(scan=True)
        if self.outlet.keeps_folder or self._setup.identity.peers_expected > 1:
            final = self._kept_evidence or self._job.evidence()
            self.outlet.save_evidence(replace(final, ended=True, status=self._job.status))
            self.outlet.save_status(self._vitals.status("ended", now, self.outlet.warnings))
        self.outlet.close(lambda: self._host.wait(0))
        return outcome

    def _tick(self) -> Outcome | None:
        host, job = self._host, self._job
        self._signals += host.wait(0.05 if job.memory.in_danger else _TICK_S)
        now = job.poll()
        if host.is_detached:
            return Outcome(has_verdict=self._stalls.reported)
        if host.is_abandoned:
            self._tear_down(wait_first=False, grace=min(self.policy.grace, 1), linger=0)
            return Outcome()
        while self._signals:
            if outcome := self._on_signal(self._signals.pop(0)):
                return outcome
        if self._has_ended():
            return self._on_end()
        paused = host.is_paused()
        if paused:
            job.stall.excuse(now)
        else:
            job.infer_steps()
        outcome = self._check_memory(now) or self._follow_peer(now)
        if outcome is None and (finding := self._stalls.check(job.poll(), self.policy)):
            outcome = self._on_stall(finding)
        self._keep_status(now, paused)
        return outcome

    def _has_ended(self) -> bool:
        """A script that exits 0 may have left the training running in the background."""
        if not self._host.has_ended():
            return False
        trainers = self._job.stall.trainers.values()
        since = self._ended_at
        return since is None or not any(not t.ended and t.moved_at > since + 1 for t in trainers)

    def _keep_status(self, now: float, paused: bool) -> None:
        state = "running" if self._job.stall.stepped_at else "starting"
        state = "paused" if paused else "suspect" if self._stalls.is_suspect else state
        if now > 0.5 and (state != self._state or now - self._status_at >= self._vitals.interval_s):
            self._state, self._status_at = state, now
            self.outlet.save_status(self._vitals.status(state, now, self.outlet.warnings))

    def _check_memory(self, now: float) -> Outcome | None:
        job, in_danger = self._job, self._job.memory.in_danger
        if now - self._checked_at < (0.1 if in_danger else min(5.0, 0.5 + now / 100)):
            return None
        self._checked_at = now
        self.policy = Policy(**{**job.inside_settings(), **self._setup.settings})
        self.outlet.notify_command = self.policy.notify
        latest = self._stalls.latest
        evidence = job.evidence(latest.evidence[0].snapshot if latest else None)
        for key, notice in self._alerts.check(evidence):
            self.outlet.warn(key, notice, evidence)
        if any(member.stat.name == "srun" for member in job.tree) and self._host.can_restart:
            self.outlet.warn("srun", Notice("setup", slurm.MISPLACED), evidence)
        if in_danger or now - self._evidence_at >= _EVIDENCE_S * self._vitals.interval_s / 2:
            self._evidence_at = now
            self.outlet.save_evidence(evidence)  # We may be killed with the job.
        share, memory = self.policy.memory_kill, evidence.memory
        if share and memory and memory.samples and memory.samples[-1].used >= share * memory.limit:
            self.policy = self.policy._replace(grace=min(self.policy.grace, 1), linger=0)
            return self._end(
                deaths.ceiling_verdict(evidence, share), [evidence], None, EXIT_STALLED
            )
        return None

    def _on_stall(self, finding: Finding) -> Outcome | None:
        verdict = finding.verdict()
        if self.policy.on_stall == "report":
            self._report(finding, verdict, "it is left running (--on-stall report)")
            return None
        outcome = self._end(verdict, finding.evidence, finding.hang, EXIT_STALLED)
        if self._host.survives_teardown and not self._host.has_ended():
            self._job.stall.excuse(self._job.poll())
            return None
        return outcome

    def _report(self, finding: Finding, verdict: Verdict, outcome: str) -> None:
        self._kept_evidence = finding.evidence[0]
        self.outlet.save_evidence(finding.evidence[0])
        self.outlet.publish(build_report(finding.evidence, verdict, finding.hang, outcome))
        self._stalls.mark_reported(verdict)

    def _end(
        self,
        verdict: Verdict,
        evidence: Sequence[Evidence],
        hang: Hang | None,
        status: int,
        *,
        running: bool = True,
    ) -> Outcome:
        """Give the verdict, unless a peer was first, and end the job."""
        policy = self.policy
        if self._told_to_end or policy.on_stall == "report":
            policy = policy._replace(on_stall="kill", restarts=0)
        plan = restarts.plan(verdict, evidence, status, self._setup, policy, self._host.can_restart)
        self._kept_evidence = evidence[0]
        self.outlet.save_evidence(evidence[0])
        held = self._peers.claim(plan.decision)
        if held.peer != plan.decision.peer and held != self._outlived:
            return self._obey(held, running)
        outcome = "; ".join(
            filter(None, ["hangwatch ends it" if running else "it has ended", plan.outcome])
        )
        self.outlet.publish(build_report(evidence, verdict, hang, outcome, status))
        if policy.on_stall == "requeue" and slurm.job_id():
            slurm.comment(verdict, self.outlet.console.say)
        if plan.requeue:
            excluded = slurm.node_to_exclude(verdict) if policy.exclude_node else None
            slurm.requeue(excluded, self.outlet.console.say)
        ending = self._carry_out(plan.decision, running)
        if running:  # The job's last words may have pushed the verdict off the screen.
            self.outlet.console.say(f"ended the job ({verdict.kind}); the report is above")
        return ending

    def _obey(self, decision: Decision, running: bool) -> Outcome:
        self.outlet.keeps_folder = True
        if self._stalls.latest and self._kept_evidence is None:
            self._kept_evidence = self._stalls.latest.evidence[0]
        return self._carry_out(decision, running)

    def _carry_out(self, decision: Decision, running: bool) -> Outcome:
        if running:
            self._host.before_verdict_teardown()
        if running or self._host.ends_leftovers or self.policy.on_stall != "report":
            self._tear_down(wait_first=False, exit_status=decision.exit_status if running else None)
        interrupted = signal.SIGINT in self._signals
        again = (
            decision.again
            and not interrupted
            and not self._job.tree.members.keys() & {self._job.root}
        )
        return Outcome(EXIT_INTERRUPTED if interrupted else decision.exit_status, again, True)

    def _follow_peer(self, now: float) -> Outcome | None:
        """A peer's decision binds this tree only while it is stalled too."""
        decision, latest = self._peers.decision, self._stalls.latest
        if decision is None or decision == self._outlived:
            return None
        self._decided_at = self._decided_at or now
        if (self._job.stall.stepped_at or 0) > self._decided_at:
            self._outlived = decision
        elif latest and self.policy.on_stall != "report":
            concerns_us = not decision.is_death or latest.hang.framework_timed
            return self._obey(decision, running=True) if concerns_us else None
        return None

    def _on_signal(self, number: int) -> Outcome | None:
        self._job.ledger.note_signal(0, number, self._job.clock.now())
        if number == signal.SIGINT:
            return self._on_interrupt()
        if number in _ENDING_SIGNALS:
            self._told_to_end = True
            # KILL may follow within seconds, so say now what is known.
            finding = self._telling_finding()
            if (
                finding
                and self._stalls.is_judge
                and not self._stalls.reported
                and not self._peers.decision
            ):
                name = signal.Signals(number).name
                self._report(finding, finding.verdict(), f"it was stalled when it got {name}")
        return None

    def _telling_finding(self) -> Finding | None:
        """The latest finding, if it shows more than a job that was merely between steps."""
        finding = self._stalls.latest
        if finding is None or not self._stalls.is_suspect:
            return None
        hang, progress = finding.hang, finding.evidence[0].progress
        long_idle = (
            hang.idle_s >= max(5.0, progress.longest_pause_s) and hang.verdict.kind != "stall"
        )
        long_busy = progress.stepped and progress.stalled_s >= max(
            60.0, 3 * progress.longest_pause_s
        )
        return (
            finding
            if hang.closed or (progress.phase is None and (long_idle or long_busy))
            else None
        )

    def _on_interrupt(self) -> Outcome | None:
        job, finding, latest = self._job, self._telling_finding(), self._stalls.latest
        own = job.evidence(job.look())
        hang = find_hang([own])
        if hang and hang.prompt:
            return None
        # The job has had the signal already, so an earlier look shows better where it stood.
        evidence, hang = (latest.evidence, latest.hang) if latest else ((own,), None)
        verdict = finding.verdict() if finding else None
        report = build_report(
            evidence,
            verdict,
            hang if verdict else None,
            "the job was interrupted",
            EXIT_INTERRUPTED,
        )
        self._kept_evidence = evidence[0]
        decision = Decision(self._setup.identity.peer, EXIT_INTERRUPTED)
        is_first = (
            self._setup.identity.peers_expected == 1 or self._peers.claim(decision) == decision
        )
        if is_first and not self._stalls.reported:
            self.outlet.publish(report)
        self.outlet.keeps_folder, looked_at = True, job.clock.now()

        def goes_on() -> bool:
            nonlocal looked_at
            if self._setup.terminal is None or job.clock.now() - looked_at < 0.3:
                return self._host.outlives_interrupt()
            found, looked_at = find_hang([job.evidence(job.look())]), job.clock.now()
            return bool(found and found.prompt) or self._host.outlives_interrupt()

        if not self._tear_down(wait_first=True, cancelled=goes_on):
            return None
        return Outcome(EXIT_INTERRUPTED, has_verdict=verdict is not None)

    def _on_end(self) -> Outcome | None:
        job, host = self._job, self._host
        self._signals += host.wait(0)
        self._ended_at = job.poll(scan=True)
        if signal.SIGINT in self._signals:
            return None
        evidence = replace(job.evidence(), warnings=self.outlet.warnings)
        failed = job.status != 0
        if failed and (decision := self._peers.last_word()) and decision != self._outlived:
            return self._obey(decision, running=False)
        if self._stalls.reported and not failed and not self._told_to_end:
            self._stalls.moved(evidence.at)
        timed_out, status = self._timed_out(evidence), job.status or 0
        if timed_out and not self._stalls.reported:
            verdict = timed_out.verdict()
            verdict = replace(
                verdict, chain=(*verdict.chain, "torch's own timeout then ended the job")
            )
            return self._end(verdict, timed_out.evidence, timed_out.hang, status, running=False)
        if death := deaths.find_death(evidence):
            return self._end(death, [evidence], None, status, running=False)
        waiting = self._stalls.last_in_framework
        if failed and waiting and self._setup.identity.peers_expected > 1:
            # The cause may lie on a node whose folder we cannot see; keep our half for merging.
            self._kept_evidence, self.outlet.keeps_folder = waiting.evidence[0], True
        for key, notice in self._alerts.check(evidence):
            if notice.kind not in ("memory-growth", "page-cache-pressure"):
                self.outlet.warn(key, notice, evidence)
        if host.ends_leftovers or self.policy.on_stall != "report":
            finished = self._tear_down(
                wait_first=True,
                clean_exit=not job.status,
                cancelled=lambda: not job.status and not self._has_ended(),
            )
            if not finished:
                return None
        return Outcome(has_verdict=self._stalls.reported)

    def _timed_out(self, evidence: Evidence) -> Finding | None:
        """The stall in which a timeout of torch's own ended the job, if one did."""
        finding = self._stalls.last_in_framework
        if finding is None or evidence.status == 0:
            return None
        endings = [death for death in evidence.deaths if death.at >= finding.evidence[0].at]
        raised = any(
            re.search(r"timed? ?out", death.error or "", re.IGNORECASE) for death in endings
        )
        # NCCL's watchdog aborts the process.
        aborted = finding.hang.idle_s >= 10 and any(
            d.signal == signal.SIGABRT and d.is_rank for d in endings
        )
        return finding if raised or aborted else None

    def _tear_down(
        self,
        *,
        wait_first: bool,
        clean_exit: bool = False,
        cancelled: Callable[[], bool] = lambda: False,
        exit_status: int | None = None,
        **overrides: float,
    ) -> bool:
        host, job = self._host, self._job

        def hurried() -> bool:
            self._signals += host.wait(0)
            job.poll()
            return signal.SIGINT in self._signals

        def send(member: Member, number: int) -> None:
            if exit_status is not None and LAUNCHER.match(member.command):
                number = signal.SIGKILL  # It would signal its ranks again, and print a traceback.
            job.ledger.note_signal(member.pid, number, job.clock.now())
            host.send(member, number, exit_status)

        policy, say = self.policy._replace(**overrides), self.outlet.console.say  # type: ignore[arg-type]
        teardown = Teardown(
            job.tree,
            policy,
            say,
            hurried=hurried,
            cancelled=cancelled,
            spared=host.spares,
            send=send,
        )
        return teardown.run(wait_first=wait_first, clean_exit=clean_exit)
