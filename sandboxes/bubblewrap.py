"""The bubblewrap backend: Linux namespaces, the host's system programs and nothing else of the host."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from sandboxes import bubblewrap_advice as advice
from sandboxes import toolkit
from sandboxes.backend import (
    BUNDLE_MOUNT,
    WHOLE_FOLDER,
    Backend,
    Conditions,
    Guarantee,
    Health,
    Layout,
    SandboxSpec,
    plain_env,
)
from sandboxes.errors import SandboxError
from sandboxes.local_guest import LocalGuest, spawn_guest
from sandboxes.process import Command
from sandboxes.sandbox import Sandbox

_NOBODY = 65534
_WORK, _HOME, _TEMP = "/workspace", "/home/agent", "/tmp"
# Not /usr/local, /usr/src or /opt: people keep their own things there.
_SYSTEM = (
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
)


class Bubblewrap(Backend):
    name = "bubblewrap"
    enforces = frozenset(Guarantee) - {Guarantee.MEMORY_LIMIT, Guarantee.CPU_LIMIT}

    def __init__(self, scratch: Path) -> None:
        """`scratch` is a folder that any user may pass through, for read-only workspaces."""
        self._scratch = scratch
        self._toolkit: Path | None = None
        self._preparing = asyncio.Lock()
        self._copies: dict[tuple[Path | None, tuple[str, ...]], asyncio.Task[Path]] = {}

    async def health(self) -> Health:
        if problem := advice.missing_prerequisite():
            return problem
        try:
            async with self.open(SandboxSpec()) as sandbox:
                ran = await sandbox.run(Command(["bash", "-c", "python3 -c ''"]), timeout_s=60)
        except SandboxError as error:
            return Health(False, str(error), advice.fix_for(str(error)))
        if ran.code != 0:
            return Health(False, f"bash and python3 do not run in the sandbox: {ran.stderr.text.strip()}")
        return Health(True, "a sandbox started and ran a command")

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        async with self._preparing:
            self._toolkit = self._toolkit or await asyncio.to_thread(toolkit.ensure_toolkit)
        async with AsyncExitStack() as stack:
            options = self.isolation() + _system_mounts(self._toolkit)
            options += ["--ro-bind", str(spec.bundle), BUNDLE_MOUNT] if spec.bundle else []
            if spec.writable != WHOLE_FOLDER:
                options += ["--ro-bind", str(await self._read_only_copy(spec)), _WORK]
            sandbox = await _start(options + _writable_mounts(spec), spec)
            stack.push_async_callback(sandbox.close)
            await sandbox.greet()
            for folder in spec.writable:
                if spec.workspace is not None and (spec.workspace / folder).is_dir():
                    await sandbox.put(spec.workspace / folder, os.path.normpath(f"{_WORK}/{folder}"))
            yield sandbox

    async def _read_only_copy(self, spec: SandboxSpec) -> Path:
        """One serves every sandbox, and goes with the scratch folder."""
        if (key := (spec.workspace, spec.writable)) not in self._copies:
            parent = Path(tempfile.mkdtemp(dir=self._scratch, prefix="workspace-"))
            self._copies[key] = asyncio.create_task(asyncio.to_thread(_stage, spec, parent))
        try:
            return await asyncio.shield(self._copies[key])
        except OSError as error:  # a full disk, for one, which the next sandbox may not meet
            self._copies.pop(key, None)
            raise SandboxError(f"the workspace could not be copied: {str(error)[:300]}") from None

    def isolation(self) -> list[str]:
        return [
            *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
            *("--unshare-cgroup-try", "--disable-userns", "--uid", "1000", "--gid", "1000"),
            *("--cap-drop", "ALL", "--hostname", "sandbox", "--clearenv"),
            *("--new-session", "--as-pid-1", "--die-with-parent"),
        ]


def _system_mounts(kit: Path) -> list[str]:
    options = ["--proc", "/proc", "--dev", "/dev", "--ro-bind", str(kit), toolkit.MOUNT]
    for path in _SYSTEM:
        if os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            options += ["--ro-bind", path, path]
    for name in ("passwd", "group", "hosts"):
        options += ["--symlink", f"{toolkit.MOUNT}/etc/{name}", f"/etc/{name}"]
    return options


def _writable_mounts(spec: SandboxSpec) -> list[str]:
    # In memory: each has a size limit, and none outlives the sandbox, however that ends.
    folders = [_HOME, _TEMP, "/dev/shm", *(f"/{name}" for name in spec.folders)]
    folders += [os.path.normpath(f"{_WORK}/{folder}") for folder in spec.writable]
    options = [option for path in folders for option in ("--size", str(spec.storage_bytes), "--tmpfs", path)]
    return [*options, "--remount-ro", "/dev", "--remount-ro", "/"]


def _stage(spec: SandboxSpec, parent: Path) -> Path:
    """A copy of the workspace to mount read-only, with a mount point for each writable folder."""
    stage = parent / "files"
    if spec.workspace is not None:
        shutil.copytree(spec.workspace, stage, symlinks=True)
    for folder in (".", *spec.writable):
        (stage / folder).mkdir(parents=True, exist_ok=True)
    if _needs_another_user():
        for path in (parent, *parent.rglob("*")):
            os.lchown(path, _NOBODY, _NOBODY)
    return stage


def _needs_another_user() -> bool:
    # Mapped to root, a sandbox would own the host's device nodes and be exempt from the process limit.
    return os.geteuid() == 0


async def _start(options: list[str], spec: SandboxSpec) -> Sandbox:
    argv = [shutil.which("bwrap") or "bwrap", *options, "--"]
    argv += toolkit.guest_command(spec.max_processes, 0, spec.silence_s)
    if _needs_another_user():
        setpriv = shutil.which("setpriv") or "setpriv"
        argv = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *argv]
    reader, writer, process = await spawn_guest(argv)
    layout = Layout(
        work=_WORK,
        home=_HOME,
        temp=_TEMP,
        folders={name: f"/{name}" for name in spec.folders},
        python=toolkit.PYTHON,
        env=plain_env(f"{toolkit.MOUNT}/bin:/usr/bin:/bin:/usr/sbin:/sbin", _HOME, _TEMP),
        read_only=("/", "/etc", "/usr/bin", toolkit.MOUNT),
    )
    return Sandbox(reader, writer, layout, Conditions(Bubblewrap.enforces), LocalGuest(process))
