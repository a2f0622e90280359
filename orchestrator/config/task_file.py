"""The schema of `task.toml`: the Harbor keys that a portable task can use, and our additions."""

from __future__ import annotations

import difflib
import re
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from orchestrator.config.values import (
    Argv,
    CapsSection,
    Count,
    Duration,
    InnerPath,
    Name,
    Section,
    Text,
    Tools,
    Variable,
    Word,
)


def _without_reference(value: str) -> str:
    """Harbor fills `${NAME}` from the operator's environment, which would let a task ask for their keys."""
    if (match := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value, re.DOTALL)) is None:
        return value
    if match[2] is None:
        raise ValueError(
            f"a task cannot read {match[1]} from your environment. Write the value, or a default"
        )
    return match[2]


def _service_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,31}", value, re.ASCII):
        raise ValueError(f"{value!r} must be up to 32 ASCII letters, digits, `-` and `_`")
    return value


def _url_path(value: str) -> str:
    if not re.fullmatch(r"/[\w./~-]*", value, re.ASCII):
        raise ValueError(f'{value!r} must be a path, such as "/mcp"')
    return value


Env = dict[Variable, Annotated[Text, AfterValidator(_without_reference)]]
TimeoutS = Annotated[float, Field(gt=0, le=10**9)]


class ServiceSection(Section):
    name: Annotated[str, AfterValidator(_service_name)]
    command: Argv
    folder: InnerPath | None = None
    mcp: Annotated[str, AfterValidator(_url_path)] | None = None
    start_timeout: Duration = 60.0


class SetupSection(Section):
    workspace: InnerPath | None = None
    writable: list[InnerPath] = ["."]
    private: list[InnerPath] = []
    canaries: list[Annotated[Name, Field(min_length=12)]] = []
    tools: Tools = ["files", "shell"]
    caps: CapsSection = CapsSection()
    services: list[ServiceSection] = []


class OrchestrateSection(SetupSection):
    setups: dict[Word, SetupSection] = {}


class HarborSection(Section):
    model_config = ConfigDict(extra="ignore")  # as Harbor does


class NetworkSection(HarborSection):
    network_mode: str | None = None


class AgentSection(NetworkSection):
    timeout_sec: TimeoutS | None = None


class VerifierSection(NetworkSection):
    timeout_sec: TimeoutS = 600.0
    env: Env = {}
    environment: Any = None
    collect: Any = None


class SolutionSection(HarborSection):
    env: Env = {}


class EnvironmentSection(NetworkSection):
    allow_internet: bool | None = None
    docker_image: str | None = None
    os: str = "linux"
    storage_mb: Count = 1024
    env: Env = {}
    gpus: Any = None
    tpu: Any = None
    mcp_servers: Any = None
    healthcheck: Any = None
    skills_dir: Any = None


class TaskSection(HarborSection):
    name: Name | None = None


class MetadataSection(HarborSection):
    orchestrate: OrchestrateSection = OrchestrateSection()

    @model_validator(mode="before")
    @classmethod
    def _not_misspelt(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) and "orchestrate" not in table else ():
            if isinstance(table[key], dict) and difflib.get_close_matches(
                key.lower(), ["orchestrate"], 1, 0.8
            ):
                raise ValueError(f"`{key}` would be ignored. Did you mean `orchestrate`?")
        return table


class TaskFile(HarborSection):
    task: TaskSection = TaskSection()
    metadata: MetadataSection = MetadataSection()
    agent: AgentSection = AgentSection()
    verifier: VerifierSection = VerifierSection()
    solution: SolutionSection = SolutionSection()
    environment: EnvironmentSection = EnvironmentSection()
    steps: Any = None
