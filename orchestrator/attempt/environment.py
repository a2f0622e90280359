"""All that surrounds an agent: its sandbox, doors, sidecars and services."""

from __future__ import annotations

import asyncio
import glob
import json
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.agents.connect import innermost, list_tools, mcp_client
from orchestrator.agents.stage import LOG_BYTES, Door, McpServer, Stage
from orchestrator.agents.tools import server_name
from orchestrator.attempt.downloads import Downloads, open_downloads
from orchestrator.attempt.evidence import Evidence
from orchestrator.attempt.group import Group, open_group
from orchestrator.attempt.services import Service, open_service
from orchestrator.attempt.spec import MAIN, TrySpec
from orchestrator.attempt.variables import filled
from orchestrator.egress.proxy import Egress, open_egress
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.gateway.tool_check import ToolCheck
from orchestrator.units import one_line
from sandboxes.backend import Backend, Booking
from sandboxes.process import Command, Output
from sandboxes.sandbox import Sandbox

_MCP_START_S = 120


class ToolCheckFailed(Exception):
    pass


@dataclass(frozen=True)
class Means:
    """What one try's environment and grader are made with."""

    spec: TrySpec
    backend: Backend
    gateway: Gateway
    evidence: Evidence
    granted: Mapping[str, str]  # host variables
    notes: list[str] = field(default_factory=list)  # for the record

    @property
    def booking(self) -> Booking:
        time_s, wait_s = self.spec.gateway.caps.time_s, self.spec.gateway.retry.capacity_wait_s
        work_s = None if time_s is None else time_s + (self.spec.task.tests.timeout_s or 0) + wait_s
        return Booking(work_s=work_s, capacity_wait_s=wait_s, note=self.notes.append)

    def socket(self, name: str) -> Path:
        return self.gateway.socket.with_name(name)

    async def model_env(self, role: Role, sandbox: Sandbox) -> dict[str, str]:
        if role not in self.gateway.meter.callers:
            return {}
        return self.gateway.environment(role, await sandbox.open_door(self.gateway.socket))

    async def start(self, group: Group, egress: Egress | None) -> None:
        async def environ(name: str, sandbox: Sandbox, env: dict[str, str]) -> dict[str, str]:
            own = {} if name == MAIN else await self.model_env(Role.SERVICE, sandbox)
            return filled(env, self.granted, own | (egress.env if egress else {}))

        await group.start(environ)


