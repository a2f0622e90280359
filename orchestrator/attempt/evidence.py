"""A try's folder: what is collected into it, and the scan that it must pass before it is stored."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from leakscan.match import Needle
from leakscan.report import Report, Unread
from orchestrator.attempt.scanning import Scanner
from orchestrator.attempt.spec import MAIN, Artifact, TaskSpec
from orchestrator.gateway.ledger import ledger_text
from orchestrator.gateway.meter import Meter
from orchestrator.gateway.secrets import Redactor
from orchestrator.gateway.settings import Role
from orchestrator.gateway.transcript import transcript_name
from orchestrator.units import one_line
from sandboxes import toolkit
from sandboxes.errors import GuestLost
from sandboxes.sandbox import Sandbox

_AGENTS_OWN = ("files", "collection.json", "agent.log", "egress.jsonl", transcript_name(Role.AGENT))


class Evidence:
    def __init__(self, folder: Path, task: TaskSpec, scanner: Scanner, secrets: Mapping[str, str]) -> None:
        self.folder, self._task, self._scanner = folder, task, scanner
        self.collected: list[str] = []  # the folders that came out
        self.canaries: dict[str, str] = {}  # by what holds each
        self.report: Report | None = None
        self.redactor = Redactor(secrets)
        self._keys = [Needle("key", name, value) for name, value in secrets.items()]
        self._unread: list[Unread] = []
        self._listing: dict[str, dict[str, str]] = {"links": {}, "dropped": {}, "unread": {}}
        self._moves: dict[Path, str] = {}
        (folder / "files").mkdir(parents=True)

    def write_json(self, name: str, value: object) -> None:
        (self.folder / name).write_text(self.redactor.text(json.dumps(value, indent=1)) + "\n")

    async def collect(self, sandboxes: Mapping[str, Sandbox]) -> None:
        """A portable task's writable folders, or else its artifacts, each at its own path under files/."""
        main, files = sandboxes[MAIN], self.folder / "files"
        try:
            if self._task.is_portable:
                for name in self._task.sandbox.writable:
                    await self._take(main, os.path.normpath(f"{main.layout.work}/{name}"), files / name)
                    self.collected.append(name)
            for artifact in sorted(self._task.artifacts, key=lambda each: each.source.count("/")):
                await self._take_artifact(sandboxes[artifact.container], artifact)
        except GuestLost:
            # Which half an agent leaves must not be its choice.
            shutil.rmtree(files)
            files.mkdir()
            self.collected.clear()
            raise
        self._unread = [Unread(f"files/{path}", (), why) for path, why in self._listing["unread"].items()]
        (self.folder / "collection.json").write_text(json.dumps(self._listing, indent=1) + "\n")

    async def _take_artifact(self, sandbox: Sandbox, artifact: Artifact) -> None:
        source = os.path.normpath(os.path.join(sandbox.layout.work, artifact.source))
        place = self.folder / "files" / source.lstrip("/")
        if not await sandbox.stamps(source):
            self._listing["dropped"][source.lstrip("/")] = "it does not exist"
        elif not os.path.lexists(place) and all(p.is_dir() or not os.path.lexists(p) for p in place.parents):
            exclude = (*artifact.exclude, toolkit.MOUNT)
            await self._take(sandbox, os.path.dirname(source), place.parent, place.name, exclude)
            self.collected += [source] if place.is_dir() else []
            self._moves |= {place: artifact.destination} if artifact.destination else {}

    async def _take(
        self,
        sandbox: Sandbox,
        source: str,
        into: Path,
        only: str | None = None,
        exclude: tuple[str, ...] = (),
    ) -> None:
        max_bytes = 2 * self._task.sandbox.storage_bytes
        collected = await sandbox.collect(source, into, max_bytes, only=only, exclude=exclude)
        prefix = into.relative_to(self.folder / "files")
        for kind, entries in dataclasses.asdict(collected).items():
            self._listing[kind] |= {os.path.normpath(prefix / path): note for path, note in entries.items()}

    def _move_to_destinations(self) -> None:
        """Last, since a separate grader needs each artifact at its own path."""
        files = (self.folder / "files").resolve()
        for place, destination in self._moves.items():
            target = files / destination
            if (
                not os.path.lexists(target)
                and not place.is_symlink()
                and target.resolve().is_relative_to(files)
            ):
                with suppress(OSError):  # then it stays at its own path
                    target.parent.mkdir(parents=True, exist_ok=True)
                    place.rename(target)

    async def scan_agents_output(self, meter: Meter) -> Report:
        (self.folder / transcript_name(Role.AGENT)).touch()
        names = [name for name in _AGENTS_OWN if (self.folder / name).exists()]
        needles = [*(Needle("canary", label, value) for label, value in self.canaries.items()), *self._keys]
        report = await self._scanner.scan(self.folder, names, needles, self._task.workspace_hashes)
        report.unread += self._unread
        if Role.AGENT in meter.callers and meter.callers[Role.AGENT].transcript.is_cut:
            report.unread.append(Unread(transcript_name(Role.AGENT), (), "it outgrew its limit"))
        self.report = report
        return report

    async def seal(self, meter: Meter) -> None:
        """Scan what services and graders wrote, which may hold canaries but no key, and write the reports."""
        (self.folder / "ledger.jsonl").write_text(ledger_text(meter.entries), encoding="utf-8")
        self._move_to_destinations()
        if self.report is not None:
            others = sorted(set(os.listdir(self.folder)) - {*_AGENTS_OWN, "ledger.jsonl", "probes.json"})
            of_others = (
                await self._scanner.scan(self.folder, others, self._keys)
                if self._keys and others
                else Report()
            )
            self.report.findings += of_others.findings
            # Listed, and no cause for quarantine: the agent did not write them.
            apart = {"unread_of_others": [dataclasses.asdict(unread) for unread in of_others.unread]}
            self.write_json(
                "scan.json", {"verdict": self.report.verdict} | dataclasses.asdict(self.report) | apart
            )


def describe_scan(report: Report) -> str:
    if report.findings:
        first = report.findings[0]
        what = f"the value of {first.label}" if first.kind == "key" else f"the canary of {first.label}"
        return one_line(f"the scan found {what} in {' > '.join((first.path, *first.inside))}")
    unread = report.unread[0]
    return one_line(f"the scan could not read {' > '.join((unread.path, *unread.inside))}: {unread.reason}")
