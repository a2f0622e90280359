"""A try's folder: what is collected into it, and the scan that it must pass before it is stored."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from leakscan.match import Needle
from leakscan.report import Report, Unread
from orchestrator.attempt.scanning import Scanner
from orchestrator.attempt.spec import TaskSpec
from orchestrator.gateway.ledger import ledger_text
from orchestrator.gateway.meter import Meter
from orchestrator.gateway.secrets import Redactor
from orchestrator.gateway.settings import Role
from orchestrator.gateway.transcript import transcript_name
from orchestrator.units import one_line
from sandboxes.errors import GuestLost
from sandboxes.sandbox import Sandbox

_AGENTS_OWN = ("files", "collection.json", "agent.log", transcript_name(Role.AGENT))


class Evidence:
    def __init__(self, folder: Path, task: TaskSpec, scanner: Scanner, secrets: Mapping[str, str]) -> None:
        self.folder, self._task, self._scanner = folder, task, scanner
        self.collected: list[str] = []  # the writable folders that came out
        self.canaries: dict[str, str] = {}  # by what holds each
        self.report: Report | None = None
        self.redactor = Redactor(secrets)
        self._keys = [Needle("key", name, value) for name, value in secrets.items()]
        self._unread: list[Unread] = []
        (folder / "files").mkdir(parents=True)

    def write_json(self, name: str, value: object) -> None:
        (self.folder / name).write_text(self.redactor.text(json.dumps(value, indent=1)) + "\n")

    async def collect(self, sandbox: Sandbox) -> None:
        listing: dict[str, dict[str, str]] = {"links": {}, "dropped": {}, "unread": {}}
        for name in self._task.writable:
            into = self.folder / "files" / name
            try:
                source = os.path.normpath(f"{sandbox.layout.work}/{name}")
                collected = await sandbox.collect(source, into, 2 * self._task.storage_bytes)
            except GuestLost:
                # Which half an agent leaves must not be its choice.
                shutil.rmtree(into)
                (self.folder / "files").mkdir(exist_ok=True)
                raise
            self.collected.append(name)
            for kind, entries in dataclasses.asdict(collected).items():
                listing[kind] |= {os.path.normpath(f"{name}/{path}"): note for path, note in entries.items()}
        self._unread = [Unread(f"files/{path}", (), why) for path, why in listing["unread"].items()]
        (self.folder / "collection.json").write_text(json.dumps(listing, indent=1) + "\n")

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
