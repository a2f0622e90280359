"""The tools that the built-in agent offers. A tool's failure is a result for the model to read."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import TYPE_CHECKING

from orchestrator.agents.connect import innermost, list_tools
from orchestrator.agents.stage import Stage
from orchestrator.gateway.sse import Json
from sandboxes.errors import RequestFailed
from sandboxes.process import Command

if TYPE_CHECKING:
    from mcp import Client

_FILE_PROGRAM = resources.files(__package__).joinpath("file_tools.py").read_text()
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"'
_SHELL_TIMEOUT_S = 600
_SHELL_OUTPUT_BYTES = 100_000
_MAX_NAME = 64  # OpenAI's limit
_TYPES = {str: "string", int: "integer"}
# name: (description, required arguments, optional arguments)
_FILE_TOOLS: dict[str, tuple[str, dict[str, type], dict[str, type]]] = {
    "list_files": ("List a folder and all below it. The default is the working folder.", {}, {"path": str}),
    "read_file": (
        "Read a text file or an image. `offset` counts characters.",
        {"path": str},
        {"offset": int},
    ),
    "write_file": ("Create or replace a text file.", {"path": str, "content": str}, {}),
    "edit_file": ("Replace the one occurrence of `old` by `new`.", {"path": str, "old": str, "new": str}, {}),
}
_SHELL = (
    f"Run a bash command in the working folder. It is ended after `timeout_s`, {_SHELL_TIMEOUT_S} by default."
)


@dataclass(frozen=True)
class Image:
    media_type: str
    data: str  # base64

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


@dataclass(frozen=True)
class Result:
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Json
    run: Callable[[Json], Awaitable[Result]]


def sandbox_tools(stage: Stage) -> list[Tool]:
    tools = []
    if "files" in stage.spec.agent.tools:
        tools += [
            _checked(name, *how, partial(_use_file_tool, stage, name)) for name, how in _FILE_TOOLS.items()
        ]
    if "shell" in stage.spec.agent.tools:
        tools.append(
            _checked("shell", _SHELL, {"command": str}, {"timeout_s": int}, partial(_use_shell, stage))
        )
    return tools


async def mcp_tools(server: str, client: Client) -> list[Tool]:
    return [
        Tool(
            _legal_name(f"mcp__{server}__{tool.name}"),
            tool.description or "",
            tool.input_schema,
            partial(_use_mcp_tool, client, tool.name),
        )
        for tool in await list_tools(client)
    ]


def _legal_name(name: str) -> str:
    legal = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    if legal == name and len(name) <= _MAX_NAME:
        return name
    return f"{legal[: _MAX_NAME - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _checked(
    name: str,
    description: str,
    required: dict[str, type],
    optional: dict[str, type],
    use: Callable[[Json], Awaitable[Result]],
) -> Tool:
    kinds = required | optional
    properties = {key: {"type": _TYPES[kind]} for key, kind in kinds.items()}

    async def run(arguments: Json) -> Result:
        given = {key: value for key, value in arguments.items() if value is not None}
        if required.keys() - given or any(type(value) is not kinds.get(key) for key, value in given.items()):
            return Result(f"{name} takes {json.dumps(properties)} and needs {list(required)}", is_error=True)
        try:
            return await use(given)
        except RequestFailed as error:
            return Result(str(error), is_error=True)

    return Tool(
        name, description, {"type": "object", "properties": properties, "required": list(required)}, run
    )


async def _use_file_tool(stage: Stage, name: str, arguments: Json) -> Result:
    argv = [*stage.sandbox.layout.python, "-I", "-S", "-c", _FILE_PROGRAM]
    command = Command(
        argv,
        stdin=json.dumps([name, arguments]).encode(),
        keep_bytes=16 << 20,
        user=stage.spec.task.agent_user,
    )
    ran = await stage.sandbox.run(command, _SHELL_TIMEOUT_S)
    try:
        value = json.loads(ran.stdout.data)
        return Result(value) if isinstance(value, str) else Result("[an image]", images=(Image(**value),))
    except (ValueError, TypeError):
        return Result(
            ran.stderr.text[-2000:].strip() or f"{name} ended with status {ran.code}", is_error=True
        )


async def _use_shell(stage: Stage, arguments: Json) -> Result:
    timeout_s = min(max(arguments.get("timeout_s", _SHELL_TIMEOUT_S), 1), 10**6)
    argv = ["sh", "-c", _BASH_OR_SH, arguments["command"]]
    command = Command(argv, stage.env, b"", _SHELL_OUTPUT_BYTES, True, stage.spec.task.agent_user)
    ran = await stage.sandbox.run(command, timeout_s)
    ending = f"[ended after {timeout_s} s]" if ran.code is None else f"[exit status {ran.code}]"
    return Result(f"{ran.stdout.text}\n{ending}".lstrip("\n"), is_error=ran.code != 0)


async def _use_mcp_tool(client: Client, name: str, arguments: Json) -> Result:
    try:
        answer = await client.call_tool(name, arguments)
    except Exception as error:  # a service that has died is noticed by the try, which then ends
        return Result(f"{name} failed: {innermost(error)}", is_error=True)
    texts, images = [], []
    for part in answer.content:
        if part.type == "image":
            images.append(Image(part.mime_type, part.data))
        else:
            texts.append(part.text if part.type == "text" else part.model_dump_json(exclude_none=True))
    if not answer.content and answer.structured_content is not None:
        texts.append(json.dumps(answer.structured_content))
    return Result("\n".join(texts) or "[no text]", bool(answer.is_error), tuple(images))
