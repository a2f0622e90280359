"""The way to the user's Docker engine, as their DOCKER_HOST or context names it."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import docker
from docker.context.api import ContextAPI
from docker.context.config import get_current_context_name
from docker.errors import APIError, DockerException

from sandboxes.errors import SandboxError

Result = TypeVar("Result")

_THREADS = 16
_TIMEOUT_S = 300  # a busy engine answers slowly


class EngineError(SandboxError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Engine:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._pool = ThreadPoolExecutor(_THREADS, "docker")
        self._connecting = threading.Lock()
        self._api: docker.APIClient | None = None

    @cached_property
    def socket_path(self) -> str:
        address = os.environ.get("DOCKER_HOST")
        if not address:
            name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
            if (context := ContextAPI.get_context(name)) is None:
                raise EngineError(f"there is no Docker context {name}")
            address = str(context.Host).removeprefix("http+")
        if address.startswith("unix://"):
            return address.removeprefix("unix://")
        return _relay(Path(tempfile.mkdtemp(dir=self._scratch)) / "docker")

    def ask_now(self, request: Callable[[Any], Result]) -> Result:
        """Raises EngineError."""
        try:
            with self._connecting:
                if self._api is None:
                    url = f"unix://{self.socket_path}"
                    self._api = docker.APIClient(url, "auto", _TIMEOUT_S, max_pool_size=_THREADS)
            return request(self._api)
        except APIError as error:
            raise EngineError(f"Docker says: {error.explanation}", error.status_code) from None
        except (DockerException, OSError) as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            words = getattr(cause, "strerror", None) or cause
            raise EngineError(f"the Docker engine does not answer: {words}") from None

    def ask(self, request: Callable[[Any], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._pool, self.ask_now, request)

    async def attach(self, container: str) -> tuple[Attached, asyncio.StreamWriter]:
        """The SDK's own attach gives a blocking socket, which would take a thread for each sandbox."""
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket_path)
            writer.write(
                f"POST /containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1 HTTP/1.1\r\n"
                "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n".encode()
            )
            status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        except (OSError, EOFError) as error:
            raise EngineError(f"cannot attach to the container: {error}") from None
        if status not in (b"101", b"200"):
            writer.close()
            raise EngineError(f"cannot attach to the container: status {status.decode()}")
        return Attached(reader), writer


class Attached:
    """A container's standard output, out of the frames in which the engine mixes it with standard error."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.stderr = b""
        self.has_ended = False
        self._reader = reader

    async def read(self, size_bytes: int) -> bytes:
        try:
            while True:
                header = await self._reader.readexactly(8)
                data = await self._reader.readexactly(int.from_bytes(header[4:]))
                if header[0] == 1 and data:
                    return data
                self.stderr = (self.stderr + data)[-2000:]
        except (EOFError, OSError):
            self.has_ended = True
            return b""


def command_line() -> str:
    if (program := shutil.which("docker")) is None:
        raise EngineError("`docker` is not on PATH; builds, pulls and remote engines need it")
    return program


def _relay(path: Path) -> str:
    """A local socket for a remote engine. The `docker` command knows its TLS and SSH settings."""
    argv = [command_line(), "system", "dial-stdio"]
    listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)

    def accept() -> None:
        while True:
            with listener.accept()[0] as peer:
                fd = peer.fileno()
                subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=subprocess.DEVNULL, start_new_session=True)

    threading.Thread(target=accept, daemon=True).start()
    return str(path)
