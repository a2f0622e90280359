"""The life of a try: open, probe, agent, stop, collect, scan, grade."""

from __future__ import annotations

import asyncio
import dataclasses
import traceback
from contextlib import AsyncExitStack
from pathlib import Path

from orchestrator.agents.registry import AGENTS
from orchestrator.agents.stage import CannotStart, Door
from orchestrator.attempt import verdict
from orchestrator.attempt.evidence import Evidence, describe_scan
from orchestrator.attempt.host import Host
from orchestrator.attempt.services import Service, open_service
from orchestrator.attempt.spec import TrySpec
from orchestrator.attempt.supervisor import AgentRun, set_stage, supervise
from orchestrator.attempt.verdict import NotCounted
from orchestrator.attempt.waiting import SandboxLost
from orchestrator.gateway.failures import Halt
from orchestrator.gateway.meter import Journal, Meter
from orchestrator.gateway.secrets import read_secrets
from orchestrator.gateway.server import Gateway, open_gateway
from orchestrator.gateway.settings import Role
from orchestrator.grading.grader import grade
from orchestrator.store.records import Outcome
from orchestrator.units import one_line
from probes.checks import Expectations
from probes.decoys import new_canary, plant_decoys
from probes.run import run_probes
from sandboxes.backend import Guarantee, SandboxSpec
from sandboxes.errors import GuestLost
from sandboxes.sandbox import Sandbox

_LATE_ANSWER_S = 5.0  # how long a call may outlast its caller before its cost is estimated instead


