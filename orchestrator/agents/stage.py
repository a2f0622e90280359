"""What an agent is given, and how it reports that it failed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.attempt.spec import TrySpec
from orchestrator.rehearsal.script import Prompter
from sandboxes.process import Output
from sandboxes.sandbox import Sandbox

LOG_BYTES = 4 << 20


class AgentFailed(Exception):
    """The agent's own failure. What it left is graded."""


class McpLost(Exception):
    """A server of the task went away in the middle of a call."""


class CannotStart(Exception):
    """The agent never ran."""


@dataclass(frozen=True)
class Door:
    """A way to one thing, from inside the sandbox by `port` and from the runner by `socket`."""

    port: int
    socket: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@dataclass(frozen=True)
class McpServer:
    transport: str
    url: str  # as the sandbox sees it; empty for stdio
    socket: Path
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    argv: tuple[str, ...] = ()


@dataclass
class Stage:
    spec: TrySpec
    sandbox: Sandbox
    env: dict[str, str]  # for what runs in the sandbox
    mcp_servers: dict[str, McpServer]
    gateway: Door | None
    token: str
    log: Output
    granted: Mapping[str, str] = field(default_factory=dict, repr=False)  # host variables
    prompter: Prompter = field(default_factory=Prompter)
    program: tuple[str, ...] = ()  # that starts a vendor's agent
