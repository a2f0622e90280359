"""What a backend is asked for and what it must provide."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sandboxes.containers import Container, Image, Startup

if TYPE_CHECKING:
    from sandboxes.sandbox import Sandbox

WHOLE_FOLDER = (".",)


class Guarantee(StrEnum):
    NO_NETWORK = "no_network"
    PRIVATE_FILES = "private_files"
    ENDS_ALL_PROCESSES = "ends_all_processes"
    PROCESS_LIMIT = "process_limit"
    STORAGE_LIMIT = "storage_limit"
    MEMORY_LIMIT = "memory_limit"
    CPU_LIMIT = "cpu_limit"


@dataclass(frozen=True)
class BackendSpec:
    """A sweep's choice of backend. All but `kind` concerns containers."""

    kind: str
    image: str = "python:3.12-slim"  # for sandboxes that name none
    runtime: str | None = None
    memory_headroom: float = 2.0  # the ceiling, as a multiple of the request
    toolkit_base: str | None = None


@dataclass(frozen=True)
class SandboxSpec:
    workspace: Path | None = None  # copied into the working folder
    writable: tuple[str, ...] = WHOLE_FOLDER  # folders within the working folder, none inside another
    folders: tuple[str, ...] = ()  # further empty, writable folders, such as "tests"
    storage_bytes: int = 1 << 30  # for each writable folder
    max_processes: int = 1024
    silence_s: float = 60.0  # the sandbox ends itself after this long without a heartbeat
    memory_bytes: int = 2 << 30
    cpus: float = 2.0
    image: Image | None = None
    container: Container | None = None  # set if the image is the environment, and not just a base
    beside: Sandbox | None = None  # whose loopback and volumes it shares


@dataclass(frozen=True)
class Layout:
    """Where things are, as a command in the sandbox sees them. These differ between backends."""

    work: str
    home: str
    temp: str
    folders: dict[str, str]
    python: tuple[str, ...]  # the toolkit's interpreter
    env: dict[str, str]  # of every command
    read_only: tuple[str, ...]  # system folders that no command may write
    user: str | None = None  # of commands; None is the guest's own
    startup: Startup = field(default_factory=Startup)
    shares_host: bool = False  # its paths, ports and process ids are the host's


def plain_env(search_path: str, home: str, temp: str) -> dict[str, str]:
    return {"PATH": search_path, "HOME": home, "TMPDIR": temp, "LANG": "C.UTF-8"}


@dataclass(frozen=True)
class Conditions:
    """What a sandbox really got, for the record."""

    enforces: frozenset[Guarantee]
    facts: dict[str, str | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Health:
    usable: bool
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Ending:
    """Why a guest is gone. `outside` needs evidence that nothing in the sandbox could have produced."""

    outside: bool
    detail: str
    is_memory: bool = False


class Enclosure(Protocol):
    """A backend's hold on one started guest."""

    def confine(self, argv: Sequence[str], doors: Collection[int], own_ports: Collection[int]) -> list[str]:
        """The command to give the guest. A guest that is itself confined needs nothing added."""
        return list(argv)

    async def ending(self) -> Ending: ...

    async def destroy(self) -> None:
        """End everything in the sandbox. Safe to repeat."""


class Backend(Protocol):
    """Long-lived, one per kind of sandbox. It starts guests; `Sandbox` does the rest."""

    @property
    def name(self) -> str: ...

    @property
    def enforces(self) -> frozenset[Guarantee]: ...

    async def health(self) -> Health:
        """Prepare what the backend needs, and try a real sandbox."""

    async def smallest_sandbox(self) -> SandboxSpec:
        """One that needs nothing to be downloaded."""
        return SandboxSpec()

    async def prepare(self, spec: SandboxSpec) -> None:
        """Do ahead whatever building or downloading `open` would do. Raises SandboxError."""
        return

    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox never used before, holding the workspace. Raises SandboxError."""
