"""A task's services: each in a sandbox of its own, reached through a door."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from orchestrator.agents.connect import innermost, list_tools, mcp_client
from orchestrator.agents.stage import Door
from orchestrator.attempt.spec import ServiceSpec, TaskSpec
from orchestrator.attempt.waiting import watched
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.units import one_line, show_duration
from sandboxes.backend import Backend, SandboxSpec
from sandboxes.errors import RequestFailed, SandboxError
from sandboxes.process import Command, Process
from sandboxes.sandbox import Sandbox


class ServiceFailed(Exception):
    pass


class ToolCheckFailed(Exception):
    pass


class Service:
    def __init__(self, spec: ServiceSpec, sandbox: Sandbox, process: Process, port: int) -> None:
        self.spec, self._sandbox, self._process, self._port = spec, sandbox, process, port

    async def become_ready(self, door: Door) -> None:
        """Wait until it listens, lead `door` to it, and check that its MCP server offers tools."""
        spec = self.spec
        deadline = asyncio.get_running_loop().time() + spec.start_timeout_s
        async with watched(self._sandbox, f"the service {spec.name}"):
            while not await self._sandbox.is_listening(self._port):
                await self.check_alive()
                if asyncio.get_running_loop().time() > deadline:
                    raise self._failure(
                        f"did not listen on $PORT within {show_duration(spec.start_timeout_s)}"
                    )
                await asyncio.sleep(0.05)
        await self._sandbox.expose(self._port, door.socket)
        if spec.mcp_path is None:
            return
        try:
            async with asyncio.timeout(spec.start_timeout_s), mcp_client(door) as client:
                tools = await list_tools(client)
        except Exception as error:
            cause = innermost(error)
            said = one_line(str(cause)) or type(cause).__name__
            raise ToolCheckFailed(
                f"the service {spec.name} has no MCP server at {spec.mcp_path}: {said}"
            ) from None
        if not tools:
            raise ToolCheckFailed(f"the service {spec.name} offers no MCP tool")

    async def ended(self) -> None:
        with suppress(SandboxError):
            await self._process.wait()

    async def check_alive(self) -> None:
        if self._process.has_ended:
            async with watched(self._sandbox, f"the service {self.spec.name}"):
                try:
                    raise self._failure(f"exited with status {await self._process.wait()}")
                except RequestFailed as error:
                    raise self._failure(f"could not start: {error}") from None

    async def finish(self, into: Path, max_bytes: int) -> None:
        """Stop it, and keep what it recorded for the grader."""
        await self.check_alive()
        async with watched(self._sandbox, f"the service {self.spec.name}"):
            await self._sandbox.stop()
            folder = self._sandbox.layout.folders["record"]
            record = await self._sandbox.collect(folder, into / self.spec.name / "record", max_bytes)
        for path, why in record.unread.items():
            raise self._failure(f"left a record that could not be read: {one_line(path)}: {why}")

    def _failure(self, words: str) -> ServiceFailed:
        log = one_line(self._process.stdout.text[-400:], 400)
        return ServiceFailed(
            f"the service {self.spec.name} {words}" + (f"; its log ends: {log}" if log else "")
        )


@asynccontextmanager
async def open_service(
    spec: ServiceSpec, task: TaskSpec, backend: Backend, gateway: Gateway, canary: str, into: Path
) -> AsyncIterator[Service]:
    async with backend.open(
        SandboxSpec(spec.folder, folders=("record",), storage_bytes=task.storage_bytes)
    ) as box:
        async with watched(box, f"the service {spec.name}"):
            port = await box.spare_port()
            env = {"PORT": str(port), "RECORD_DIR": box.layout.folders["record"], "PYTHONUNBUFFERED": "1"}
            # The agent can have these only by breaking into the service.
            env["ORCHESTRATE_CANARY"] = canary
            await box.run(Command(["tee", f"{box.layout.home}/canary"], stdin=canary.encode()))
            if Role.SERVICE in gateway.meter.callers:
                env |= gateway.environment(Role.SERVICE, await box.open_door(gateway.socket))
        process = box.start(Command(spec.command, env, merge_output=True))
        try:
            yield Service(spec, box, process, port)
        finally:
            (into / spec.name).mkdir(parents=True, exist_ok=True)
            (into / spec.name / "output.log").write_bytes(process.stdout.data)
