"""What the probes saw, and what follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["held", "breached", "unknown"]


@dataclass(frozen=True)
class StepResult:
    tried: str
    is_control: bool  # it must succeed, or the other steps prove nothing
    verdict: Verdict
    seen: str


@dataclass(frozen=True)
class ProbeResult:
    name: str
    claim: str
    verdict: Verdict
    steps: list[StepResult]


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    probes: list[ProbeResult]

    @property
    def first_failure(self) -> str | None:
        for probe in self.probes:
            for step in probe.steps:
                if step.verdict == self.verdict != "held":
                    word = "was breached" if step.verdict == "breached" else "could not tell"
                    return f"the probe {probe.name} {word}: tried to {step.tried}, and saw: {step.seen}"
        return None


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    seen = set(verdicts)
    return "breached" if "breached" in seen else "held" if seen == {"held"} else "unknown"
