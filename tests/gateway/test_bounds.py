"""Past each limit on an agent's calls, the refusal is quick and names the limit."""

import asyncio
import json
import tracemalloc

import pytest

from tests.support.gateway import gateway_to, request
from tests.support.properties import quickly
from tests.support.provider import Answer, Status

MB = 1 << 20


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        pytest.param(lambda: b'"%s"' % (b"x" * 33 * MB), "over 32 MB", id="size"),
        pytest.param(lambda: b"[%s{}]" % (b"{}," * 20_000), "over 20,000 messages", id="messages"),
        pytest.param(lambda: b"[%s0]" % (b"0," * 400_000), "over 400,000 values", id="values"),
        pytest.param(lambda: b"[" * 101 + b"]" * 101, "at most 100 levels deep", id="depth"),
        pytest.param(lambda: b"[" * 5000 + b"]" * 5000, "at most 100 levels deep", id="past Python's depth"),
        pytest.param(lambda: b"[" * 30 * MB, "over 400,000 values", id="32 MB of depth"),
        pytest.param(lambda: b"9" * 30 * MB, "the body must be", id="digits"),
    ],
)
async def test_a_request_past_a_limit(provider, messages, words):
    body = b'{"model": "m", "messages": %s}' % messages()
    async with gateway_to(provider, "chat") as client:
        with quickly():
            got = await client.post(body)
    assert words in got.text and provider.seen == []


async def test_too_many_values_are_refused_before_they_are_built(provider):
    body = b'{"model": "m", "messages": [%s0]}' % (b"[]," * MB)
    async with gateway_to(provider, "chat") as client:
        tracemalloc.start()
        try:
            got, (_, peak_bytes) = await client.post(body), tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert "over 400,000 values" in got.text and peak_bytes < 12 * len(body)


async def test_commas_in_a_text_are_not_values(provider):
    async with gateway_to(provider, "chat") as client:
        assert (await client.ask('"a",[{\\' * 200_000)).status == 200


async def test_calls_that_are_only_rejected_come_to_an_end(provider, monkeypatch):
    monkeypatch.setattr("orchestrator.gateway.server._MAX_UNANSWERED", 3)
    provider.script(Status(400))
    async with gateway_to(provider, "chat") as client:
        got = [await client.ask() for _ in range(5)]
    assert len(provider.seen) == 3 and "in a row went without an answer" in got[-1].text


async def test_token_counts_come_to_an_end_and_calls_go_on(provider, monkeypatch):
    monkeypatch.setattr("orchestrator.gateway.server._MAX_COUNTS", 3)
    async with gateway_to(provider, "messages") as client:
        got = [await client.post(request("messages"), "/v1/messages/count_tokens") for _ in range(5)]
        assert (await client.ask()).status == 200
    assert provider.counts == 3 and "may count tokens 3 times" in got[-1].text


async def test_calls_beyond_32_at_once_wait(provider):
    provider.script(*[Answer(delay_s=3)] * 32, Answer())
    async with gateway_to(provider, "chat") as client:
        got = await asyncio.gather(*(client.ask() for _ in range(33)))
    assert {each.status for each in got} == {200}
    assert provider.seen[32].at - provider.seen[0].at >= 2.9


async def test_an_answer_without_end_is_a_broken_call(provider, monkeypatch):
    monkeypatch.setattr("orchestrator.gateway.provider._MAX_ANSWER_BYTES", MB)
    provider.script(Answer("x" * 4 * MB), Answer())
    async with gateway_to(provider, "chat") as client:
        with quickly():
            assert (await client.ask()).status == 200
    assert client.outcomes == ["broken", "answered"] and "over 1 MB" in client.meter.entries[0].detail


@pytest.mark.parametrize("value", [10**30, -(2**63) - 1, 2**64 - 1, 1e300, "\ud83d"])
async def test_what_the_fast_parser_cannot_read_is_forwarded_as_it_is(provider, value):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "metadata": {"value": value}}
    async with gateway_to(provider, "chat") as client:
        assert (await client.post(json.dumps(body).encode())).status == 200
    assert repr(provider.seen[0].body["metadata"]["value"]) == repr(value)
