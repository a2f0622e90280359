"""Everything that a runner needs to make one try."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.gateway.settings import GatewaySpec, ProviderSpec
from orchestrator.rehearsal.script import Play
from probes.checks import PrivateFile
from sandboxes.backend import WHOLE_FOLDER


@dataclass(frozen=True)
class ServiceSpec:
    name: str
    command: tuple[str, ...]
    folder: Path | None = None
    mcp_path: str | None = None
    start_timeout_s: float = 60.0


@dataclass(frozen=True)
class Script:
    """A folder of the task, and how to run the script in it."""

    folder: Path
    env: dict[str, str] = field(default_factory=dict)
    timeout_s: float | None = None

    def argv(self, path: str) -> list[str]:
        """The command for the script, once it is at `path` in a sandbox. Its first line picks the program."""
        with (self.folder / Path(path).name).open("rb") as file:
            first = file.readline(200).decode(errors="replace")
        words = first[2:].split() if first.startswith("#!") else []
        program = [Path(words[0]).name, *words[1:]] if words else ["bash"]
        return [*program, path]


@dataclass(frozen=True)
class TaskSpec:
    """One setup of one task. Its folders are a snapshot, so editing the task mid-sweep changes nothing."""

    name: str
    setup: str
    origin: Path
    prompt: str
    tests: Script
    solution: Script | None = None
    workspace: Path | None = None
    writable: tuple[str, ...] = WHOLE_FOLDER
    env: dict[str, str] = field(default_factory=dict)
    storage_bytes: int = 1 << 30
    services: tuple[ServiceSpec, ...] = ()
    private_files: tuple[PrivateFile, ...] = ()
    workspace_hashes: frozenset[str] = frozenset()
    canaries: tuple[str, ...] = ()
    plays: tuple[Play, ...] = ()


@dataclass(frozen=True)
class AgentSpec:
    kind: str
    command: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    effort: str | None = None


@dataclass(frozen=True)
class TrySpec:
    task: TaskSpec
    agent: AgentSpec
    gateway: GatewaySpec
    sandbox: str
    providers: tuple[ProviderSpec, ...] = ()  # all of the sweep's: no key of theirs may leak
    out: Path | None = None
