"""A task's services: each in a sandbox of its own, reached through a door."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from orchestrator.agents.stage import Door
from orchestrator.attempt.spec import ServiceSpec
from orchestrator.attempt.waiting import watched
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.units import one_line, show_duration
from sandboxes.backend import Backend
from sandboxes.errors import RequestFailed, SandboxError
from sandboxes.process import Command, Process
from sandboxes.sandbox import Sandbox


class ServiceFailed(Exception):
    pass


def with_log(words: str, process: Process | None) -> ServiceFailed:
    log = one_line(process.stdout.text[-400:], 400) if process else ""
    return ServiceFailed(words + (f"; its log ends: {log}" if log else ""))


class Service:
    def __init__(self, spec: ServiceSpec, sandbox: Sandbox, process: Process, port: int) -> None:
        self.spec, self._sandbox, self._process, self._port = spec, sandbox, process, port

    async def become_ready(self, door: Door) -> None:
        """Wait until it listens, and lead `door` to it."""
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

    async def finish(self, into: Path) -> None:
        """Stop it, and keep what it recorded for the grader. If it has died, that is kept for a regrade."""
        try:
            await self.check_alive()
        finally:
            async with watched(self._sandbox, f"the service {self.spec.name}"):
                await self._sandbox.stop()
                folder, max_bytes = (
                    self._sandbox.layout.folders["record"],
                    2 * self.spec.sandbox.storage_bytes,
                )
                record = await self._sandbox.collect(folder, into / self.spec.name / "record", max_bytes)
        for path, why in record.unread.items():
            raise self._failure(f"left a record that could not be read: {one_line(path)}: {why}")

    def _failure(self, words: str) -> ServiceFailed:
        return with_log(f"the service {self.spec.name} {words}", self._process)


@asynccontextmanager
async def open_service(
    spec: ServiceSpec, backend: Backend, gateway: Gateway, canary: str, into: Path, downloads: Path | None
) -> AsyncIterator[Service]:
    """`downloads` is the socket that takes its files for the agent."""
    async with backend.open(spec.sandbox) as box:
        async with watched(box, f"the service {spec.name}"):
            port = await box.spare_port()
            env = {"PORT": str(port), "RECORD_DIR": box.layout.folders["record"], "PYTHONUNBUFFERED": "1"}
            # The agent can have these only by breaking into the service.
            env["ORCHESTRATE_CANARY"] = canary
            await box.write(f"{box.layout.home}/canary", canary)
            if Role.SERVICE in gateway.meter.callers:
                env |= gateway.environment(Role.SERVICE, await box.open_door(gateway.socket))
            if downloads:
                env["DOWNLOAD_URL"] = Door(await box.open_door(downloads), downloads).url
        process = box.start(Command(spec.command, env, merge_output=True))
        try:
            yield Service(spec, box, process, port)
        finally:
            (into / spec.name).mkdir(parents=True, exist_ok=True)
            (into / spec.name / "output.log").write_bytes(process.stdout.data)
