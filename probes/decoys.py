"""Things on the runner's machine that a sandbox must not reach, and controls that it must."""

from __future__ import annotations

import asyncio
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from sandboxes.sandbox import Sandbox

DECOY_VARIABLE, CONTROL_VARIABLE = "ORCHESTRATE_DECOY", "ORCHESTRATE_CONTROL"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def new_canary() -> str:
    return f"canary-{secrets.token_hex(16)}"


@dataclass(frozen=True)
class Decoys:
    canary: str  # the content of `file`, which stays until the try ends
    file: Path
    variable: str  # the value of DECOY_VARIABLE in the runner


@dataclass(frozen=True)
class Listeners:
    """Each answers with `token`, as does the file `control_file` in the sandbox."""

    token: str
    host_port: int
    sockets: tuple[str, ...]  # Unix sockets on the host
    door_port: int
    control_file: str


@asynccontextmanager
async def plant_decoys(scratch: Path) -> AsyncIterator[Decoys]:
    folder = Path(tempfile.mkdtemp(dir=scratch, prefix="decoy-"))
    try:
        decoys = Decoys(new_canary(), folder / "decoy", os.environ.setdefault(DECOY_VARIABLE, new_canary()))
        decoys.file.write_text(decoys.canary)
        # Open to every user, so that only isolation stands in the way.
        folder.chmod(0o755)
        decoys.file.chmod(0o644)
        yield decoys
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@asynccontextmanager
async def listen(sandbox: Sandbox, folder: Path) -> AsyncIterator[Listeners]:
    token = secrets.token_hex(16)

    def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(token.encode())
        writer.close()

    async with AsyncExitStack() as stack:
        # Only Linux has abstract sockets.
        sockets = (
            str(folder / "control"),
            *([f"\0orchestrate-{token[:16]}"] if sys.platform == "linux" else []),
        )
        for address in sockets:
            stack.callback((await asyncio.start_unix_server(greet, address)).close)
        door_port = await sandbox.open_door(folder / "control")
        while True:
            server = await asyncio.start_server(greet, "127.0.0.1", 0)
            stack.callback(server.close)
            # The same number in the sandbox would lead to a door.
            if (host_port := server.sockets[0].getsockname()[1]) not in sandbox.door_ports:
                break
        control_file = f"{sandbox.layout.temp}/probe-control"
        await sandbox.write(control_file, token)
        yield Listeners(token, host_port, sockets, door_port, control_file)
        await sandbox.shut_door(door_port)
        await sandbox.remove(control_file)
