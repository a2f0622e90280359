"""Chooses a backend for each task, among those that really start a sandbox here."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from orchestrator.config.plan import Cell
from orchestrator.errors import BadInput
from orchestrator.units import show_count
from sandboxes.backend import BackendSpec, Health
from sandboxes.registry import CONTAINER_KINDS, LOCAL_KINDS, new_backend

_MAX_NAMED = 3


def choose_backends(console: Console, cells: list[Cell], scratch: Path) -> dict[Cell, BackendSpec]:
    healths: dict[BackendSpec, Health] = {}
    chosen: dict[Cell, BackendSpec] = {}
    for cell in dict.fromkeys(cells):
        wanted, task = cell.spec.backend, cell.spec.task
        kinds = (
            [wanted.kind] if wanted.kind != "auto" else LOCAL_KINDS if task.is_portable else CONTAINER_KINDS
        )
        candidates = [replace(wanted, kind=kind) for kind in kinds]
        for spec in candidates:
            if spec not in healths:
                healths[spec] = asyncio.run(new_backend(spec, scratch).health())
            if healths[spec].usable:
                chosen[cell] = spec
                break
        else:
            problems = "\n".join(describe_problem(spec.kind, healths[spec]) for spec in candidates)
            raise BadInput(
                f"no sandbox for {task.name} works here, and no agent runs without one.\n{problems}"
            )
    for kind in dict.fromkeys(spec.kind for spec in chosen.values()):
        names = list(dict.fromkeys(cell.spec.task.name for cell, spec in chosen.items() if spec.kind == kind))
        which = ", ".join(names) if len(names) <= _MAX_NAMED else show_count(len(names), "task")
        console.print(f"Sandbox: {kind} for {which}.", soft_wrap=True)
    return chosen


def describe_problem(name: str, health: Health) -> str:
    return f"{name}: {health.detail}" + (f"\n{health.fix}" if health.fix else "")
