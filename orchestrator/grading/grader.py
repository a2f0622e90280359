"""Runs a task's `test.sh` in a fresh sandbox, on a copy of what the agent left."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from pathlib import Path

from orchestrator.attempt.spec import TaskSpec
from orchestrator.attempt.waiting import first_of, watched
from orchestrator.gateway.server import Gateway
from orchestrator.gateway.settings import Role
from orchestrator.grading.rewards import GraderFailed, read_rewards
from orchestrator.units import one_line, show_duration
from sandboxes.backend import Backend, SandboxSpec
from sandboxes.errors import RequestFailed
from sandboxes.process import Command
from sandboxes.sandbox import Sandbox

_MAX_LOG_BYTES = 256 << 20


async def grade(
    task: TaskSpec, backend: Backend, gateway: Gateway, folder: Path, collected: Collection[str]
) -> dict[str, float]:
    """`collected` are the writable folders under `folder`/files. Raises GraderFailed or SandboxLost."""
    room_bytes = task.storage_bytes * (2 * len(task.writable) + 2)
    spec = SandboxSpec(folders=("tests", "logs", "records"), storage_bytes=room_bytes)
    async with backend.open(spec) as sandbox, watched(sandbox, "the grader"):
        try:
            await _furnish(sandbox, task, folder, collected)
            last_words = await _run(sandbox, task, gateway, folder / "grader")
        except RequestFailed as error:
            raise GraderFailed(f"it could not run: {error}") from None
    try:
        return await asyncio.to_thread(read_rewards, folder / "grader/verifier")
    except GraderFailed as error:
        raise GraderFailed(f"{error}; its output ends: {last_words}" if last_words else str(error)) from None


async def _furnish(sandbox: Sandbox, task: TaskSpec, folder: Path, collected: Collection[str]) -> None:
    layout = sandbox.layout
    if task.workspace and "." not in collected:
        await sandbox.put(task.workspace, layout.work, skip=collected)
    await sandbox.put(folder / "files", layout.work)
    await sandbox.put(task.tests.folder, layout.folders["tests"])
    for service in task.services:
        await sandbox.put(
            folder / "services" / service.name / "record", f"{layout.folders['records']}/{service.name}"
        )
    await sandbox.run(Command(["mkdir", f"{layout.folders['logs']}/verifier"]))


async def _run(sandbox: Sandbox, task: TaskSpec, gateway: Gateway, into: Path) -> str:
    folders = sandbox.layout.folders
    env = task.env | task.tests.env
    env |= {"TESTS_DIR": folders["tests"], "LOGS_DIR": folders["logs"], "RECORD_DIR": folders["records"]}
    if Role.GRADER in gateway.meter.callers:
        env |= gateway.environment(Role.GRADER, await sandbox.open_door(gateway.socket))
    stopwatch = gateway.admit(Role.GRADER, task.tests.timeout_s)
    process = sandbox.start(Command(task.tests.argv(f"{folders['tests']}/test.sh"), env, merge_output=True))
    into.mkdir()
    try:
        await first_of(process.wait(), stopwatch.run_out(), gateway.meter.halted.wait())
        has_ended = process.has_ended
        gateway.dismiss(Role.GRADER)
        # First, so that nothing that the grader started can still change the reward.
        await sandbox.stop()
    finally:
        (into / "output.log").write_bytes(process.stdout.data)
    logs = await sandbox.collect(f"{folders['logs']}/verifier", into / "verifier", _MAX_LOG_BYTES)
    if not has_ended:
        raise GraderFailed(f"it did not finish within {show_duration(stopwatch.elapsed_s)}")
    if "." in logs.unread:
        raise GraderFailed(f"its logs could not be collected: {logs.unread['.']}")
    return one_line(process.stdout.text[-200:])
