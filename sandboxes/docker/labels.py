"""The labels by which we know our own containers, volumes and images."""

from __future__ import annotations

import socket
from pathlib import Path

OURS = "orchestrate.kind"
MACHINE = "orchestrate.machine"
RUN = "orchestrate.run"


def of_run(scratch: Path) -> dict[str, str]:
    return {OURS: "sandbox", MACHINE: socket.gethostname(), RUN: str(scratch)}
