"""A provider that can be told to fail, and that keeps its own bill by arithmetic of its own."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from decimal import Decimal

from aiohttp import web

from orchestrator.gateway.prices import Usage
from orchestrator.gateway.wires import WIRES as APIS
from orchestrator.rehearsal.answers import RENDERERS, Said

KEY = "made-up-key-4f9a7c1e5b"
PRICE = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}
ROUTES = {"messages": "/v1/messages", "responses": "/v1/responses", "chat": "/v1/chat/completions"}
WIRES = list(ROUTES)
_COUNT_ROUTES = ("/v1/messages/count_tokens", "/v1/responses/input_tokens")
_OVERLOADED = {
    "messages": {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    "responses": {"type": "error", "code": "server_is_overloaded", "message": "Overloaded"},
    "chat": {"error": {"type": "server_error", "message": "Overloaded"}},
}


@dataclass
class Answer:
    text: str = "ok"
    output: int = 10  # tokens, before the request's limit
    call: str | None = None
    arguments: dict = field(default_factory=dict)
    cached: float = 0.0  # the share of the input that is read from the cache
    written: float = 0.0  # the share of the rest that is written to it
    delay_s: float = 0.0
    has_usage: bool = True


@dataclass
class Status:
    status: int
    error: dict | str = "no"
    headers: dict = field(default_factory=dict)


@dataclass
class Broken:
    how: str = "cut"  # or: reset, ended, error
    error: dict | None = None
    after_s: float = 0.0


@dataclass
class Seen:
    wire: str
    body: dict
    headers: dict
    at: float

    @property
    def limit(self):
        limits = [self.body.get(key) for key in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
        return min(filter(None, limits), default=None)

    @property
    def text(self):
        return json.dumps(self.body)

    @property
    def step(self):
        """How many tool results the conversation holds."""
        return sum(
            self.text.count(mark) for mark in ('"tool_result"', '"function_call_output"', '"role": "tool"')
        )


class MockProvider:
    def __init__(self):
        self.behave = lambda seen: Answer()
        self.can_count, self.count_failures = True, []
        self.bytes_per_token = 4
        self.seen, self.bills, self.broken, self.counts = [], [], 0, 0
        self.url = None
        self._stored = {}

    @property
    def billed(self):
        return sum(self.bills, Decimal(0))

    def script(self, *actions):
        """These in order, and the last from then on."""
        left = list(actions)
        self.behave = lambda seen: left.pop(0) if len(left) > 1 else left[0]

    def base_url(self, wire):
        return self.url + ("" if wire == "messages" else "/v1")

    def input_tokens(self, body):
        parts = [body.get(key) for key in ("system", "instructions", "tools", "messages", "input")]
        return self._tokens(parts) + self._stored.get(body.get("previous_response_id"), 0) + 5

    def _tokens(self, value):
        if isinstance(value, dict):
            if value.get("type") in ("image", "input_image", "image_url", "document", "input_file", "file"):
                return 1500
            return 3 + sum(
                self._tokens(item) for key, item in value.items() if key not in ("type", "cache_control")
            )
        if isinstance(value, list):
            return sum(map(self._tokens, value))
        return len(value.encode(errors="replace")) // self.bytes_per_token if isinstance(value, str) else 0

    async def handle(self, http):
        body = json.loads(await http.content.read())
        if http.path in _COUNT_ROUTES and self.can_count:
            self.counts += 1
            if self.count_failures:
                return web.json_response({}, status=self.count_failures.pop())
            return web.json_response({"input_tokens": self.input_tokens(body)})
        wire = next((name for name, route in ROUTES.items() if route == http.path), None)
        if wire is None:
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        headers = {name.lower(): value for name, value in http.headers.items()}
        self.seen.append(seen := Seen(wire, body, headers, asyncio.get_running_loop().time()))
        action = self.behave(seen)
        if isinstance(action, Status):
            error = {"message": action.error} if isinstance(action.error, str) else action.error
            return web.json_response({"error": error}, status=action.status, headers=action.headers)
        if isinstance(action, Broken):
            return await self._break(http, seen, action)
        said = self._bill(seen, action)
        await asyncio.sleep(action.delay_s)
        rendered = RENDERERS[wire](said)
        if not body.get("stream"):
            return web.json_response(rendered.body | ({} if action.has_usage else {"usage": None}))
        events = rendered.events
        if wire == "chat" and not body.get("stream_options", {}).get("include_usage"):
            events = [event for event in events if b'"usage"' not in event]
        stream = b"".join(events)
        return web.Response(
            body=stream if action.has_usage else stream.replace(b'"usage"', b'"other"'),
            content_type="text/event-stream",
        )

    def _bill(self, seen, answer):
        total = self.input_tokens(seen.body)
        read = int(total * answer.cached)
        written = int((total - read) * answer.written)
        output = min(answer.output, seen.limit or answer.output)
        plain = total - read - written
        self.bills.append(Decimal(plain * 300 + read * 30 + written * 375 + output * 1500) / 10**8)
        usage = Usage(input=plain, cache_read=read, cache_write=written, output=output)
        said = Said(
            seen.body["model"], answer.text, usage, answer.call, answer.arguments, output < answer.output
        )
        said = said.addressed(APIS[seen.wire].offered(seen.body))
        self._stored[f"resp_{said.id}"] = total + output
        return said

    async def _break(self, http, seen, action):
        self.broken += 1
        response = web.StreamResponse()
        if action.how != "reset":
            rendered = RENDERERS[seen.wire](
                Said("m", "half an answer", Usage(self.input_tokens(seen.body), output=9))
            )
            error = json.dumps(action.error or _OVERLOADED[seen.wire]).encode()
            if seen.body.get("stream"):
                response.content_type = "text/event-stream"
                start = b"".join(rendered.events[: 1 if seen.wire == "chat" else 3])
                data = start + (b"data: %s\n\n" % error if action.how == "error" else b"")
            else:
                response.content_type = "application/json"
                data = json.dumps(rendered.body).encode()[:40]
            await response.prepare(http)
            await response.write(data)
            await asyncio.sleep(action.after_s)
        if action.how in ("reset", "cut"):
            http.transport.close()
        return response


@asynccontextmanager
async def open_provider(ssl_context=None):
    provider = MockProvider()
    runner = web.ServerRunner(web.Server(provider.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    provider.url = f"http{'s' if ssl_context else ''}://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield provider
    finally:
        await runner.cleanup()
