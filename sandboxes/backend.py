"""What a backend is asked for and what it must provide."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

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
class SandboxSpec:
    workspace: Path | None = None  # copied into the working folder
    writable: tuple[str, ...] = WHOLE_FOLDER  # folders within the working folder, none inside another
    folders: tuple[str, ...] = ()  # further empty, writable folders, such as "tests"
    storage_bytes: int = 1 << 30  # for each writable folder
    max_processes: int = 1024
    silence_s: float = 60.0  # the sandbox ends itself after this long without a heartbeat


@dataclass(frozen=True)
class Layout:
    """Where things are, as a command in the sandbox sees them. These differ between backends."""

    work: str
    home: str
    temp: str
    folders: dict[str, str]
    python: tuple[str, ...]  # the toolkit's interpreter
    search_path: str
    read_only: tuple[str, ...]  # system folders that no command may write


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


class Enclosure(Protocol):
    """A backend's hold on one started guest."""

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

    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox never used before, holding the workspace. Raises SandboxError."""
