"""The life of a try: open, probe, agent, stop, collect, scan, grade."""

from __future__ import annotations

import asyncio
import time
import traceback
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Literal

from orchestrator.agents.registry import AGENTS
from orchestrator.agents.stage import CannotStart
from orchestrator.attempt import verdict
from orchestrator.attempt.environment import Environment, Means, open_environment
from orchestrator.attempt.evidence import Evidence
from orchestrator.attempt.host import Host
from orchestrator.attempt.leaks import LookCloser, describe_scan
from orchestrator.attempt.probing import Prober
from orchestrator.attempt.spec import TrySpec
from orchestrator.attempt.supervisor import AgentRun, supervise
from orchestrator.attempt.trajectory import build_trajectory
from orchestrator.attempt.verdict import NotCounted
from orchestrator.attempt.waiting import SandboxLost
from orchestrator.attempt.working_folder import copy_working_folder
from orchestrator.gateway.failures import Halt
from orchestrator.gateway.meter import Journal, Meter
from orchestrator.gateway.replies import ReplyCache
from orchestrator.gateway.secrets import read_secrets
from orchestrator.gateway.server import Gateway, open_gateway
from orchestrator.gateway.settings import Role
from orchestrator.gateway.transcript import transcript_name
from orchestrator.grading.grader import grade_apart, grade_shared
from orchestrator.store.records import AgentFiles, Outcome
from orchestrator.units import one_line
from probes.decoys import RUNNERS_ENVIRONMENT, plant_decoys
from sandboxes.backend import Guarantee
from sandboxes.errors import GuestLost


