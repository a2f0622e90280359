"""The agents that are one command in the sandbox, or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from orchestrator.agents.stage import LOG_BYTES, AgentFailed, CannotStart, Stage
from orchestrator.attempt.variables import filled
from sandboxes.errors import RequestFailed
from sandboxes.process import Command

SCRIPTS = {"oracle": "solve.sh", "naive": "naive.sh"}  # in the task's solution/


async def command(stage: Stage) -> None:
    await run_command(stage, stage.spec.agent.command, {})


async def solve(stage: Stage) -> None:
    solution, folders = stage.spec.task.solution, stage.sandbox.layout.folders
    assert solution is not None and solution.folder is not None
    await stage.sandbox.put(solution.folder, folders["solution"], owner=stage.spec.task.agent_user)
    for name in ("agent", "artifacts"):
        await stage.sandbox.make_folder(f"{folders['logs']}/{name}")
    env = filled(
        solution.env, stage.granted, {"SOLUTION_DIR": folders["solution"], "LOGS_DIR": folders["logs"]}
    )
    await run_command(stage, solution.argv(f"{folders['solution']}/{SCRIPTS[stage.spec.agent.kind]}"), env)


async def nop(stage: Stage) -> None:
    """Does nothing, and so shows a task's floor."""


async def run_command(stage: Stage, argv: Sequence[str], env: Mapping[str, str], prompt: str = "") -> None:
    task = stage.spec.task
    command = Command(
        argv, {**stage.env, **env}, (prompt or task.prompt).encode(), LOG_BYTES, True, task.agent_user
    )
    try:
        process = stage.sandbox.start(command)
        stage.log = process.stdout
        try:
            code = await process.wait()
        finally:
            process.kill()
    except RequestFailed as error:
        raise CannotStart(str(error)) from None
    if code != 0:
        raise AgentFailed(f"it exited with status {code}")
