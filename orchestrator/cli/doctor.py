"""`orchestrate doctor`: whether this machine can run a sweep, and if not, what to do."""

from __future__ import annotations

import asyncio
import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil

from orchestrator.cli.backends import named_backends
from orchestrator.cli.placement import describe_problem
from orchestrator.cli.terminal import new_console
from orchestrator.scheduler.scratch import open_scratch, private_folder
from probes.decoys import plant_decoys
from probes.expectations import Expectations
from probes.run import run_probes
from sandboxes.backend import Backend, Guarantee, Health
from sandboxes.errors import SandboxError
from sandboxes.registry import new_backend

_NOT_FILTERED = (
    "`seal: network-policy` needs the policy in docs/kubernetes.md, and a cluster that enforces it. "
    "Otherwise use `seal: init-container`."
)


def run_doctor(file: Path | None, sandbox: str | None) -> int:
    console, choices = new_console(), named_backends(file, sandbox)
    system = f"{platform.system()} {platform.machine()}"
    console.print(
        f"orchestrate {metadata.version('orchestrate')}, Python {platform.python_version()}, {system}"
    )
    with open_scratch() as scratch:
        memory_gib, disk_gib = psutil.virtual_memory().available >> 30, shutil.disk_usage(scratch).free >> 30
        console.print(f"Free: {memory_gib} GiB of memory, {disk_gib} GiB in {scratch.parent}", soft_wrap=True)
        specs = dict.fromkeys(spec for choice in choices for spec in choice)
        findings = {spec: asyncio.run(_examine(new_backend(spec, scratch), scratch)) for spec in specs}
    for _, words in findings.values():
        console.print(words, soft_wrap=True)
    is_ready = all(any(findings[spec][0] for spec in choice) for choice in choices)
    console.print("Ready." if is_ready else "Not ready: no sandbox works, and no agent runs without one.")
    return 0 if is_ready else 1


async def _examine(backend: Backend, scratch: Path) -> tuple[bool, str]:
    if not (health := await backend.health()).usable:
        return False, describe_problem(backend.name, health)
    try:
        async with backend.open(await backend.smallest_sandbox()) as sandbox, plant_decoys(scratch) as decoys:
            report = await run_probes(sandbox, Expectations(), decoys, private_folder(scratch, backend.name))
            if report.verdict == "held":
                await sandbox.enclosure.confirm_decoy()
    except SandboxError as error:
        return False, f"{backend.name}: {error}"
    if report.verdict != "held":
        fix = _NOT_FILTERED if sandbox.layout.is_filtered else None
        return False, describe_problem(backend.name, Health(False, str(report.first_failure), fix))
    missing = ", ".join(sorted(set(Guarantee) - sandbox.conditions.enforces)) or "nothing"
    return True, f"{backend.name}: works, and all {len(report.probes)} probes held. Not enforced: {missing}"
