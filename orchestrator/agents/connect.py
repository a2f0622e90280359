"""Clients that go from the runner to a door's far side."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import httpx2

from orchestrator.agents.stage import Door

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import Tool

_MAX_EVENT_BYTES = 32 << 20
_MAX_TOOL_PAGES = 100


def http_client(door: Door) -> httpx2.AsyncClient:
    # Whatever host a request or a redirect names, it goes to this socket. The time cap is the timeout.
    transport = httpx2.AsyncHTTPTransport(uds=str(door.socket), verify=False)
    return httpx2.AsyncClient(transport=transport, trust_env=False, timeout=None)


@asynccontextmanager
async def mcp_client(door: Door) -> AsyncIterator[Client]:
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with http_client(door) as http:
        transport = streamable_http_client(door.url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES)
        async with Client(transport) as client:
            yield client


async def list_tools(client: Client) -> list[Tool]:
    tools, cursor = [], None
    for _ in range(_MAX_TOOL_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if (cursor := page.next_cursor) is None:
            break
    return tools


def innermost(error: BaseException) -> BaseException:
    """The MCP client's task groups wrap whatever passes through them."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
