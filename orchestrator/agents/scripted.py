"""The agents that are one command in the sandbox, or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from orchestrator.agents.stage import LOG_BYTES, AgentFailed, CannotStart, Stage
from sandboxes.errors import RequestFailed
from sandboxes.process import Command


async def command(stage: Stage) -> None:
    await _run(stage, stage.spec.agent.command, {})


async def oracle(stage: Stage) -> None:
    solution, folders = stage.spec.task.solution, stage.sandbox.layout.folders
    assert solution is not None
    await stage.sandbox.put(solution.folder, folders["solution"])
    env = solution.env | {"SOLUTION_DIR": folders["solution"], "LOGS_DIR": folders["logs"]}
    await stage.sandbox.run(
        Command(["mkdir", *(f"{folders['logs']}/{name}" for name in ("agent", "artifacts"))])
    )
    await _run(stage, solution.argv(f"{folders['solution']}/solve.sh"), env)


async def nop(stage: Stage) -> None:
    """Does nothing, and so shows a task's floor."""


async def _run(stage: Stage, argv: Sequence[str], env: Mapping[str, str]) -> None:
    prompt = stage.spec.task.prompt.encode()
    process = stage.sandbox.start(Command(argv, {**stage.env, **env}, prompt, LOG_BYTES, merge_output=True))
    stage.log = process.stdout
    try:
        code = await process.wait()
    except RequestFailed as error:
        raise CannotStart(str(error)) from None
    if code != 0:
        raise AgentFailed(f"it exited with status {code}")
