"""Finds task folders, checks them, and builds each setup that a sweep asks for."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from orchestrator.attempt.spec import Script, ServiceSpec, TaskSpec
from orchestrator.config.snapshot import Snapshot, Snapshots, fingerprint
from orchestrator.config.source import Key, Source, read_text
from orchestrator.config.sweep_file import STANDARD_SETUP
from orchestrator.config.task_file import SetupSection, TaskFile
from orchestrator.config.values import CapsSection
from orchestrator.errors import BadInput
from orchestrator.rehearsal.script import Play, RehearsalFile
from orchestrator.units import is_plain
from probes.checks import PrivateFile

_OURS = ("metadata", "orchestrate")
_ALWAYS_PRIVATE = ("tests", "solution", "setups", "task.toml", "rehearsal.yaml")
_SCRIPT = re.compile(r"tests/test\.sh|solution/solve\.\w+")
_CANARY_COMMENT = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n\s*)+", re.IGNORECASE)


@dataclass(frozen=True)
class Variant:
    """One setup of a task, with what a plan needs to know of it."""

    spec: TaskSpec
    tools: tuple[str, ...]
    caps: tuple[CapsSection, ...]  # the last one wins
    environment_hash: str
    solution_hash: str | None
    grader_hash: str


def find_task_folders(folder: Path) -> list[Path]:
    def is_task(path: Path) -> bool:
        return (path / "task.toml").exists() or (path / "instruction.md").exists()

    if is_task(folder):
        return [folder]
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and is_task(path))


class Task:
    def __init__(self, folder: Path, snapshots: Snapshots) -> None:
        self.folder, self._snapshots = folder, snapshots
        if not (folder / "task.toml").exists():
            raise BadInput(f"{folder / 'task.toml'}: is missing. Add it; it may be empty")
        self.source = Source(folder / "task.toml")
        self._file = self.source.parse(TaskFile)
        self._refuse_unsupported()
        self.name = self._file.task.name or folder.absolute().name
        if not is_plain(self.name):
            raise BadInput(f"{str(folder)!r}: its name is unprintable. Rename it")
        self._instruction = _CANARY_COMMENT.sub("", read_text(folder / "instruction.md"))
        if not self._instruction.strip():
            raise BadInput(f"{folder / 'instruction.md'}: is empty. Write the agent's prompt in it")
        if not (folder / "tests/test.sh").is_file():
            raise BadInput(f"{folder / 'tests/test.sh'}: is missing. Add the script that grades the task")
        script = folder / "rehearsal.yaml"
        self._plays = Source(script).parse(RehearsalFile).plays if script.exists() else list[Play]()
        self._variants: dict[str, Variant] = {}

    @property
    def setups(self) -> set[str]:
        files = {path.stem for path in self.folder.glob("setups/*.md")}
        return {STANDARD_SETUP, *files, *self._file.metadata.orchestrate.setups}

    @property
    def network_request(self) -> Key | None:
        """The key by which the task asks for a network."""
        for table in ("environment", "agent", "verifier"):
            if getattr(self._file, table).network_mode not in (None, "no-network"):
                return (table, "network_mode")
        environment = self._file.environment
        is_asked = environment.allow_internet and environment.network_mode is None
        return ("environment", "allow_internet") if is_asked else None

    def variant(self, setup: str) -> Variant:
        if setup not in self._variants:
            self._variants[setup] = _Setup(self, self._file, setup).build(
                self._instruction, self._plays, self._snapshots
            )
        return self._variants[setup]

    def _refuse_unsupported(self) -> None:
        file = self._file
        asked: dict[Key, object] = {
            ("steps",): file.steps,
            ("environment", "os"): file.environment.os != "linux",
            ("verifier", "environment"): file.verifier.environment,
            ("verifier", "collect"): file.verifier.collect,
        }
        for name in ("gpus", "tpu", "mcp_servers", "healthcheck", "skills_dir"):
            asked["environment", name] = getattr(file.environment, name)
        for key, value in asked.items():
            if value:
                raise self.source.error(key, "is not supported in a portable task. Remove it")


class _Setup:
    def __init__(self, task: Task, file: TaskFile, name: str) -> None:
        self._task, self._folder, self._file, self._name = task, task.folder, file, name
        ours = file.metadata.orchestrate
        self._own = ours.setups.get(name, SetupSection())
        replaced = {key: getattr(self._own, key) for key in self._own.model_fields_set}
        self._settings = ours.model_copy(update=replaced)

    def build(self, instruction: str, plays: list[Play], snapshots: Snapshots) -> Variant:
        file, folder, settings = self._file, self._folder, self._settings
        addition = folder / "setups" / f"{self._name}.md"
        prompt = f"{instruction.rstrip()}\n\n{read_text(addition)}" if addition.exists() else instruction
        private = [self._existing(path, "private", index) for index, path in enumerate(settings.private)]
        workspace = self._workspace(snapshots, [*private, *(folder / name for name in _ALWAYS_PRIVATE)])
        tests = snapshots.take(folder / "tests")
        solution = snapshots.take(folder / "solution") if (folder / "solution/solve.sh").is_file() else None
        services = list(self._services(snapshots))
        given = frozenset(digest for _, digest in workspace.files.values()) if workspace else frozenset()
        spec = TaskSpec(
            name=self._task.name,
            setup=self._name,
            origin=folder.absolute(),
            prompt=prompt,
            tests=Script(tests.folder, file.verifier.env, file.verifier.timeout_sec),
            solution=Script(solution.folder, file.solution.env) if solution else None,
            workspace=workspace.folder if workspace else None,
            writable=self._writable(workspace),
            env=file.environment.env,
            storage_bytes=file.environment.storage_mb << 20,
            services=tuple(service for service, _ in services),
            private_files=tuple(self._private_files([tests, solution], private, given)),
            workspace_hashes=given,
            canaries=tuple(settings.canaries),
            plays=tuple(play for play in plays if play.setups is None or self._name in play.setups),
        )
        environment: list[object] = [workspace and workspace.fingerprint, spec.writable, spec.env]
        environment.append(spec.storage_bytes)
        environment += [[each.name, each.command, each.mcp_path, content] for each, content in services]
        timeout_s = file.agent.timeout_sec
        return Variant(
            spec,
            tuple(sorted(set(settings.tools))),
            (CapsSection.model_construct(time=timeout_s) if timeout_s else CapsSection(), settings.caps),
            fingerprint(environment),
            fingerprint([solution.fingerprint, file.solution.env]) if solution else None,
            fingerprint([tests.fingerprint, file.verifier.env]),
        )

    def _error(self, message: str, *key: str | int) -> BadInput:
        table = (*_OURS, "setups", self._name) if key[0] in self._own.model_fields_set else _OURS
        return self._task.source.error((*table, *key), message)

    def _existing(self, path: str, *key: str | int, is_folder: bool = False) -> Path:
        place = self._folder / path
        if not (place.is_dir() if is_folder else place.exists()):
            raise self._error(
                f"there is no {'folder ' if is_folder else ''}{place}. Check the spelling", *key
            )
        if not place.resolve().is_relative_to(self._folder.resolve()):
            raise self._error(f"{place} is a link out of the task. Put a copy in its place", *key)
        return place

    def _workspace(self, snapshots: Snapshots, private: list[Path]) -> Snapshot | None:
        if self._settings.workspace is None:
            if self._file.environment.docker_image or any(self._folder.glob("environment/*")):
                fix = 'Name the folder to copy into the sandbox, as in workspace = "environment/workspace"'
                raise self._error(f"is missing, and only portable tasks are supported. {fix}", "workspace")
            return None
        workspace = self._existing(self._settings.workspace, "workspace", is_folder=True)
        for path in private:
            if workspace.resolve().is_relative_to(path.resolve()):
                raise self._error(f"lies in {path}, which is private. Move it", "workspace")
        return snapshots.take(workspace, private)

    def _writable(self, workspace: Snapshot | None) -> tuple[str, ...]:
        paths = [PurePosixPath(path) for path in self._settings.writable]
        for index, path in enumerate(paths):
            for step in map(str, (path, *path.parents)):
                place = workspace and workspace.folder / step
                if place and (place.is_symlink() or place.is_file()):
                    raise self._error(f"{step} is not a folder. List only folders", "writable", index)
        return tuple(sorted({str(path) for path in paths if not set(path.parents) & set(paths)}))

    def _services(self, snapshots: Snapshots) -> Iterator[tuple[ServiceSpec, str | None]]:
        services = self._settings.services
        for index, each in enumerate(services):
            if each.name in (earlier.name for earlier in services[:index]):
                raise self._error(f"{each.name} is used twice. Rename one", "services", index, "name")
            files = None
            if each.folder is not None:
                files = snapshots.take(
                    self._existing(each.folder, "services", index, "folder", is_folder=True)
                )
            folder = files.folder if files else None
            spec = ServiceSpec(each.name, tuple(each.command), folder, each.mcp, each.start_timeout)
            yield spec, files.fingerprint if files else None

    def _private_files(
        self, scripts: list[Snapshot | None], private: list[Path], given: frozenset[str]
    ) -> Iterator[PrivateFile]:
        found = {
            f"{snapshot.origin.name}/{path}": facts
            for snapshot in filter(None, scripts)
            for path, facts in snapshot.files.items()
        }
        # Graders and solutions often keep their own copy of an input.
        found = {
            name: facts for name, facts in found.items() if facts[1] not in given or _SCRIPT.fullmatch(name)
        }
        for path in (path for root in private for path in (root, *root.rglob("*")) if path.is_file()):
            with path.open("rb") as file:
                facts = (path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
            found[str(path.relative_to(self._folder))] = facts
        for name, (size_bytes, digest) in found.items():
            if size_bytes:
                yield PrivateFile(name, size_bytes, digest)
