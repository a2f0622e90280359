"""`orchestrate clean`: removes what ended runs left behind. A running sweep is not touched."""

from __future__ import annotations

from orchestrator.cli.terminal import new_console
from orchestrator.scheduler.scratch import has_ended, open_scratch, remove_abandoned
from sandboxes.docker import leftovers
from sandboxes.docker.engine import Engine, EngineError


def run_clean(images: bool) -> int:
    console = new_console()
    removed = [f"folder {folder}" for folder in remove_abandoned()]
    with open_scratch() as scratch:
        try:
            engine = Engine(scratch)
            removed += leftovers.remove_sandboxes(engine, has_ended)
            removed += leftovers.remove_images(engine) if images else []
        except EngineError as error:
            console.print(f"Docker was not cleaned: {error}", soft_wrap=True)
    for line in [f"Removed {what}" for what in removed] or ["Nothing to remove."]:
        console.print(line, soft_wrap=True)
    return 0
