"""Runs a task's `test.sh`: in a fresh sandbox on a copy of what the agent left, or in the agent's own."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from orchestrator.attempt.environment import Means
from orchestrator.attempt.group import open_group
from orchestrator.attempt.spec import GroupSpec
from orchestrator.attempt.variables import filled
from orchestrator.attempt.waiting import first_of, watched
from orchestrator.egress.proxy import Egress, open_egress
from orchestrator.gateway.settings import Role
from orchestrator.grading.checks import VERDICTS, Deliverables, settle_checks, take_deliverables
from orchestrator.grading.rewards import (
    REWARD_FILES,
    GraderFailed,
    contradicts_text,
    read_rewards,
    read_small,
)
from orchestrator.store.checks import Check, rewards_of
from orchestrator.units import one_line, show_duration
from sandboxes.errors import RequestFailed
from sandboxes.process import Command
from sandboxes.sandbox import Sandbox

_FOLDERS = ("tests", "logs", "records")
_MAX_LOG_BYTES = 256 << 20
_WATCH_S = 1.2
_VOID = "void.txt"


class RewardForged(Exception):
    pass


class ReplayVoided(Exception):
    """The task's replay step found the try unfair."""


@dataclass(frozen=True)
class Grade:
    rewards: dict[str, float]
    checks: list[Check]
    left_out: int  # questions, for want of readers


async def grade_apart(means: Means) -> Grade:
    """Raises GraderFailed, ReplayVoided, ServiceFailed or SandboxLost."""
    task, evidence = means.spec.task, means.evidence
    logs, booking = evidence.folder / "grader/containers", replace(means.booking, is_probed=False)
    async with (
        open_group(task.grader_group, means.backend, _FOLDERS, logs, booking) as group,
        _grading(means, group.main, task.grader_group) as grading,
    ):
        sandbox, work = group.main, group.main.layout.work
        means.gateway.admit(Role.SERVICE)
        await means.start(group, grading.egress)
        if task.is_portable and task.sandbox.workspace and "." not in evidence.collected:
            await sandbox.put(task.sandbox.workspace, work, skip=evidence.collected)
        for folder in () if task.is_portable else evidence.collected:
            await sandbox.empty(folder)  # or what the agent deleted would still be there
        await sandbox.put(evidence.folder / "files", work if task.is_portable else "/")
        await grading.furnish()
        if task.has_replay:
            await grading.replay()
        await grading.run("test.sh")
        # First, so that nothing that the grader started can still change the reward.
        await sandbox.stop()
        await grading.collect()
    return await grading.grade()


async def grade_shared(means: Means, sandbox: Sandbox, has_survivors: bool) -> Grade:
    """`has_survivors`: processes of the agent still run. Also raises RewardForged."""
    async with _grading(means, sandbox, means.spec.task.group) as grading:
        for path in await sandbox.stamps(*grading.reward_paths):
            raise RewardForged(f"{path} was there before the grader ran")
        await grading.furnish()
        await grading.run("test.sh")
        written = await sandbox.stamps(*grading.reward_paths)
        try:
            await grading.collect()
            if has_survivors and grading.rewards and contradicts_text(grading.logs, grading.rewards):
                raise RewardForged("reward.json and reward.txt disagree, and the agent had left a process")
        finally:
            if has_survivors:
                await _watch(sandbox, grading.reward_paths, written)
    return await grading.grade()


async def _watch(sandbox: Sandbox, paths: Collection[str], written: dict[str, str]) -> None:
    if await sandbox.stamps(*paths) == written:
        # As bait for a process that writes only when it dislikes what it reads.
        baits = {path: '{"reward": 0}' if path.endswith(".json") else "0\n" for path in written}
        for path, bait in baits.items():
            await sandbox.write(path, bait, mode=0o666)
        baited = await sandbox.stamps(*paths)
        # A quick one has already taken it.
        if {path: stamp.partition(":")[2] for path, stamp in baited.items()} == baits:
            await asyncio.sleep(_WATCH_S)
            if await sandbox.stamps(*paths) == baited:
                return
    raise RewardForged("a reward file changed after the grader had ended")


