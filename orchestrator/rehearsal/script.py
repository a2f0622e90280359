"""A task's `rehearsal.yaml`: what each simulated model says and calls."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from orchestrator.config.values import Section

_MAX_SEARCH_S = 2  # of CPU time, for all the patterns and documents of one reading
_SEARCH = f"""
import json, re, signal, sys
signal.setitimer(signal.ITIMER_PROF, {_MAX_SEARCH_S})
rules, texts = json.load(sys.stdin)
print(json.dumps({{key: [n for n in rules if re.search(rules[n], text)] for key, text in texts.items()}}))
"""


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


def _pattern(value: str) -> str:
    try:
        return re.compile(value).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None


class SimulatedReader(Section):
    models: list[str] | None = None
    yes_if: dict[str, Annotated[str, AfterValidator(_pattern)]]  # by check


class RehearsalFile(Section):
    plays: list[Play] = []
    readers: list[SimulatedReader] = []


@dataclass
class Prompter:
    """Gives one try's simulated models their steps."""

    plays: Sequence[Play] = ()
    readers: Sequence[SimulatedReader] = ()
    expected: dict[str, bool] = field(default_factory=dict)  # what a reader answers where it has no rule
    # Scripts name the built-in agent's tools. Another agent sets this, to put each call in its own words.
    spell: Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]] | None = None

    def step(self, model: str, done: int) -> Step:
        steps = next((play.steps for play in self.plays if play.models is None or model in play.models), [])
        if done >= len(steps):
            return Step(say="This simulated model has no more steps to play.")
        if (step := steps[done]).call is None or self.spell is None:
            return step
        return step.model_copy(
            update=dict(zip(("call", "arguments"), self.spell(step.call, step.arguments), strict=True))
        )

    def reading(self, model: str, batch: str) -> Step:
        rules = next(
            (each.yes_if for each in self.readers if each.models is None or model in each.models), {}
        )
        asked = json.loads(batch)
        texts = {key: "\n".join(files.values()) for key, files in asked["documents"].items()}
        matched = _matching_rules({name: rules[name] for name in asked["questions"] if name in rules}, texts)
        if matched is None:
            return Step(say=f"Simulated: the patterns of `yes_if` took over {_MAX_SEARCH_S} seconds.")

        def answer(name: str, key: str) -> dict[str, str]:
            found = name in matched[key] if name in rules else self.expected.get(name)
            why = (
                f"it {'matches' if found else 'does not match'} {rules[name]}"
                if name in rules
                else "it has no rule"
            )
            return {"why": f"Simulated: {why}", "answer": "yes" if found else "no"}

        return Step(say=json.dumps({key: {n: answer(n, key) for n in asked["questions"]} for key in texts}))


def _matching_rules(rules: dict[str, str], texts: dict[str, str]) -> dict[str, list[str]] | None:
    """In a process of its own, since a pattern that backtracks for hours cannot be stopped in ours."""
    if not rules:
        return {}
    argv = [sys.executable, "-I", "-S", "-c", _SEARCH]
    ran = subprocess.run(argv, input=json.dumps([rules, texts]).encode(), capture_output=True)
    return None if ran.returncode else dict(json.loads(ran.stdout))
