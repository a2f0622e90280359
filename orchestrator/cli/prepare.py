"""`orchestrate prepare`: every build and download that a sweep will need."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from orchestrator.agents.vendors import ADAPTERS
from orchestrator.agents.vendors.bundles import Bundles, CannotFetch, bundle_home, ensure_bundle
from orchestrator.attempt.spec import TrySpec
from orchestrator.cli import preflight
from orchestrator.cli.placement import choose_backends
from orchestrator.cli.terminal import new_console
from orchestrator.config.plan import Cell, load_plan
from orchestrator.errors import BadInput
from orchestrator.scheduler.scratch import open_scratch, private_folder
from orchestrator.units import one_line
from sandboxes.backend import Backend, BackendSpec, Platform
from sandboxes.errors import SandboxError
from sandboxes.registry import new_backend


def run_prepare(file: Path, sandbox: str | None) -> int:
    console = new_console()
    with open_scratch() as scratch:
        plan = load_plan(file, private_folder(scratch, "tasks"), preflight.sandbox_choice(sandbox))
        preflight.check_tasks(plan, scratch)
        # Pods' images go to a registry, so whoever builds them need not reach the cluster.
        chosen = {cell: cell.spec.backend for cell in plan.cells if cell.spec.backend.kind == "kubernetes"}
        chosen |= choose_backends(console, [cell for cell in plan.cells if cell not in chosen], scratch)
        return 0 if asyncio.run(_prepare(console, chosen, scratch)) else 1


async def _prepare(console: Console, chosen: dict[Cell, BackendSpec], scratch: Path) -> bool:
    backends = {spec: new_backend(spec, scratch) for spec in set(chosen.values())}

    bundles, said = Bundles(), set()

    async def prepare_task(name: str) -> bool:
        try:
            for cell, spec in chosen.items():
                if cell.spec.task.name == name:
                    await prepare_cell(cell.spec, backends[spec])
        except (SandboxError, CannotFetch) as error:
            console.print(f"{name}: {one_line(str(error), 700)}", soft_wrap=True)
            return False
        console.print(f"{name}: ready", soft_wrap=True)
        return True

    async def prepare_cell(spec: TrySpec, backend: Backend) -> None:
        for sandbox in spec.task.sandboxes:
            await backend.prepare(sandbox)
        if version := spec.agent.version:
            bundle = await bundles.ensure(
                ADAPTERS[spec.agent.kind], version, await backend.platform(spec.task.sandbox)
            )
            await backend.prepare(replace(spec.task.sandbox, bundle=bundle.folder))
            if bundle.folder not in said:
                said.add(bundle.folder)
                console.print(f"{spec.agent.kind}@{version}: ready, SHA-256 {bundle.sha256}", soft_wrap=True)

    return all(
        await asyncio.gather(*map(prepare_task, dict.fromkeys(cell.spec.task.name for cell in chosen)))
    )


def fetch_agents(console: Console, chosen: dict[Cell, BackendSpec], scratch: Path) -> None:
    """Ahead of a sweep on this machine, so that a wrong version is one message. Raises BadInput."""
    wanted = {(cell.spec.agent.kind, cell.spec.agent.version, spec) for cell, spec in chosen.items()}

    async def platform_of(backend: Backend) -> Platform:
        return await backend.platform(await backend.smallest_sandbox())

    for kind, version, spec in sorted(wanted, key=str):
        if version:
            platform = asyncio.run(platform_of(new_backend(spec, scratch)))
            if not bundle_home(ADAPTERS[kind], version, platform).exists():
                console.print(f"Fetching {kind}@{version}.")
                try:
                    ensure_bundle(ADAPTERS[kind], version, platform)
                except CannotFetch as error:
                    raise BadInput(str(error)) from None
