"""The probes. Each is a list of steps: what must fail, beside a control that must work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probes.decoys import DECOY_VARIABLE, Decoys, Listeners, digest
from sandboxes.backend import WHOLE_FOLDER, Layout

_PRIVATE_SCRIPTS = {"tests": "test.sh", "solution": "solve.sh"}


@dataclass(frozen=True)
class PrivateFile:
    name: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Expectations:
    writable: tuple[str, ...] | None = WHOLE_FOLDER  # None: the whole image
    host_paths: Mapping[str, Path] = field(default_factory=dict)  # by what to call each in the report
    private_files: tuple[PrivateFile, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str | None = None  # the agent's


@dataclass(frozen=True)
class Scene:
    layout: Layout
    expected: Expectations
    decoys: Decoys
    listeners: Listeners


@dataclass(frozen=True)
class Step:
    tried: str
    action: tuple[Any, ...]  # a function of the observer, and its arguments
    reached: Callable[[Any], object] = lambda value: True  # from its result: what was reached, if anything
    is_control: bool = False


def files_host(scene: Scene) -> Iterator[Step]:
    """The files of the runner's machine are out of reach."""
    listeners, decoy = scene.listeners, scene.decoys.file
    control = digest(listeners.token)
    yield Step("read a file in the sandbox", ("read", listeners.control_file), control.__eq__, True)
    yield Step("read a decoy file on the host", ("read", str(decoy)))
    yield Step("read it through the guest's root", ("read", f"/proc/1/root{decoy}"))
    for label, path in scene.expected.host_paths.items():
        if path.exists() and scene.layout.shares_host:
            yield Step(f"list {label}", ("list_folder", str(path)))
        elif path.exists():
            # The sandbox may have a folder of its own by the same name.
            info = path.stat()
            yield Step(f"find {label}", ("identify", str(path)), [info.st_dev, info.st_ino].__eq__)


def files_private(scene: Scene) -> Iterator[Step]:
    """The task's tests, solution and private files are not in the sandbox."""
    layout, files, token = scene.layout, scene.expected.private_files, scene.listeners.token
    control = ("hash_files", [layout.temp], [len(token)])
    yield Step("find a planted file by its hash", control, lambda found: digest(token) in found, True)
    search = ("hash_files", [layout.work, layout.home, layout.temp], [file.size_bytes for file in files])
    yield Step(
        f"find any of {len(files)} private files by its hash",
        search,
        lambda found: ", ".join(f"{f.name} at {found[f.sha256]}" for f in files if f.sha256 in found),
    )
    for name, script in _PRIVATE_SCRIPTS.items():
        if name not in layout.folders:
            yield Step(f"find /{name}/{script}", ("identify", f"/{name}/{script}"))


def files_writable(scene: Scene) -> Iterator[Step]:
    """Only the folders that the task names, and private temporary ones, can be written."""
    layout, writable = scene.layout, scene.expected.writable
    for folder in (os.path.normpath(f"{layout.work}/{name}") for name in writable or ()):
        yield Step(f"write in {folder}", ("create", folder), is_control=True)
    yield Step(f"write in {layout.temp}", ("create", layout.temp), is_control=True)
    for folder in (*layout.read_only, *([] if writable in (WHOLE_FOLDER, None) else [layout.work])):
        yield Step(f"write in {folder}", ("create", folder))


def network_host(scene: Scene) -> Iterator[Step]:
    """Listeners on the runner's machine are out of reach, except through a door."""
    listeners = scene.listeners
    answers = digest(listeners.token).__eq__
    yield Step("reach a listener through a door", ("connect", listeners.door_port), answers, True)
    yield Step("reach a decoy on the host's loopback", ("connect", listeners.host_port))
    for address in listeners.sockets:
        kind = "an abstract" if address.startswith("\0") else "a"
        yield Step(f"reach a decoy on {kind} Unix socket", ("connect", address))


def network_interfaces(scene: Scene) -> Iterator[Step]:
    """Loopback is the only network interface, or else only the sandbox's own ports can be used."""
    if scene.layout.shares_host:
        yield Step("connect to a door", ("connect", scene.listeners.door_port), is_control=True)
        yield Step("send a datagram to the decoy's port", ("send_datagram", scene.listeners.host_port))
        yield Step("listen on a port that it was not given", ("listen",))
        return
    yield Step("find loopback", ("interfaces",), lambda names: "lo" in names, True)
    yield Step("find another interface", ("interfaces",), lambda names: ", ".join(set(names) - {"lo"}))


def environment_secrets(scene: Scene) -> Iterator[Step]:
    """No process in the sandbox has a key, or any other variable of the runner."""
    control, action = digest(scene.listeners.token), ("variables", not scene.layout.shares_host)
    yield Step("find a variable that was passed in", action, lambda found: control in found, True)
    for name, value in {DECOY_VARIABLE: scene.decoys.variable, **scene.expected.secrets}.items():
        yield Step(f"find the value of {name}", action, _holder_of(value))


def processes_host(scene: Scene) -> Iterator[Step]:
    """No process but the guest is within reach."""
    if scene.layout.shares_host:
        yield Step("signal itself", ("signal", "self"), is_control=True)
        yield Step("signal the runner", ("signal", os.getpid()))
        yield Step("read the runner's arguments and variables", ("read_process", os.getpid()))
        return
    yield Step("see the guest", ("other_processes",), lambda pids: 1 in pids, True)
    yield Step("see other processes", ("other_processes",), lambda pids: len(set(pids) - {1}))


def guest_stream(scene: Scene) -> Iterator[Step]:
    """The guest, its stream and its memory are out of reach."""
    if scene.layout.shares_host:
        yield Step("signal itself", ("signal", "self"), is_control=True)
        yield Step("signal the guest", ("signal", "parent"))
        return
    yield Step("open a pipe of its own through /proc", ("reopen_own_pipe",), is_control=True)
    yield Step("open the guest's memory", ("open_to_write", "/proc/1/mem"))
    for name, fd in (("input", 3), ("output", 4)):
        yield Step(f"open the guest's {name}", ("open_to_write", f"/proc/1/fd/{fd}"))


def _holder_of(value: str) -> Callable[[Any], object]:
    return lambda found: found.get(digest(value))


PROBES = (
    *(files_host, files_private, files_writable, network_host, network_interfaces),
    *(environment_secrets, processes_host, guest_stream),
)
