"""1,000 seeded conversations, each against the provider's own bill."""

import asyncio
import random
import re
from collections import Counter
from decimal import Decimal

import pytest

from tests.support.gateway import gateway_to
from tests.support.provider import WIRES, Answer, Broken, Status, open_provider

pytestmark = pytest.mark.slow


def misbehave(chance):
    def behave(seen):
        if chance.random() < 0.25:
            broken = [Broken(how) for how in ("cut", "reset", "ended", "error")]
            return chance.choice([*map(Status, (400, 429, 500, 529)), *broken])
        output = int(10 ** chance.uniform(0, 5.1))
        cached, written = chance.choice([0, 0.9]), chance.choice([0, 1]) * ("cache_control" in seen.text)
        return Answer(output=output, cached=cached, written=written, delay_s=chance.random() / 200)

    return behave


async def talk(client, chance):
    messages, previous = [], None
    fields = (
        {"cache_control": {"type": "ephemeral"}}
        if client.wire != "responses" and chance.random() < 0.5
        else {}
    )
    for _ in range(chance.randint(1, 8)):
        messages.append(
            {"role": "user", "content": chance.choice("aé語") * int(10 ** chance.uniform(0, 4.5))}
        )
        limit = chance.choice([None, 50, 4096, 32_000, 128_000])
        if previous and chance.random() < 0.5:
            got = await client.ask(
                messages[-1:], limit, stream=chance.random() < 0.5, previous_response_id=previous
            )
        else:
            got = await client.ask(messages, limit, stream=chance.random() < 0.5, **fields)
        if stored := re.search(r"resp_\w+", got.text):
            previous = stored[0]
        messages.append({"role": "assistant", "content": "ok"})


async def converse(seed):
    chance = random.Random(seed)
    turns, dollars = chance.randint(1, 30), Decimal(f"{10 ** chance.uniform(-2, 0.7):.3f}")
    async with open_provider() as provider:
        provider.behave = misbehave(chance)
        provider.bytes_per_token, provider.can_count = chance.choice([1, 2, 4]), chance.random() < 0.7
        async with gateway_to(provider, WIRES[seed % 3], turns, dollars, allowance=dollars / 4) as client:
            await asyncio.gather(
                *(talk(client, random.Random(chance.random())) for _ in range(chance.randint(1, 6)))
            )
    broken = [entry.dollars for entry in client.meter.entries if entry.outcome == "broken"]
    assert client.meter.totals.turns == len(provider.bills) <= turns, seed
    assert client.spend["agent"] == provider.billed <= dollars, seed
    assert len(broken) == provider.broken and all(broken) and sum(broken) == client.spend["retries"], seed
    assert client.meter.totals.dollars <= dollars * Decimal("1.25"), seed
    return client.meter.halt and client.meter.halt.cause.value, len(provider.bills), provider.broken


@pytest.mark.parametrize("first", range(0, 1000, 250))
async def test_no_cap_is_passed_and_the_ledger_equals_the_bill(first):
    endings, answered, broken = zip(
        *[await converse(seed) for seed in range(first, first + 250)], strict=True
    )
    print(Counter(endings), sum(answered), "answered,", sum(broken), "broken")
    assert set(endings) == {None, "turn_cap", "dollar_cap", "capacity"}
