"""The life of a try: open, probe, agent, stop, collect, scan, grade."""

from __future__ import annotations

import asyncio
import dataclasses
import traceback
from contextlib import AsyncExitStack
from pathlib import Path

from orchestrator.agents.registry import AGENTS
from orchestrator.agents.stage import CannotStart
from orchestrator.attempt import verdict
from orchestrator.attempt.environment import Environment, Means, open_environment
from orchestrator.attempt.evidence import Evidence, describe_scan
from orchestrator.attempt.host import Host
from orchestrator.attempt.spec import TrySpec
from orchestrator.attempt.supervisor import AgentRun, supervise
from orchestrator.attempt.verdict import NotCounted
from orchestrator.attempt.waiting import SandboxLost
from orchestrator.gateway.failures import Halt
from orchestrator.gateway.meter import Journal, Meter
from orchestrator.gateway.secrets import read_secrets
from orchestrator.gateway.server import Gateway, open_gateway
from orchestrator.grading.grader import grade_apart, grade_shared
from orchestrator.store.records import Outcome
from orchestrator.units import one_line
from probes.checks import Expectations
from probes.decoys import plant_decoys
from probes.run import run_probes
from sandboxes.backend import Guarantee
from sandboxes.errors import GuestLost
from sandboxes.sandbox import Sandbox

_LATE_ANSWER_S = 5.0  # how long a call may outlast its caller before its cost is estimated instead


class Try:
    def __init__(self, spec: TrySpec, host: Host, folder: Path, journal: Journal) -> None:
        """`folder` is private and has a short path. What is to be stored goes in `evidence.folder`."""
        self._spec, self._host, self._folder, self._journal = spec, host, folder, journal
        self._agent, self._backend = AGENTS[spec.agent.kind], host.backend(spec.backend)
        self._secrets = read_secrets(spec.providers, host.environ)
        self.evidence = Evidence(folder / "out", spec.task, host.scanner, self._secrets)
        self.halt: Halt | None = None
        self._outcome = Outcome(status="counted", settled=True, sandbox=spec.backend.kind)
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
        spec, environ = self._spec, self._host.environ
        granted = {name: environ[name] for name in spec.task_variables if name in environ}
        async with open_gateway(meter, self._folder / "gateway") as gateway, AsyncExitStack() as stack:
            means = Means(spec, self._backend, gateway, self.evidence, granted)
            environment = await stack.enter_async_context(open_environment(means, self._agent.folders))
            await self._probe(environment.sandbox, stack)
            try:
                await environment.start()
            finally:
                self._check_halt(meter.halt)  # it is the cause of whatever else went wrong
            self._run = run = AgentRun(environment.stage)
            is_shared = await self._run_agent(run, gateway, environment) and spec.task.is_grader_shared
            await gateway.drain(_LATE_ANSWER_S)
            self._check_halt(run.halt)
            await environment.finish_services()
            if not is_shared:
                await stack.aclose()
            if run.stop == "agent_error":
                verdict.check_first_call(meter.entries)
            if await self._scan(meter) == "clean":
                await self._grade(means, environment if is_shared else None)

    async def _run_agent(self, run: AgentRun, gateway: Gateway, environment: Environment) -> bool:
        """Run it and collect what it left. Returns whether its sandbox is still there."""
        sandbox = environment.sandbox
        try:
            await supervise(self._agent, run, gateway, environment)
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

    async def _probe(self, sandbox: Sandbox, stack: AsyncExitStack) -> None:
        spec, task = self._spec, self._spec.task
        self._outcome.not_enforced = sorted(set(Guarantee) - sandbox.conditions.enforces)
        self._outcome.conditions = sandbox.conditions.facts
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
        expected = Expectations(
            task.sandbox.writable if task.is_portable else None,
            paths,
            task.private_files,
            self._secrets,
            task.agent_user,
        )
        report = await run_probes(sandbox, expected, decoys, self._folder)
        self._outcome.probes = report.verdict
        self.evidence.write_json("probes.json", dataclasses.asdict(report))
        if report.verdict != "held":
            raise NotCounted("blocked", report.first_failure or "no probe ran")

    async def _scan(self, meter: Meter) -> str:
        if self._run:
            log = self._run.stage.log
            (self.evidence.folder / "agent.log").write_bytes(log.data)
        return (await self.evidence.scan_agents_output(meter)).verdict

    async def _grade(self, means: Means, shared: Environment | None) -> None:
        gateway, outcome = means.gateway, self._outcome
        gateway.meter.resume()
        outcome.grading = "shared" if shared else "separate"
        try:
            if shared:
                running = await shared.sandbox.processes()
                outcome.still_running = [self.evidence.redactor.text(one_line(line)) for _, line in running]
                has_survivors = any(session not in shared.own_sessions for session, _ in running)
                outcome.rewards = await grade_shared(means, shared.sandbox, has_survivors)
            else:
                outcome.rewards = await grade_apart(means)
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
        if evidence.report is None and (run or outcome.probes == "held"):
            await self._scan(meter)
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