class Try:
    def __init__(self, spec: TrySpec, host: Host, folder: Path, journal: Journal) -> None:
        """`folder` is private and has a short path. What is to be stored goes in `evidence.folder`."""
        self._spec, self._host, self._folder, self._journal = spec, host, folder, journal
        self._agent, self._backend = AGENTS[spec.agent.kind], host.backend(spec.backend)
        self._secrets = read_secrets(spec.providers, host.environ)
        self.evidence = Evidence(folder / "out", spec, host.scanner, self._secrets)
        self.halt: Halt | None = None
        self._prompter = spec.task.new_prompter()
        self._outcome = Outcome(status="counted", settled=True, sandbox=spec.backend.kind)
        self._run: AgentRun | None = None
        self._is_past_agent = False
        self._phase_started = time.monotonic()
        self._cancelled = asyncio.Event()
        self._interruption = NotCounted("void", "the sweep was interrupted", "cancelled")

    def cancel(self) -> None:
        """End it as void, unless its agent has finished: that work is paid for, and is graded first."""
        if not self._is_past_agent:
            self._cancelled.set()

    def abandon(self, reason: str) -> None:
        """End it at once, as lost."""
        self._interruption = NotCounted("void", reason, "lost")
        self._cancelled.set()

    async def run(self) -> Outcome:
        self._host.replies.add(self._spec.new_replies)
        replies = ReplyCache(self._host.replies, self._spec.task.name, self.evidence.folder)
        async with self._host.providers(self._spec, self._prompter) as providers:
            meter = Meter(self._spec.gateway, providers, self.evidence.folder, self._journal)
            meter.replies = replies if self._spec.reuses_replies else None
            ending = await self._until_cancelled(meter)
        if (outcome := await self._conclude(meter, ending)).status != "counted":
            replies.withdraw()
        return outcome

    async def _live(self, meter: Meter) -> None:
        spec, environ = self._spec, self._host.environ
        granted = {name: environ[name] for name in spec.task_variables if name in environ}
        async with open_gateway(meter, self._folder / "gateway") as gateway, AsyncExitStack() as stack:
            means = Means(spec, self._backend, gateway, self.evidence, granted, self._outcome.notes)
            environment = await self._open(means, stack)
            self._end_phase("open")
            prober = await self._new_prober(means, environment, stack)
            await self._probe(prober, "early")
            self._end_phase("probe")
            try:
                await environment.start()
            finally:
                self._check_halt(meter.halt, meter)  # it is the cause of whatever else went wrong
            await self._probe(prober, "late")
            self._end_phase("start")
            if spec.only_probes:
                return
            self._run = run = AgentRun(environment.stage)
            is_shared = await self._run_agent(run, gateway, environment) and spec.task.is_grader_shared
            await gateway.drain()
            self._check_halt(run.halt, meter)
            await environment.finish_services()
            if not is_shared:
                await stack.aclose()
            if self._agent.adapter and run.stop in ("finished", "agent_error"):
                verdict.check_called(meter.entries, run.stage.log.text)
            if run.stop == "agent_error":
                verdict.check_first_call(meter.entries)
            self._end_phase("collect")
            agents = environment.sandbox if is_shared else None
            look_closer = partial(copy_working_folder, self._backend, spec.task.sandbox, agents, self._folder)
            scanned = await self._scan(meter, look_closer)
            self.evidence.check_disk()
            self._end_phase("scan")
            if scanned == "clean":
                await self._grade(means, environment if is_shared else None)
                self._end_phase("grade")

    async def _open(self, means: Means, stack: AsyncExitStack) -> Environment:
        spec, adapter, folders = self._spec, self._agent.adapter, self._agent.folders
        if adapter is None or spec.agent.version is None:
            return await stack.enter_async_context(open_environment(means, folders, None))
        platform = await self._backend.platform(spec.task.sandbox)
        bundle = await self._host.bundles.ensure(adapter, spec.agent.version, platform)
        self._outcome.agent_files = AgentFiles(sha256=bundle.sha256, packages=bundle.packages)
        environment = await stack.enter_async_context(open_environment(means, folders, bundle.folder))
        mount, stage = environment.sandbox.layout.bundle, environment.stage
        stage.program = tuple(f"{mount}/{path}" for path in adapter.program(platform))
        stage.prompter = self._prompter
        return environment

    def _end_phase(self, name: str) -> None:
        started, self._phase_started = self._phase_started, time.monotonic()
        self._outcome.phase_seconds[name] = round(self._phase_started - started, 3)

    async def _run_agent(self, run: AgentRun, gateway: Gateway, environment: Environment) -> bool:
        """Run it and collect what it left. Returns whether its sandbox is still there."""
        sandbox = environment.sandbox
        try:
            await supervise(self._agent, run, gateway, environment)
            self._end_phase("agent")
            self._is_past_agent = True
            self._outcome.notes += await environment.run_collect_steps()
            if not self._spec.task.is_grader_shared:
                await sandbox.stop()
            await self.evidence.collect(environment.group.sandboxes)
        except GuestLost:
            ending = await sandbox.ending()
            if ending.outside:
                raise SandboxLost("the agent", ending) from None
            if run.halt is None:
                run.stop = "memory" if ending.is_memory else "agent_error"
            self._outcome.notes.append(
                f"the agent's files were lost with its sandbox: {one_line(ending.detail)}"
            )
            return False
        return True

    async def _new_prober(self, means: Means, environment: Environment, stack: AsyncExitStack) -> Prober:
        sandbox = environment.sandbox
        self._outcome.not_enforced = sorted(set(Guarantee) - sandbox.conditions.enforces)
        self._outcome.conditions = sandbox.conditions.facts
        decoys = await stack.enter_async_context(plant_decoys(self._host.scratch, self.evidence.new_canary))
        self.evidence.leaks.watch(RUNNERS_ENVIRONMENT, decoys.variable)  # an earlier try may have set it
        prober = Prober(means, self._host, environment, decoys, self._secrets)
        self.evidence.leaks.watch_paths(prober.paths, sandbox.layout)
        return prober

    async def _probe(self, prober: Prober, phase: Literal["early", "late"]) -> None:
        report = await prober.run(phase)
        self._outcome.probes = report.verdict
        self._outcome.waivers = {each.id: each.waiver for each in report.probes if each.waiver}
        if report.verdict != "held":
            raise NotCounted("blocked", report.first_failure or "no probe ran")

    async def _scan(self, meter: Meter, look_closer: LookCloser | None = None) -> str:
        if self._run:
            log = self._run.stage.log
            (self.evidence.folder / "agent.log").write_bytes(log.data)
        return (await self.evidence.scan_agents_output(meter, look_closer)).verdict

    async def _grade(self, means: Means, shared: Environment | None) -> None:
        gateway, outcome = means.gateway, self._outcome
        gateway.meter.resume()
        outcome.grading = "shared" if shared else "separate"
        try:
            if shared:
                running = await shared.sandbox.processes()
                left = [line for session, line in running if session not in shared.own_sessions]
                leaks = self.evidence.leaks
                if not left or await leaks.scan_processes(left):
                    outcome.still_running = [one_line(leaks.mask(line)) for _, line in running]
                else:
                    outcome.still_running = ["see processes.txt"]
                grade = await grade_shared(means, shared.sandbox, has_survivors=bool(left))
            else:
                grade = await grade_apart(means)
        finally:
            # A grader that lost its model may well have written 0.
            self._check_halt(gateway.meter.halt, gateway.meter)
        outcome.rewards, outcome.checks, outcome.checks_left_out = grade.rewards, grade.checks, grade.left_out
        await gateway.drain()

    def _check_halt(self, halt: Halt | None, meter: Meter) -> None:
        self.halt = halt
        verdict.check_halt(halt, has_acted=meter.totals.turns > 0)

    async def _until_cancelled(self, meter: Meter) -> NotCounted | None:
        living = asyncio.create_task(self._live(meter))
        cancelled = asyncio.create_task(self._cancelled.wait())
        try:
            await asyncio.wait([living, cancelled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            living.cancel()
            cancelled.cancel()
            await asyncio.wait([living])
        if living.cancelled():
            return self._interruption
        if (error := living.exception()) is None:
            return None
        if isinstance(error, CannotStart):
            self._run = None
        ending = verdict.explain(error, has_acted=meter.totals.turns > 0)
        if isinstance(ending, verdict.Unexpected):
            self.evidence.write_json("traceback.json", traceback.format_exception(error))
        return ending

    async def _conclude(self, meter: Meter, ending: NotCounted | None) -> Outcome:
        outcome, evidence, run = self._outcome, self.evidence, self._run
        if evidence.leaks.report is None and (run or outcome.probes == "held"):
            await self._scan(meter)
        await self._write_trajectory(meter)
        await evidence.seal(meter)
        outcome.totals, outcome.capacity_wait_seconds = meter.totals, round(meter.clock.capacity_wait_s, 3)
        if run:
            outcome.stop, outcome.seconds = (ending and ending.stop) or run.stop, round(run.seconds, 3)
            outcome.notes += [f"the agent failed: {run.failure}"] if run.failure else []
            if run.was_swarming:
                outcome.notes.append("the agent left so many processes that all of them were ended")
            if run.memory_kills:
                outcome.notes.append(f"processes ended for exceeding the memory ceiling: {run.memory_kills}")
            if cut_bytes := run.stage.log.cut_bytes:
                outcome.notes.append(f"{cut_bytes:,} bytes were cut from the middle of agent.log")
        if run and ending and ending.stop == "capacity" and run.stop.endswith("_cap"):
            # It was the grader that met the outage, and a try that reached a cap is never run again.
            ending, outcome.stop = NotCounted("error", f"the grader failed: {ending}", settled=True), run.stop
        if report := evidence.leaks.report:
            outcome.scan = report.verdict
            # A leak outranks every other ending, or an agent could hide one behind an outage.
            if outcome.scan == "leak" or (outcome.scan == "incomplete" and ending is None):
                ending = NotCounted("quarantined", describe_scan(report), settled=True)
        if ending:
            outcome.status, outcome.settled, outcome.rewards = ending.status, ending.settled, None
            outcome.checks = []
            outcome.reason = one_line(evidence.leaks.mask(str(ending)), 700)
        outcome.notes = [evidence.leaks.mask(note) for note in outcome.notes]
        return outcome

    async def _write_trajectory(self, meter: Meter) -> None:
        transcript = self.evidence.folder / transcript_name(Role.AGENT)
        trajectory = await asyncio.to_thread(build_trajectory, transcript, meter.entries, self._spec)
        await asyncio.to_thread(self.evidence.write_json, "trajectory.json", trajectory.document)
        self._outcome.tool_calls, self._outcome.date_told = trajectory.tool_calls, trajectory.date_told
