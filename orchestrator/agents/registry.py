"""The agents by name."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass

from orchestrator.agents import scripted
from orchestrator.agents.builtin import loop
from orchestrator.agents.stage import Stage


@dataclass(frozen=True)
class Agent:
    run: Callable[[Stage], Coroutine[None, None, None]]
    folders: tuple[str, ...] = ()  # that its sandbox needs besides the working folder

    @property
    def sees_solution(self) -> bool:
        return "solution" in self.folders


AGENTS = {
    "builtin": Agent(loop.run),
    "command": Agent(scripted.command),
    "oracle": Agent(scripted.oracle, ("solution", "logs")),
    "nop": Agent(scripted.nop),
}
