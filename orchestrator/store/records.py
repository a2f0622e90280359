"""The JSON files of a store."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from orchestrator.gateway.ledger import Totals
from orchestrator.gateway.prices import Price

FORMAT = 1

Identity = dict[str, str | bool | int | float | None]
Status = Literal["counted", "void", "blocked", "quarantined", "error"]
Stop = Literal[
    "finished", "agent_error", "turn_cap", "time_cap", "dollar_cap", "memory", "capacity", "lost", "cancelled"
]


def now() -> datetime:
    return datetime.now(UTC)


class Attempt(BaseModel, frozen=True):
    id: str
    task: str
    model: str
    setup: str
    repeat: int


class Epoch(BaseModel, frozen=True):
    """One run of the command. The highest number is the plan in force."""

    format: int = FORMAT
    version: str
    started_at: datetime = Field(default_factory=now)
    name: str
    models: list[str]
    setups: list[str]
    simulated_models: list[str]
    budget: Decimal | None
    prices: dict[str, dict[str, Price | None]]  # by entry, then by model
    support_prices: dict[str, Price | None]
    attempts: list[Attempt]


class Start(BaseModel, frozen=True):
    format: int = FORMAT
    attempt: Attempt
    number: int
    epoch: int
    started_at: datetime = Field(default_factory=now)
    identity: Identity
    grader_hash: str

    @property
    def path(self) -> str:
        return f"tries/{self.attempt.id}/{self.number}"


class Outcome(BaseModel):
    """What a runner reports of a try."""

    status: Status
    stop: Stop | None = None
    reason: str | None = None
    settled: bool = False  # running the command again does not make the attempt again
    rewards: dict[str, float] | None = None
    seconds: float = 0.0
    capacity_wait_seconds: float = 0.0
    totals: Totals = Totals()
    probes: Literal["held", "breached", "unknown"] | None = None
    scan: Literal["clean", "leak", "incomplete"] | None = None
    sandbox: str | None = None
    not_enforced: list[str] = []  # guarantees that this backend does not give
    conditions: dict[str, str | int | float] = {}  # a container's image, runtime, memory and CPUs
    grading: Literal["separate", "shared"] | None = None  # shared grading is not tamper-proof
    still_running: list[str] = []  # beside a shared grader
    notes: list[str] = []

    @property
    def reward(self) -> float | None:
        rewards = self.rewards or {}
        return next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")


class Record(BaseModel, frozen=True):
    """Written last: a try without one is unfinished."""

    format: int = FORMAT
    start: Start
    ended_at: datetime = Field(default_factory=now)
    outcome: Outcome
    files: dict[str, str] = {}  # SHA-256 by path
