"""What only a container backend can be asked for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    context: Path
    fingerprint: str  # of the context and of all below: equal builds share an image
    dockerfile: str = "Dockerfile"
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    timeout_s: float = 600.0
    platform: str | None = None  # such as linux/arm64; None is the engine's own


Image = str | Build

# The guest's, to act for another user. A command that is not root has none.
GUESTS_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
# In a task's own image: also to install packages, log a user in and serve on a low port.
ROOTS_CAPABILITIES = (*GUESTS_CAPABILITIES, "AUDIT_WRITE", "FSETID", "NET_BIND_SERVICE", "SYS_CHROOT")


@dataclass(frozen=True)
class Volume:
    name: str
    target: str
    is_read_only: bool = False
    takes_images_files: bool = True  # when it is first mounted


@dataclass(frozen=True)
class Container:
    """The image is the environment: it gives the user, variables and working folder, and can be written."""

    user: str | None = None
    workdir: str | None = None
    capabilities: tuple[str, ...] = ()  # beyond ROOTS_CAPABILITIES
    aliases: tuple[str, ...] = ()  # host names that lead to loopback
    volumes: tuple[Volume, ...] = ()
    memory_folders: tuple[str, ...] = ()
    shared_memory_bytes: int | None = None


@dataclass(frozen=True)
class Healthcheck:
    argv: tuple[str, ...]  # empty: none
    interval_s: float = 30.0
    timeout_s: float = 30.0
    retries: int = 3
    start_period_s: float = 0.0


@dataclass(frozen=True)
class Startup:
    """What the image would have run. The guest runs in its place, so the caller starts it."""

    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
