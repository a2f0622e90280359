"""Runs a vendor's agent in the sandbox, with the task's MCP servers behind one door."""

from __future__ import annotations

import posixpath
import tempfile
from functools import partial
from pathlib import Path

from orchestrator.agents.connect import connections, mcp_client
from orchestrator.agents.relay import open_relay
from orchestrator.agents.scripted import run_command
from orchestrator.agents.stage import CannotStart, Stage
from orchestrator.agents.tools import file_tools, mcp_tools, readable_folders, server_name
from orchestrator.agents.vendors.adapter import FILE_SERVER, Adapter, Launch, Setting
from orchestrator.gateway.sse import Json
from orchestrator.units import one_line
from sandboxes.errors import RequestFailed
from sandboxes.process import Command

STATE_FOLDER = "agent-state"
_ASK_TIMEOUT_S = 120


async def run(adapter: Adapter, stage: Stage) -> None:
    assert stage.gateway is not None
    sandbox, task = stage.sandbox, stage.spec.task
    stage.prompter.spell = partial(_spell, adapter, stage)
    async with connections() as stack:
        servers = {
            server_name(name): await mcp_tools(name, await stack.enter_async_context(mcp_client(each, stage)))
            for name, each in stage.mcp_servers.items()
        }
        if stage.spec.agent.has_file_tool:
            servers[FILE_SERVER] = file_tools(stage)
        socket = stage.gateway.socket.with_name("relay")
        await stack.enter_async_context(open_relay(servers, socket))
        port = await sandbox.open_door(socket)
        launch = await adapter.launch(
            _setting(adapter, stage, {name: f"http://127.0.0.1:{port}/{name}" for name in servers})
        )
        await _furnish(stage, launch)
        folders = [f"{sandbox.layout.bundle}/{folder}" for folder in adapter.search_path]
        search_path = ":".join([(sandbox.layout.env | stage.env)["PATH"], *folders])
        # A prompt that starts with a path would be taken for a command of the agent's own.
        heading = "The task:" if task.prompt.lstrip().startswith("/") else None
        prompt = "\n\n".join(filter(None, (heading, task.prompt, task.skills_sentence)))
        await run_command(stage, launch.argv, launch.env | {"PATH": search_path}, prompt)


def _setting(adapter: Adapter, stage: Stage, mcp_urls: dict[str, str]) -> Setting:
    layout, agent, access = stage.sandbox.layout, stage.spec.agent, stage.spec.gateway.agent
    assert access is not None and stage.gateway is not None
    return Setting(
        program=stage.program,
        state=_state(stage),
        temp=layout.temp,
        reach=tuple(folder for folder in readable_folders(stage) if folder != layout.work),
        gateway_url=stage.gateway.url,
        token=stage.token,
        model=access.model,
        effort=agent.effort,
        tools=agent.tools,
        max_output_tokens=access.max_output_tokens,
        context_tokens=agent.context_tokens,
        mcp_urls=mcp_urls,
        ask=partial(_ask, stage),
    )


def _state(stage: Stage) -> str:
    return f"{stage.sandbox.layout.folders[STATE_FOLDER]}/own"


async def _ask(stage: Stage, *arguments: str) -> str:
    command = Command([*stage.program, *arguments], keep_bytes=32 << 20, user=stage.spec.task.agent_user)
    try:
        ran = await stage.sandbox.run(command, _ASK_TIMEOUT_S)
    except RequestFailed as error:
        raise CannotStart(str(error)) from None
    if ran.code != 0:
        raise CannotStart(f"`{' '.join(arguments)}` failed: {one_line(ran.stderr.text[-300:])}")
    return ran.stdout.text


async def _furnish(stage: Stage, launch: Launch) -> None:
    assert stage.gateway is not None
    await stage.sandbox.make_folder(_state(stage))
    with tempfile.TemporaryDirectory(dir=stage.gateway.socket.parent) as folder:
        for name, text in launch.files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        await stage.sandbox.put(Path(folder), _state(stage), owner=stage.spec.task.agent_user)


def _spell(adapter: Adapter, stage: Stage, call: str, arguments: Json) -> tuple[str, Json]:
    if call.endswith(("_file", "_files")) and not call.startswith("mcp__"):
        path = posixpath.join(stage.sandbox.layout.work, str(arguments.get("path", ".")))
        arguments = arguments | {"path": posixpath.normpath(path)}
    return adapter.spell(stage.spec.agent.tools, call, arguments)
