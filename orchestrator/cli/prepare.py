"""`orchestrate prepare`: every build and download that a sweep will need."""

from __future__ import annotations

import asyncio
from pathlib import Path

from rich.console import Console

from orchestrator.cli import preflight
from orchestrator.cli.placement import choose_backends
from orchestrator.cli.terminal import new_console
from orchestrator.config.plan import Cell, load_plan
from orchestrator.scheduler.scratch import open_scratch, private_folder
from orchestrator.units import one_line
from sandboxes.backend import BackendSpec
from sandboxes.errors import SandboxError
from sandboxes.registry import new_backend


def run_prepare(file: Path, sandbox: str | None) -> int:
    console = new_console()
    with open_scratch() as scratch:
        plan = load_plan(file, private_folder(scratch, "tasks"), preflight.sandbox_choice(sandbox))
        preflight.check_tasks(plan, scratch)
        chosen = choose_backends(console, plan.cells, scratch)
        return 0 if asyncio.run(_prepare(console, chosen, scratch)) else 1


async def _prepare(console: Console, chosen: dict[Cell, BackendSpec], scratch: Path) -> bool:
    backends = {spec: new_backend(spec, scratch) for spec in set(chosen.values())}

    async def prepare_task(name: str) -> bool:
        try:
            for cell, spec in chosen.items():
                for sandbox in cell.spec.task.sandboxes if cell.spec.task.name == name else ():
                    await backends[spec].prepare(sandbox)
        except SandboxError as error:
            console.print(f"{name}: {one_line(str(error), 700)}", soft_wrap=True)
            return False
        console.print(f"{name}: ready", soft_wrap=True)
        return True

    return all(
        await asyncio.gather(*map(prepare_task, dict.fromkeys(cell.spec.task.name for cell in chosen)))
    )
