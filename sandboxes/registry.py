"""The backends by name."""

from __future__ import annotations

import sys
from pathlib import Path

from sandboxes.backend import Backend, BackendSpec

KINDS = ("bubblewrap", "seatbelt", "docker")
CONTAINER_KINDS = ("docker",)
# What this system can run, in the order that `sandbox: auto` tries them.
LOCAL_KINDS = ("seatbelt" if sys.platform == "darwin" else "bubblewrap", *CONTAINER_KINDS)


def new_backend(spec: BackendSpec, scratch: Path) -> Backend:
    """`scratch` is this run's folder. Any user may pass through it."""
    if spec.kind == "docker":
        from sandboxes.docker.backend import Docker

        return Docker(spec, scratch)
    if spec.kind == "seatbelt":
        from sandboxes.seatbelt.backend import Seatbelt

        return Seatbelt(scratch)
    from sandboxes.bubblewrap import Bubblewrap

    return Bubblewrap(scratch)
