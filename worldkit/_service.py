"""A service's three ways out: its record for the grader, files for the agent, and its tools."""

from __future__ import annotations

import functools
import json
import os
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LONGEST_NAME = 100
_recording = threading.Lock()


def record(log: str, /, **fields: object) -> None:
    """Add a line to `$RECORD_DIR/LOG.jsonl`. It is on disk on return, so it outlasts a crash."""
    if not re.fullmatch(r"[\w-]+", log):
        raise ValueError(f"the name of a log must be letters, digits, `-` and `_`, not {log!r}")
    if folder := os.environ.get("RECORD_DIR"):
        line = json.dumps(fields, default=str)
        with _recording, Path(folder, f"{log}.jsonl").open("a", encoding="ascii") as file:
            file.write(line + "\n")


def plain_name(name: str) -> str:
    """Its last part, in the characters that are safe in any folder and any shell."""
    last = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", name)[-1], flags=re.ASCII)
    return last[-_LONGEST_NAME:].lstrip(".-") or "download"


def download(name: str, content: bytes) -> str:
    """Put a file in the agent's working folder, and return its path there. Raises ValueError if refused."""
    name = plain_name(name)
    if url := os.environ.get("DOWNLOAD_URL"):
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{url}/{name}", content, method="PUT")
            ) as got:
                return str(got.read().decode())
        except urllib.error.HTTPError as error:
            raise ValueError(f"{name} could not be saved: {error.read().decode()}") from None
    if folder := os.environ.get("DOWNLOAD_DIR"):  # without a runner: a volume that the agent can only read
        Path(folder, name).write_bytes(content)
        return f"{Path(folder).name}/{name}"
    raise ValueError(f"{name} could not be saved: this service has no `downloads` folder in task.toml")


def serve(*tools: Callable[..., Any]) -> None:
    """Offer functions as MCP tools at /mcp on $PORT, for ever. The agent is told of a ValueError."""
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server, turn = MCPServer("world", log_level="WARNING"), threading.Lock()

    def one_at_a_time(tool: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(tool)
        def use(**arguments: Any) -> Any:
            with turn:  # agents call tools side by side, and a world has one state
                try:
                    return tool(**arguments)
                except ValueError as error:
                    raise ToolError(str(error)) from None

        return use

    for tool in tools:
        server.add_tool(one_at_a_time(tool), structured_output=False)
    host, port = os.environ.get("LISTEN_HOST", "127.0.0.1"), int(os.environ["PORT"])
    server.run("streamable-http", host=host, port=port, stateless_http=True, json_response=True)
