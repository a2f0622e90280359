"""A task's `rehearsal.yaml`: what each simulated model says and calls."""

from __future__ import annotations

from typing import Self

from pydantic import Field, JsonValue, model_validator

from orchestrator.config.values import Section


class Step(Section):
    say: str = ""
    call: str | None = None
    arguments: dict[str, JsonValue] = Field({}, alias="with")


class Play(Section):
    models: list[str] | None = None
    setups: list[str] | None = None
    steps: list[Step]

    @model_validator(mode="after")
    def _only_the_last_step_ends(self) -> Self:
        if any(step.call is None for step in self.steps[:-1]):
            raise ValueError(
                "every step but the last needs a `call`, since an answer without one ends the play"
            )
        return self


class RehearsalFile(Section):
    plays: list[Play]
