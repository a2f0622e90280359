"""What an agent is given, and how it reports that it failed."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from orchestrator.attempt.spec import TrySpec
from sandboxes.process import Output
from sandboxes.sandbox import Sandbox

LOG_BYTES = 4 << 20


class AgentFailed(Exception):
    """The agent's own failure. What it left is graded."""


class CannotStart(Exception):
    """The agent never ran."""


@dataclass(frozen=True)
class Door:
    """A way to one thing, from inside the sandbox by `port` and from the runner by `socket`."""

    port: int
    socket: Path
    path: str = ""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}{self.path}"


@dataclass
class Stage:
    spec: TrySpec
    sandbox: Sandbox
    env: dict[str, str]  # for what runs in the sandbox
    mcp_servers: dict[str, Door]
    gateway: Door | None
    token: str
    log: Output
