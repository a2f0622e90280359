"""A container's settings, and the layout that follows from them. No variable of a try is among them."""

from __future__ import annotations

import posixpath
from typing import Any

from sandboxes import toolkit
from sandboxes.backend import WHOLE_FOLDER, BackendSpec, Layout, SandboxSpec, plain_env
from sandboxes.containers import GUESTS_CAPABILITIES, ROOTS_CAPABILITIES, Healthcheck, Startup
from sandboxes.docker.images import Inspected

Json = dict[str, Any]

WORK, _HOME, _TEMP = "/workspace", "/home/agent", "/tmp"
_AGENT = 1000
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NANOSECONDS = 10**9


def memory_ceiling_bytes(spec: SandboxSpec, backend: BackendSpec) -> int:
    return int(spec.memory_bytes * backend.memory_headroom)


def container_settings(
    spec: SandboxSpec, backend: BackendSpec, image: str, kit_volume: str, group: str
) -> Json:
    """`group` names the container whose loopback and volumes this one has, which may be itself."""
    own, ceiling_bytes = spec.container, memory_ceiling_bytes(spec, backend)
    host: Json = {
        "AutoRemove": True,
        "NetworkMode": f"container:{group}" if spec.beside else "none",
        "IpcMode": "private",
        "CapDrop": ["ALL"],
        "CapAdd": [*ROOTS_CAPABILITIES, *own.capabilities] if own else list(GUESTS_CAPABILITIES),
        "SecurityOpt": ["no-new-privileges"],
        "MemoryReservation": spec.memory_bytes,
        "Memory": ceiling_bytes,
        "MemorySwap": ceiling_bytes,
        "NanoCpus": int(spec.cpus * _NANOSECONDS),
        "PidsLimit": spec.max_processes,
        "Init": False,
        "Runtime": backend.runtime or "",
        "LogConfig": {"Type": "none"},  # or the engine would keep a copy of the whole stream
        "Mounts": [_volume(toolkit.MOUNT, kit_volume, is_read_only=True)],
    }
    if own is None:
        writable = [_HOME, _TEMP, *(f"/{name}" for name in spec.folders)]
        writable += [posixpath.normpath(f"{WORK}/{folder}") for folder in spec.writable]
        options = f"exec,size={spec.storage_bytes},uid={_AGENT},gid={_AGENT},mode=755"
        host |= {"ReadonlyRootfs": True, "Tmpfs": dict.fromkeys(writable, options)}
        host["Mounts"] += [] if spec.writable == WHOLE_FOLDER else [_volume(WORK, "")]
    else:
        host["Mounts"] += [
            _volume(each.target, f"{group}-{each.name}", each.is_read_only, is_seeded=each.takes_images_files)
            for each in own.volumes
        ]
        host["Tmpfs"] = dict.fromkeys(own.memory_folders, "")
        host |= {"ShmSize": own.shared_memory_bytes} if own.shared_memory_bytes else {}
        host |= (
            {} if spec.beside else {"ExtraHosts": [f"{name}:127.0.0.1" for name in ("sandbox", *own.aliases)]}
        )
    return {
        "Image": image,
        # Users are shared between containers, so the process limit is the cgroup's and not the guest's.
        "Entrypoint": toolkit.guest_command(0, spec.storage_bytes if own else 0, spec.silence_s),
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "Hostname": "" if spec.beside else "sandbox",
        "Healthcheck": {"Test": ["NONE"]},
        # The engine closes the guest's input when our connection ends, and the guest then exits.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": host,
    }


def _volume(target: str, name: str, is_read_only: bool = False, is_seeded: bool = False) -> Json:
    mount = {"Type": "volume", "Source": name, "Target": target, "ReadOnly": is_read_only}
    return mount | {"VolumeOptions": {"NoCopy": not is_seeded}}


def layout_of(spec: SandboxSpec, image: Inspected) -> Layout:
    config, own = image.get("Config") or {}, spec.container
    env = {"PATH": _SYSTEM_PATH} | dict(pair.partition("=")[::2] for pair in config.get("Env") or ())
    folders = {name: f"/{name}" for name in spec.folders}
    if own is None:
        env |= plain_env(f"{toolkit.MOUNT}/bin:{env['PATH']}", _HOME, _TEMP)
        read_only = ("/", "/etc", toolkit.MOUNT)
        return Layout(WORK, _HOME, _TEMP, folders, toolkit.PYTHON, env, read_only, f"{_AGENT}:{_AGENT}")
    startup = Startup(
        tuple(config.get("Entrypoint") or ()),
        tuple(config.get("Cmd") or ()),
        _healthcheck(config.get("Healthcheck") or {}),
    )
    work, user = own.workdir or config.get("WorkingDir") or "/", own.user or config.get("User") or "0"
    return Layout(work, "/", _TEMP, folders, toolkit.PYTHON, env, (toolkit.MOUNT,), user, startup)


def _healthcheck(written: Json) -> Healthcheck | None:
    kind, *words = written.get("Test") or ["NONE"]
    if kind == "NONE":
        return None
    interval_s, timeout_s = (written.get(key, 0) / _NANOSECONDS or 30.0 for key in ("Interval", "Timeout"))
    argv = ("/bin/sh", "-c", *words) if kind == "CMD-SHELL" else tuple(words)
    return Healthcheck(
        argv, interval_s, timeout_s, written.get("Retries") or 3, written.get("StartPeriod", 0) / _NANOSECONDS
    )
