"""Copies an image's working folder out, for the rare try whose scan must know what was in it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from orchestrator.attempt.leaks import WorkingFolder
from sandboxes import toolkit
from sandboxes.backend import Backend, SandboxSpec
from sandboxes.errors import SandboxError
from sandboxes.sandbox import Sandbox

_MAX_BYTES = 2 << 30
# A history may hold the very answer, so it excuses nothing.
_LEFT_OUT = (".git", "node_modules", toolkit.MOUNT)


async def copy_working_folder(
    backend: Backend, spec: SandboxSpec, agents: Sandbox | None, into: Path
) -> WorkingFolder | None:
    """As the image has it, and as the agent left it. None if the first cannot be had whole."""
    before, after = into / "before", into / "after"
    try:
        async with backend.open(spec) as fresh:
            if not await _copy(fresh, before):
                return None
    except SandboxError:
        return None
    if agents:
        with suppress(SandboxError):  # its grading will meet the same fault, and say whose it is
            await _copy(agents, after)
    return WorkingFolder(before, (after,) if after.exists() else ())


async def _copy(sandbox: Sandbox, into: Path) -> bool:
    work = sandbox.layout.work
    system = ("proc", "sys", "dev") if work == "/" else ()
    return "." not in (await sandbox.collect(work, into, _MAX_BYTES, exclude=(*_LEFT_OUT, *system))).unread
