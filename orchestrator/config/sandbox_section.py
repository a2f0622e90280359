"""The `sandbox` key of a sweep file, and the backend that it asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from orchestrator.attempt.spec import TaskSpec
from orchestrator.config.source import Key, Source, check_choice
from orchestrator.config.values import Section, Word, text_stands_for
from orchestrator.errors import BadInput
from sandboxes.backend import BackendSpec
from sandboxes.errors import Refused
from sandboxes.kubernetes.settings import ClusterSettings, default_settings
from sandboxes.registry import CONTAINER_KINDS, KINDS

SANDBOXES = ("auto", *KINDS)


class SandboxSection(Section, ClusterSettings):
    kind: Annotated[str, AfterValidator(lambda kind: check_choice(kind, SANDBOXES))]
    runtime: Word | None = None
    memory_headroom: Annotated[float, Field(ge=1, le=100)] | None = None
    toolkit_base: Annotated[str, Field(pattern=r"^\S+$")] | None = None


Sandbox = Annotated[SandboxSection, text_stands_for("kind")]


def backend_of(section: SandboxSection, image: str | None = None) -> BackendSpec:
    of_cluster = set(ClusterSettings.model_fields)
    written: dict[str, Any] = section.model_dump(exclude=of_cluster) | {"image": image}
    own = {name: getattr(section, name) for name in section.model_fields_set & of_cluster}
    if own or section.kind == "kubernetes":
        try:
            written["cluster"] = default_settings().model_copy(update=own)
        except Refused as error:
            raise BadInput(str(error)) from None
    return BackendSpec(**{name: value for name, value in written.items() if value is not None})


def backend_for(
    task: TaskSpec, section: SandboxSection, image: str | None, source: Source, key: Key
) -> BackendSpec:
    backend = backend_of(section, image)
    if backend.kind == "kubernetes" and backend.runtime:
        if not (backend.cluster and backend.cluster.runtime_class):
            raise source.error((*key, "runtime"), "is Docker's. For pods, also give a `runtime_class`")
        return backend
    if not task.is_portable and backend.kind not in ("auto", *CONTAINER_KINDS):
        message = f"{task.name} needs its own image, so it cannot run on {backend.kind}. Use docker or auto"
        raise source.error(key, message)
    if backend.runtime not in (None, "runc", "crun") and len(task.group.containers) > 1:
        message = f"{task.name} has sidecars, which cannot share its loopback under {backend.runtime}"
        raise source.error((*key, "runtime"), message)
    return replace(backend, kind="docker") if backend.runtime and backend.kind == "auto" else backend
