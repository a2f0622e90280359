"""Runs an agent until it ends or must be ended, and says which it was."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.agents.registry import Agent
from orchestrator.agents.stage import LOG_BYTES, AgentFailed, Door, Stage
from orchestrator.attempt.services import Service
from orchestrator.attempt.spec import TrySpec
from orchestrator.attempt.waiting import first_of
from orchestrator.gateway.clock import Stopwatch
from orchestrator.gateway.failures import CAPS, Cause, Halt
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.store.records import Stop
from orchestrator.units import one_line
from sandboxes.errors import GuestLost
from sandboxes.process import Output
from sandboxes.sandbox import Sandbox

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


async def set_stage(spec: TrySpec, sandbox: Sandbox, gateway: Gateway) -> tuple[Stage, dict[str, Door]]:
    """Open the agent's doors. The second result has one for each service."""
    doors = {}
    for index, service in enumerate(spec.task.services):
        socket = gateway.socket.with_name(f"service{index}")
        doors[service.name] = Door(await sandbox.open_door(socket), socket, service.mcp_path or "")
    servers = {name: door for name, door in doors.items() if door.path}
    env = spec.task.env | {
        "ATTEMPT_MCP": json.dumps({name: door.url for name, door in servers.items()}),
        "ATTEMPT_SERVICES": json.dumps(
            {name: door.url.removesuffix(door.path) for name, door in doors.items()}
        ),
    }
    stage = Stage(spec, sandbox, env, servers, None, "", Output(LOG_BYTES))
    if caller := gateway.meter.callers.get(Role.AGENT):
        stage.gateway, stage.token = (
            Door(await sandbox.open_door(gateway.socket), gateway.socket),
            caller.token,
        )
        stage.env |= gateway.environment(Role.AGENT, stage.gateway.port) | _effort(spec)
    return stage, doors


def _effort(spec: TrySpec) -> dict[str, str]:
    return {"ATTEMPT_EFFORT": spec.agent.effort} if spec.agent.effort else {}


async def supervise(agent: Agent, run: AgentRun, gateway: Gateway, services: Sequence[Service]) -> None:
    """On return nothing runs in the sandbox. Raises CannotStart or GuestLost."""
    meter, sandbox = gateway.meter, run.stage.sandbox
    stopwatch = gateway.admit(Role.AGENT, run.stage.spec.gateway.caps.time_s)
    working = asyncio.create_task(agent.run(run.stage))
    try:
        ends = (asyncio.wait([working]), stopwatch.run_out(), meter.halted.wait(), sandbox.lost())
        await first_of(*ends, *(service.ended() for service in services))
        if meter.halt and meter.halt.cause in CAPS:
            await first_of(asyncio.wait([working], timeout=_EXIT_GRACE_S), stopwatch.run_out())
        _note_ending(run, working, stopwatch, gateway)
    finally:
        run.seconds = min(stopwatch.elapsed_s, stopwatch.limit_s or float("inf"))
        gateway.dismiss(Role.AGENT, Role.SERVICE)
        working.cancel()
        with suppress(GuestLost):
            await sandbox.stop()
        await asyncio.gather(working, return_exceptions=True)
    await sandbox.stop()  # a tool may have started while the agent was being cancelled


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
