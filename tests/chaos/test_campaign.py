"""The real command under random faults. FAULTS says how many, and SEED which."""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.chaos.audit import audit
from tests.chaos.campaign import Campaign, deal
from tests.chaos.engine import own_engine
from tests.chaos.faults import KINDS
from tests.chaos.shelves import BucketShelf, FolderShelf
from tests.chaos.world import World
from tests.support.bench import Bench
from tests.support.disk import small_disk
from tests.support.s3 import minio, relay_to

FAULTS, SEED = int(os.environ.get("FAULTS") or len(KINDS)), int(os.environ.get("SEED") or 1)


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.timeout(900 + 30 * FAULTS)
async def test_every_promise_outlasts_the_faults(bubblewrap, bench, monkeypatch):
    dice, started = random.Random(SEED), time.monotonic()
    landed, statuses, runs, problems = Counter(), Counter(), 0, []
    with ExitStack() as stack:
        scratch_disk = stack.enter_context(small_disk("128m"))
        store_disk = stack.enter_context(small_disk("128m", 30_000))
        server = stack.enter_context(minio(bench.folder))
        relay = stack.enter_context(relay_to(server))
        server.use(monkeypatch, relay.url)
        async with own_engine(bench.folder / "engine.log") as engine:
            for (sandbox, store), names in deal(FAULTS, dice).items():
                (folder := bench.folder / f"{sandbox}-{store}").mkdir()
                shelf = BucketShelf(server) if store == "s3" else FolderShelf(store_disk.folder / sandbox)
                own = Bench(folder, bench.scratch, bench.provider)
                world = World(own, sandbox, shelf, scratch_disk, store_disk, engine, relay)
                campaign = Campaign(world, names, random.Random(dice.random()))
                try:
                    await campaign.run()
                    facts = await world.facts()
                finally:
                    await world.close()
                problems += (found := [f"{folder.name}: {problem}" for problem in audit(facts)])
                landed += campaign.landed
                statuses.update(outcome["status"] for _, _, outcome in facts.tries())
                runs += len(facts.runs)
                print(
                    f"\n{folder}: {len(names)} faults, {len(facts.runs)} runs", *found, sep="\n", flush=True
                )
    print(f"Seed {SEED}: {landed.total()} faults, {runs} runs, {time.monotonic() - started:.0f} s")
    print(f"Tries: {dict(statuses)}\nFaults: { {name: landed[name] for name in KINDS} }")
    assert problems == []
    assert landed.total() == FAULTS and len(landed) == min(FAULTS, len(KINDS))
