"""The backends that a command is about, when it runs no task."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from orchestrator.cli.preflight import sandbox_choice
from orchestrator.config.sandbox_section import SandboxSection, backend_of
from orchestrator.config.source import Source
from orchestrator.config.sweep_file import SweepFile
from sandboxes.backend import BackendSpec
from sandboxes.registry import LOCAL_KINDS


def named_backends(file: Path | None, sandbox: str | None) -> list[list[BackendSpec]]:
    """For each choice in the sweep file, the backends that could serve it. `sandbox` replaces its kinds."""
    sections = [SandboxSection(kind="auto")]
    if file:
        sweep = Source(file).parse(SweepFile)
        sections = [entry.sandbox or sweep.sandbox for entry in sweep.models]
    kind = sandbox_choice(sandbox)
    specs = dict.fromkeys(
        backend_of(each.model_copy(update={"kind": kind or each.kind})) for each in sections
    )
    return [
        [replace(spec, kind=each) for each in (LOCAL_KINDS if spec.kind == "auto" else [spec.kind])]
        for spec in specs
    ]