class Environment:
    def __init__(self, means: Means, group: Group, stack: AsyncExitStack) -> None:
        self.group, self.sandbox = group, group.main
        self.stage = Stage(means.spec, group.main, {}, {}, None, "", Output(LOG_BYTES), means.granted)
        self.own_sessions: set[int] = set()  # of what the task itself started in the agent's sandbox
        self._means, self._task, self._stack = means, means.spec.task, stack
        self._services: list[Service] = []
        self._service_doors: dict[str, Door] = {}
        self._egress: Egress | None = None

    async def open_doors(self) -> None:
        means, task, sandbox, stage = self._means, self._task, self.sandbox, self.stage
        own = await means.model_env(Role.AGENT, sandbox)
        if own:
            [port] = sandbox.door_ports
            stage.gateway, stage.token = (
                Door(port, means.gateway.socket),
                means.gateway.meter.callers[Role.AGENT].token,
            )
            own |= {"ATTEMPT_EFFORT": means.spec.agent.effort} if means.spec.agent.effort else {}
        if task.network.environment or task.network.agent:
            log = means.evidence.folder / "egress.jsonl"
            opening = open_egress(sandbox, means.socket("egress"), log)
            self._egress = await self._stack.enter_async_context(opening)
            own |= self._egress.env
        for index, service in enumerate(task.services):
            socket = means.socket(f"service{index}")
            self._service_doors[service.name] = door = Door(await sandbox.open_door(socket), socket)
            if service.mcp_path:
                stage.mcp_servers[service.name] = McpServer(
                    "streamable-http", door.url + service.mcp_path, socket
                )
        for index, each in enumerate(task.mcp_servers):
            headers = filled(each.headers, means.granted, {})
            socket = means.socket(f"mcp{index}")
            stage.mcp_servers[each.name] = McpServer(each.transport, each.url, socket, headers, each.argv)
        servers = stage.mcp_servers.items()
        listed = {
            "ATTEMPT_MCP": {name: server.url for name, server in servers if server.url},
            "ATTEMPT_MCP_STDIO": {name: server.argv for name, server in servers if server.argv},
            "ATTEMPT_SERVICES": {name: door.url for name, door in self._service_doors.items()},
        }
        own |= {name: json.dumps(value) for name, value in listed.items()}
        own |= {"ATTEMPT_SKILLS": task.skills_dir} if task.skills_dir else {}
        stage.env = filled(task.group.main.env, means.granted, own)

    async def start(self) -> None:
        """Returns when the agent may start. Raises ServiceFailed or ToolCheckFailed."""
        means, task, evidence = self._means, self._task, self._means.evidence
        await self.sandbox.enclosure.confirm_decoy()
        means.gateway.admit(Role.SERVICE)
        if self._egress:
            self._egress.enter("environment", task.network.environment)
        if not task.is_portable:
            for name in ("agent", "artifacts", "verifier"):
                await self.sandbox.make_folder(f"/logs/{name}")
        for index, spec in enumerate(task.services):
            spec = replace(spec, sandbox=replace(spec.sandbox, booked_by=self.sandbox))
            canary = evidence.new_canary(f"the service {spec.name}", is_tasks=True)
            downloads = await self._open_downloads(index, spec.downloads) if spec.downloads else None
            into = evidence.folder / "services"
            opening = open_service(spec, means.backend, means.gateway, canary, into, downloads)
            self._services.append(await self._stack.enter_async_context(opening))
        await means.start(self.group, self._egress)
        for service in self._services:
            await service.become_ready(self._service_doors[service.spec.name])
        if self._egress:
            await self._egress.note_local_names(self.sandbox)  # an entrypoint may have added some
            self.stage.env |= self._egress.env
        if self.group.processes.get(MAIN):
            self.own_sessions = {session for session, _ in await self.sandbox.processes()}
        self._limit_tools(
            {name: await self._list_tools(name, each) for name, each in self.stage.mcp_servers.items()}
        )
        if self._egress:
            self._egress.enter("agent", task.network.agent)

    def failures(self) -> list[Awaitable[None]]:
        """Each is ready once a service or a sidecar has failed."""
        return [self.group.ended(), *(service.ended() for service in self._services)]

    async def shut_doors(self) -> None:
        if self._egress:
            self._egress.enter("ended", None)
        for port in self.sandbox.door_ports:
            await self.sandbox.shut_door(port)

    async def run_collect_steps(self) -> list[str]:
        """Returns a note for each that failed."""
        notes = []
        for step in self._task.collect_steps:
            command = Command(
                ["bash" if step.container == MAIN else "sh", "-c", step.command], user=step.user
            )
            succeeded, words = await self.group.run(step.container, command, step.timeout_s)
            notes += [] if succeeded else [f"a collect command in {step.container} failed: {words}"]
        return notes

    async def finish_services(self) -> None:
        """Every record is kept, whichever of them has failed."""
        into = self._means.evidence.folder / "services"
        steps = [self.group.check_alive(), *(service.finish(into) for service in self._services)]
        for result in await asyncio.gather(*steps, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _open_downloads(self, index: int, folder: str) -> Path:
        socket = self._means.socket(f"files{index}")
        downloads = Downloads(self.sandbox, self._task.agent_user, folder, socket.with_suffix(".copies"))
        await self._stack.enter_async_context(open_downloads(downloads, socket))
        self._means.evidence.leaks.show(downloads.copies)
        return socket

    def _limit_tools(self, served: Mapping[str, list[str]]) -> None:
        agent, caller = self._means.spec.agent, self._means.gateway.meter.callers.get(Role.AGENT)
        if caller and agent.allowed_tools is not None:
            is_command = agent.kind == "command"  # which may offer a server's tools under their own names
            servers = {
                name: [f"mcp__{server_name(name)}__*", *map(glob.escape, tools if is_command else ())]
                for name, tools in served.items()
            }
            caller.tool_check = ToolCheck(agent.allowed_tools, servers, may_start_without=is_command)

    async def _list_tools(self, name: str, server: McpServer) -> list[str]:
        try:
            async with asyncio.timeout(_MCP_START_S):
                if server.url and name not in self._service_doors:
                    await self._expose(urlsplit(server.url).port or 80, server.socket)
                async with mcp_client(server, self.stage) as client:
                    tools = await list_tools(client)
        except Exception as error:
            await self.group.check_alive()
            cause = innermost(error)
            said = one_line(str(cause)) or type(cause).__name__
            raise ToolCheckFailed(f"the MCP server {name} does not answer: {said}") from None
        if not tools:
            raise ToolCheckFailed(f"the MCP server {name} offers no tool")
        return [tool.name for tool in tools]

    async def _expose(self, port: int, socket: Path) -> None:
        while not await self.sandbox.is_listening(port):
            await self.group.check_alive()
            await asyncio.sleep(0.1)
        await self.sandbox.expose(port, socket)


@asynccontextmanager
async def open_environment(
    means: Means, folders: tuple[str, ...], bundle: Path | None
) -> AsyncIterator[Environment]:
    """The sandbox and its doors. Nothing of the task runs until `start`."""
    group = means.spec.task.group
    main = replace(group.main, sandbox=replace(group.main.sandbox, bundle=bundle))
    group = replace(group, containers=tuple(main if each.name == MAIN else each for each in group.containers))
    async with AsyncExitStack() as stack:
        booking = replace(means.booking, companions=tuple(each.sandbox for each in means.spec.task.services))
        opening = open_group(group, means.backend, folders, means.evidence.folder / "containers", booking)
        environment = Environment(means, await stack.enter_async_context(opening), stack)
        await environment.open_doors()
        yield environment
