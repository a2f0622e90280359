"""What passes between the driver and a runner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from orchestrator.attempt.spec import TrySpec
from orchestrator.gateway.failures import Halt
from orchestrator.gateway.ledger import Progress
from orchestrator.store.records import Outcome

LEASE_S = 60.0


@dataclass(frozen=True)
class Segment:
    key: str
    progress: Progress


@dataclass(frozen=True)
class Ended:
    key: str
    outcome: Outcome
    halt: Halt | None


@dataclass(frozen=True)
class Failed:
    key: str
    reason: str


Event = Segment | Ended | Failed


class RunnerLost(Exception):
    """The runner is gone, and has been ended for certain."""


class RunnerHandle(Protocol):
    """A `Runner`, wherever it is. Each method may raise RunnerLost."""

    async def start(self, key: str, spec: TrySpec) -> None: ...

    async def poll(self) -> list[Event]: ...

    async def read(self, key: str) -> bytes: ...

    async def cancel(self) -> None: ...

    async def close(self) -> None: ...
