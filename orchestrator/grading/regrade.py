"""Grades a stored try again, from its files. No agent is called."""

from __future__ import annotations

import asyncio
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from leakscan.report import Report
from orchestrator.attempt import verdict
from orchestrator.attempt.environment import Means
from orchestrator.attempt.evidence import Evidence
from orchestrator.attempt.host import Host
from orchestrator.attempt.leaks import describe_scan
from orchestrator.attempt.spec import TrySpec
from orchestrator.errors import OrchestratorError
from orchestrator.gateway.meter import Meter, no_journal
from orchestrator.gateway.secrets import read_secrets
from orchestrator.gateway.server import open_gateway
from orchestrator.gateway.settings import Role
from orchestrator.grading.grader import Grade, ReplayVoided, grade_apart
from orchestrator.store.checks import rewards_of
from orchestrator.store.reader import Store
from orchestrator.store.records import Change, Record, Verdict
from orchestrator.units import one_line

_RESTORED = ("files", "services", "collection.json")


class Regrade:
    def __init__(self, spec: TrySpec, host: Host, folder: Path) -> None:
        """What is to be stored ends up in `evidence.folder`."""
        self._spec, self._host, self._folder = spec, host, folder
        self.evidence = Evidence(
            folder / "out", spec, host.scanner, read_secrets(spec.providers, host.environ)
        )

    async def run(self, store: Store, record: Record, grader_hash: str) -> Change:
        """If it fails, or is cancelled, the try stays as it was, and only what was spent is added."""
        spec, before = self._spec, Verdict.of(record.outcome)
        others = replace(spec, gateway=replace(spec.gateway, agent=None))
        async with self._host.providers(others, spec.task.new_prompter()) as providers:
            meter = Meter(others.gateway, providers, self.evidence.folder, no_journal)
            after, failure = before, None
            try:
                await asyncio.to_thread(self._restore, store, record)
                after = _with_rulings(await self._grade(meter), before)
            except ReplayVoided as error:
                after = Verdict(status="void", reason=str(verdict.explain(error, has_acted=True)))
            except asyncio.CancelledError:
                failure = "it was interrupted"
            except Exception as error:
                failure = str(
                    error if isinstance(error, OrchestratorError) else verdict.explain(error, has_acted=True)
                )
        failure = await self._seal(meter) or failure
        if failure:
            return Change(
                after=before, spent=meter.totals, failure=one_line(self.evidence.leaks.mask(failure), 700)
            )
        return Change(after=after, spent=meter.totals, grader_hash=grader_hash)

    def _restore(self, store: Store, record: Record) -> None:
        folder = self.evidence.folder
        for name, digest in record.files.items():
            if name.partition("/")[0] in _RESTORED:
                try:
                    data = store.read(f"{record.start.path}/{name}")
                except FileNotFoundError:
                    data = None
                if data is None or hashlib.sha256(data).hexdigest() != digest or ".." in name.split("/"):
                    raise OrchestratorError(f"{name} is not as it was stored")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        for service in self._spec.task.services:
            (folder / "services" / service.name / "record").mkdir(parents=True, exist_ok=True)
        self.evidence.restore_collection()

    async def _grade(self, meter: Meter) -> Grade:
        spec, environ = self._spec, self._host.environ
        granted = {name: environ[name] for name in spec.task_variables if name in environ}
        async with open_gateway(meter, self._folder / "gateway") as gateway:
            try:
                return await grade_apart(
                    Means(spec, self._host.backend(spec.backend), gateway, self.evidence, granted)
                )
            finally:
                gateway.dismiss(*Role)
                await gateway.drain()
                verdict.check_halt(meter.halt, has_acted=True)

    async def _seal(self, meter: Meter) -> str | None:
        for place in (self.evidence.folder / name for name in _RESTORED):
            shutil.rmtree(place, ignore_errors=True)
            place.unlink(missing_ok=True)
        self.evidence.leaks.report = report = Report.under(self._spec.scan)
        await self.evidence.seal(meter)
        return describe_scan(report) if report.leaks else None


def _with_rulings(grade: Grade, before: Verdict) -> Verdict:
    """A ruling stands for as long as its check exists."""
    ruled = {each.name: each for each in before.checks if each.by == "ruling"}
    checks = [
        each.model_copy(update={"passed": ruled[each.name].passed, "by": "ruling"})
        if each.name in ruled
        else each
        for each in grade.checks
    ]
    rewards = grade.rewards | (rewards_of(checks) if checks else {})
    return Verdict(
        status="counted", settled=True, rewards=rewards, checks=checks, checks_left_out=grade.left_out
    )
