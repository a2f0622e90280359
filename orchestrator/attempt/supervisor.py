"""Runs an agent until it ends or must be ended, and says which it was."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.agents.registry import Agent
from orchestrator.agents.stage import AgentFailed, Stage
from orchestrator.attempt.environment import Environment
from orchestrator.attempt.waiting import first_of
from orchestrator.gateway.clock import Stopwatch
from orchestrator.gateway.failures import CAPS, Cause, Halt
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.store.records import Stop
from orchestrator.units import one_line
from sandboxes.errors import GuestLost

_EXIT_GRACE_S = 2.0  # for an agent that was told of its cap to write its log and leave
_CAP_STOPS: dict[Cause, Stop] = {
    Cause.TURN_CAP: "turn_cap",
    Cause.DOLLAR_CAP: "dollar_cap",
    Cause.TIME_CAP: "time_cap",
}


@dataclass
class AgentRun:
    """Filled in as it goes, so that a try that ends early still knows how far the agent came."""

    stage: Stage
    stop: Stop = "cancelled"
    seconds: float = 0.0
    halt: Halt | None = None
    failure: str | None = None
    memory_kills: int = 0
    was_swarming: bool = False


async def supervise(agent: Agent, run: AgentRun, gateway: Gateway, environment: Environment) -> None:
    """On return the agent has ended and its doors are shut. Raises CannotStart or GuestLost.

    Servers that it started in a task's own image stay up, as under Harbor, unless its time ran out.
    """
    meter, sandbox, task = gateway.meter, run.stage.sandbox, run.stage.spec.task
    earlier_kills = await sandbox.memory_kills()
    stopwatch = gateway.admit(Role.AGENT, run.stage.spec.gateway.caps.time_s)
    working = asyncio.create_task(agent.run(run.stage))

    async def end_its_processes() -> None:
        may_stay = not task.is_portable and run.stop not in ("time_cap", "cancelled", "capacity")
        if may_stay and await sandbox.process_count() > task.sandbox.max_processes // 2:
            may_stay, run.was_swarming = False, True  # beside a fork bomb, no grader could start
        if not may_stay:
            await sandbox.stop(environment.own_sessions)

    try:
        ends = (asyncio.wait([working]), stopwatch.run_out(), meter.halted.wait(), sandbox.lost())
        await first_of(*ends, *environment.failures())
        if meter.halt and meter.halt.cause in CAPS:
            await first_of(asyncio.wait([working], timeout=_EXIT_GRACE_S), stopwatch.run_out())
        _note_ending(run, working, stopwatch, gateway)
    finally:
        run.seconds = min(stopwatch.elapsed_s, stopwatch.limit_s or float("inf"))
        gateway.dismiss(Role.AGENT, Role.SERVICE)
        working.cancel()
        with suppress(GuestLost):
            await end_its_processes()
        await asyncio.gather(working, return_exceptions=True)
    await end_its_processes()  # a tool may have started while the agent was being cancelled
    await environment.shut_doors()
    run.memory_kills = await sandbox.memory_kills() - earlier_kills
    if run.memory_kills and run.stop == "agent_error":
        run.stop = "memory"


def _note_ending(run: AgentRun, working: asyncio.Task[None], stopwatch: Stopwatch, gateway: Gateway) -> None:
    meter = gateway.meter
    if stopwatch.is_over:
        meter.stop(Halt(Cause.TIME_CAP, "the time cap is reached"))
    run.halt = meter.halt
    if run.halt:
        run.stop = _CAP_STOPS.get(
            run.halt.cause, "capacity" if run.halt.cause == Cause.CAPACITY else "cancelled"
        )
    elif working.done():
        try:
            working.result()
            run.stop = "finished"
        except AgentFailed as error:
            run.stop, run.failure = "agent_error", one_line(str(error))
        except GuestLost:
            return
        if Role.AGENT in meter.callers and meter.callers[Role.AGENT].was_cut_short:
            run.stop = "dollar_cap"