class _Grading:
    def __init__(self, means: Means, sandbox: Sandbox, group: GroupSpec, egress: Egress | None) -> None:
        self._means, self._sandbox, self._group, self.egress = means, sandbox, group, egress
        self._task, self._into = means.spec.task, means.evidence.folder / "grader"
        self._folders = {name: sandbox.layout.folders.get(name, f"/{name}") for name in _FOLDERS}
        self._logs = f"{self._folders['logs']}/verifier"
        self.reward_paths = [
            f"{self._logs}/{name}" for name in (*REWARD_FILES, *[VERDICTS] * bool(self._task.rubric))
        ]
        self.logs = self._into / "verifier"
        self.rewards: dict[str, float] = {}
        self._taken = Deliverables(set(), {}, {})
        self._own: dict[str, str] = {}
        self._failure: str | None = None
        self._last_words = ""

    async def run(self, script: str) -> int | None:
        """Its status, if it ended."""
        means, sandbox, tests, folders = self._means, self._sandbox, self._task.tests, self._folders
        env = filled(self._group.main.env | tests.env, means.granted, self._own)
        stopwatch = means.gateway.admit(Role.GRADER, tests.timeout_s)
        argv = tests.argv(f"{folders['tests']}/{script}")
        process = sandbox.start(Command(argv, env, merge_output=True, user=tests.user))
        self._into.mkdir(exist_ok=True)
        try:
            await first_of(process.wait(), stopwatch.run_out(), means.gateway.meter.halted.wait())
            code = await process.wait() if process.has_ended else None
            if code is None:
                self._failure = f"it did not finish within {show_duration(stopwatch.elapsed_s)}"
        finally:
            process.kill()
            means.gateway.dismiss(Role.GRADER)
            (self._into / ("output.log" if script == "test.sh" else "replay.log")).write_bytes(
                process.stdout.data
            )
        self._last_words = one_line(means.evidence.leaks.mask(process.stdout.text[-2000:])[-200:])
        return code

    async def replay(self) -> None:
        if (code := await self.run("replay.sh")) != 0:
            raise self._failed(f"replay.sh failed: {self._failure or f'its status was {code}'}")
        if await self._sandbox.stamps(f"{self._logs}/{_VOID}"):
            await self._sandbox.collect(self._logs, self.logs, _MAX_LOG_BYTES)
            raise ReplayVoided(one_line(self._means.evidence.leaks.mask(read_small(self.logs / _VOID))))

    async def collect(self) -> None:
        logs = await self._sandbox.collect(self._logs, self.logs, _MAX_LOG_BYTES)
        if self.egress and self.egress.first_failure:
            # Without its tools, a grader writes a 0 that says nothing of the agent.
            raise GraderFailed(f"its request to {self.egress.first_failure}")
        if self._failure:
            raise GraderFailed(self._failure)
        if "." in logs.unread:
            raise GraderFailed(f"its logs could not be collected: {logs.unread['.']}")
        rubric, has_readers = self._task.rubric, bool(self._means.spec.gateway.readers)
        has_checks = rubric is not None and (has_readers or len(rubric.questions) < len(rubric.checks))
        if rubric and has_checks:
            self._taken = await take_deliverables(self._means, self._sandbox, rubric)
        try:
            if not has_checks or any((self.logs / name).exists() for name in REWARD_FILES):
                self.rewards = await asyncio.to_thread(read_rewards, self.logs)
        except GraderFailed as error:
            raise self._failed(str(error)) from None

    async def grade(self) -> Grade:
        """It needs no sandbox any more."""
        if (rubric := self._task.rubric) is None:
            return Grade(self.rewards, [], 0)
        try:
            checks = await settle_checks(self._means, rubric, self._taken, self.logs)
        except GraderFailed as error:
            raise self._failed(str(error)) from None
        return Grade(
            self.rewards | (rewards_of(checks) if checks else {}), checks, len(rubric.checks) - len(checks)
        )

    def _failed(self, words: str) -> GraderFailed:
        return GraderFailed(words + (f"; its output ends: {self._last_words}" if self._last_words else ""))

    async def furnish(self) -> None:
        sandbox, task, folders = self._sandbox, self._task, self._folders
        if not task.is_portable:
            # Whatever the agent put in these must not pass for the task's.
            stale = [self._logs, *([folders["tests"]] if task.tests.folder else [])]
            for path in (*stale, *([folders["records"]] if task.services else [])):
                await sandbox.remove(path)
        await sandbox.make_folder(self._logs)
        if task.tests.folder:
            await sandbox.make_folder(folders["tests"], 0o777 if task.tests.user else 0o755)
            await sandbox.put(task.tests.folder, folders["tests"], owner=task.tests.user)
        for name in (service.name for service in task.services):
            record = self._means.evidence.folder / "services" / name / "record"
            await sandbox.put(record, os.path.join(folders["records"], name))
        if self.egress:
            await self.egress.note_local_names(sandbox)
        self._own = {
            "TESTS_DIR": folders["tests"],
            "LOGS_DIR": folders["logs"],
            "RECORD_DIR": folders["records"],
        }
        self._own |= await self._means.model_env(Role.GRADER, sandbox) | (
            self.egress.env if self.egress else {}
        )


@asynccontextmanager
async def _grading(means: Means, sandbox: Sandbox, group: GroupSpec) -> AsyncIterator[_Grading]:
    async with watched(sandbox, "the grader"), AsyncExitStack() as stack:
        egress = None
        if reach := means.spec.task.network.grader:
            log = means.evidence.folder / "grader/egress.jsonl"
            opening = open_egress(sandbox, means.socket("grader-egress"), log)
            egress = await stack.enter_async_context(opening)
            egress.enter("grader", reach)
        try:
            yield _Grading(means, sandbox, group, egress)
        except RequestFailed as error:
            raise GraderFailed(f"it could not run: {error}") from None