class Try:
    def __init__(self, spec: TrySpec, host: Host, folder: Path, journal: Journal) -> None:
        """`folder` is private and has a short path. What is to be stored goes in `evidence.folder`."""
        self._spec, self._host, self._folder, self._journal = spec, host, folder, journal
        self._agent, self._backend = AGENTS[spec.agent.kind], host.backends[spec.sandbox]
        self._secrets = read_secrets(spec.providers, host.environ)
        self.evidence = Evidence(folder / "out", spec.task, host.scanner, self._secrets)
        self.halt: Halt | None = None
        missing = sorted(set(Guarantee) - self._backend.enforces)
        self._outcome = Outcome(status="counted", settled=True, sandbox=spec.sandbox, not_enforced=missing)
        self._run: AgentRun | None = None
        self._is_past_agent = False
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
        async with self._host.providers(self._spec) as providers:
            meter = Meter(self._spec.gateway, providers, self.evidence.folder, self._journal)
            ending = await self._until_cancelled(meter)
        return await self._conclude(meter, ending)

    async def _live(self, meter: Meter) -> None:
        task, evidence = self._spec.task, self.evidence
        sandbox_spec = SandboxSpec(task.workspace, task.writable, self._agent.folders, task.storage_bytes)
        async with open_gateway(meter, self._folder / "gateway") as gateway:
            async with AsyncExitStack() as stack:
                sandbox = await stack.enter_async_context(self._backend.open(sandbox_spec))
                stage, doors = await set_stage(self._spec, sandbox, gateway)
                await self._probe(sandbox, stack)
                services = await self._start_services(gateway, doors, stack)
                self._run = run = AgentRun(stage)
                try:
                    await supervise(self._agent, run, gateway, services)
                    self._is_past_agent = True
                    await evidence.collect(sandbox)
                except GuestLost:
                    await self._lost_guest(run, sandbox)
                await gateway.drain(_LATE_ANSWER_S)
                self._check_halt(run.halt)
                for service in services:
                    await service.finish(evidence.folder / "services", 2 * task.storage_bytes)
            if run.stop == "agent_error":
                verdict.check_first_call(meter.entries)
            if await self._scan(meter) == "clean":
                await self._grade(gateway)

    async def _probe(self, sandbox: Sandbox, stack: AsyncExitStack) -> None:
        spec, task = self._spec, self._spec.task
        decoys = await stack.enter_async_context(plant_decoys(self._host.scratch))
        self.evidence.canaries |= {
            "a file on the host": decoys.canary,
            "the runner's environment": decoys.variable,
        }
        if not self._agent.sees_solution:
            self.evidence.canaries |= {
                f"the task (number {n})": text for n, text in enumerate(task.canaries, 1)
            }
        paths = {"the task's folder": task.origin, "the runner's own folder": self._host.scratch}
        paths |= {"the sweep's output": spec.out} if spec.out else {}
        paths |= {"the user's home": Path(home)} if (home := self._host.environ.get("HOME")) else {}
        expected = Expectations(task.writable, paths, task.private_files, self._secrets)
        report = await run_probes(sandbox, expected, decoys, self._folder)
        self._outcome.probes = report.verdict
        self.evidence.write_json("probes.json", dataclasses.asdict(report))
        if report.verdict != "held":
            raise NotCounted("blocked", report.first_failure or "no probe ran")

    async def _start_services(
        self, gateway: Gateway, doors: dict[str, Door], stack: AsyncExitStack
    ) -> list[Service]:
        task, evidence, services = self._spec.task, self.evidence, []
        gateway.admit(Role.SERVICE)
        for spec in task.services:
            canary = evidence.canaries[f"the service {spec.name}"] = new_canary()
            opening = open_service(spec, task, self._backend, gateway, canary, evidence.folder / "services")
            services.append(await stack.enter_async_context(opening))
        try:
            for service in services:
                await service.become_ready(doors[service.spec.name])
        finally:
            self._check_halt(gateway.meter.halt)  # it is the cause of whatever else went wrong
        return services

    async def _lost_guest(self, run: AgentRun, sandbox: Sandbox) -> None:
        ending = await sandbox.ending()
        if ending.outside:
            raise SandboxLost("the agent", ending) from None
        if run.halt is None:
            run.stop = "agent_error"
        self._outcome.notes.append(f"the agent's files were lost with its sandbox: {one_line(ending.detail)}")

    async def _scan(self, meter: Meter) -> str:
        if self._run:
            log = self._run.stage.log
            (self.evidence.folder / "agent.log").write_bytes(log.data)
        return (await self.evidence.scan_agents_output(meter)).verdict

    async def _grade(self, gateway: Gateway) -> None:
        task, evidence = self._spec.task, self.evidence
        gateway.meter.resume()
        try:
            self._outcome.rewards = await grade(
                task, self._backend, gateway, evidence.folder, evidence.collected
            )
        finally:
            self._check_halt(gateway.meter.halt)  # a grader that lost its model may well have written 0
        await gateway.drain(_LATE_ANSWER_S)

    def _check_halt(self, halt: Halt | None) -> None:
        self.halt = halt
        verdict.check_halt(halt)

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
        if evidence.report is None and (run or (evidence.folder / "services").exists()):
            await self._scan(meter)
        await evidence.seal(meter)
        outcome.totals, outcome.capacity_wait_seconds = meter.totals, round(meter.clock.capacity_wait_s, 3)
        if run:
            outcome.stop, outcome.seconds = (ending and ending.stop) or run.stop, round(run.seconds, 3)
            outcome.notes += [f"the agent failed: {run.failure}"] if run.failure else []
            if cut_bytes := run.stage.log.cut_bytes:
                outcome.notes.append(f"{cut_bytes:,} bytes were cut from the middle of agent.log")
        if run and ending and ending.stop == "capacity" and run.stop.endswith("_cap"):
            # It was the grader that met the outage, and a try that reached a cap is never run again.
            ending, outcome.stop = NotCounted("error", f"the grader failed: {ending}", settled=True), run.stop
        if evidence.report:
            outcome.scan = evidence.report.verdict
            # A leak outranks every other ending, or an agent could hide one behind an outage.
            if outcome.scan == "leak" or (outcome.scan == "incomplete" and ending is None):
                ending = NotCounted("quarantined", describe_scan(evidence.report), settled=True)
        if ending:
            outcome.status, outcome.settled, outcome.rewards = ending.status, ending.settled, None
            outcome.reason = one_line(evidence.redactor.text(str(ending)), 700)
        outcome.notes = [evidence.redactor.text(note) for note in outcome.notes]
        return outcome
