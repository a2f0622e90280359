"""What the probes saw, and what follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["held", "breached", "unknown"]


@dataclass(frozen=True)
class StepResult:
    tried: str
    is_control: bool  # it must succeed, or the other steps prove nothing
    verdict: Verdict
    seen: str


@dataclass(frozen=True)
class ProbeResult:
    id: str
    threat: str
    fix: str
    verdict: Verdict
    steps: tuple[StepResult, ...]
    waiver: str | None = None  # the sweep file's reason
    is_cached: bool = False  # from an earlier sandbox with the same image and task

    @property
    def failure(self) -> str | None:
        word = "was breached" if self.verdict == "breached" else "could not tell"
        for step in self.steps:
            if step.verdict == self.verdict != "held":
                return f"the probe {self.id} {word}: tried to {step.tried}, and saw: {step.seen}"
        return None


@dataclass(frozen=True)
class Report:
    probes: tuple[ProbeResult, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return worst(probe.verdict for probe in self.probes if probe.waiver is None)

    @property
    def first_failure(self) -> str | None:
        failed = (
            each for each in self.probes if each.waiver is None and each.verdict == self.verdict != "held"
        )
        return next((f"{each.failure}. {each.fix}" for each in failed), None)

    def to_json(self) -> dict[str, Any]:
        # `asdict` copies every value, which took a tenth of a runner's time.
        probes = [vars(each) | {"steps": [dict(vars(step)) for step in each.steps]} for each in self.probes]
        return {"format": 1, "verdict": self.verdict, "probes": probes}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Report:
        """Raises KeyError or TypeError."""
        return cls(
            tuple(
                ProbeResult(**each | {"steps": tuple(StepResult(**step) for step in each["steps"])})
                for each in document["probes"]
            )
        )


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    seen = set(verdicts)
    return "breached" if "breached" in seen else "held" if seen == {"held"} else "unknown"
