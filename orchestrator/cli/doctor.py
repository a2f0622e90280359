"""`orchestrate doctor`: whether this machine can run a sweep, and if not, what to do."""

from __future__ import annotations

import asyncio
import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil

from orchestrator.cli.placement import describe_problem
from orchestrator.cli.terminal import new_console
from orchestrator.scheduler.scratch import open_scratch, private_folder
from probes.checks import Expectations
from probes.decoys import plant_decoys
from probes.run import run_probes
from sandboxes.backend import Backend, BackendSpec, Guarantee
from sandboxes.registry import LOCAL_KINDS, new_backend


def run_doctor() -> int:
    console = new_console()
    system = f"{platform.system()} {platform.machine()}"
    console.print(
        f"orchestrate {metadata.version('orchestrate')}, Python {platform.python_version()}, {system}"
    )
    with open_scratch() as scratch:
        memory_gib, disk_gib = psutil.virtual_memory().available >> 30, shutil.disk_usage(scratch).free >> 30
        console.print(f"Free: {memory_gib} GiB of memory, {disk_gib} GiB in {scratch.parent}", soft_wrap=True)
        findings = [
            asyncio.run(_examine(new_backend(BackendSpec(kind), scratch), scratch)) for kind in LOCAL_KINDS
        ]
    for _, words in findings:
        console.print(words, soft_wrap=True)
    is_ready = any(works for works, _ in findings)
    console.print("Ready." if is_ready else "Not ready: no sandbox works, and no agent runs without one.")
    return 0 if is_ready else 1


async def _examine(backend: Backend, scratch: Path) -> tuple[bool, str]:
    if not (health := await backend.health()).usable:
        return False, describe_problem(backend.name, health)
    async with backend.open(await backend.smallest_sandbox()) as sandbox, plant_decoys(scratch) as decoys:
        report = await run_probes(sandbox, Expectations(), decoys, private_folder(scratch, backend.name))
    if report.verdict != "held":
        return False, f"{backend.name}: {report.first_failure}"
    missing = ", ".join(sorted(set(Guarantee) - sandbox.conditions.enforces)) or "nothing"
    return True, f"{backend.name}: works, and all {len(report.probes)} probes held. Not enforced: {missing}"
