"""The lease, with the runner in this process."""

import asyncio
import threading
import time

import pytest

from orchestrator.scheduler import lease
from orchestrator.scheduler.messages import RunnerLost
from orchestrator.scheduler.runner import Runner
from orchestrator.store.writer import Writer
from tests.support.bench import children_with, python_agent, until

CALLER = python_agent("while call() == 200: time.sleep(0.05)")


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 3)
    monkeypatch.setattr(lease, "_MARGIN_S", 1)


class Distant(Runner):
    """Behind a link that can fail one way: its renewals stop, while its calls are still confirmed."""

    is_cut = False

    async def clock(self):
        if self.is_cut:
            raise RunnerLost("cut off")
        return await super().clock()

    async def end(self):
        await asyncio.Event().wait()


async def test_a_lost_runner_is_outlasted_and_ends_its_own_tries(lab):
    lab.sweep(CALLER, retry={"tries": 1}, caps={"turns": None})
    runner = Distant(lab.scratch)
    running = asyncio.create_task(lab.run(lambda: runner))
    await until(lambda: lab.provider.seen)
    runner.is_cut = True
    await until(lambda: lab.notes.ended)
    assert not runner.has_lease
    await until(lambda: not children_with("bwrap"), 20)
    [made] = await running
    assert (made["status"], made["stop"]) == ("void", "lost")
    assert made["total_dollars"] >= float(lab.provider.billed)


async def test_a_renewal_that_comes_late_gives_no_time_and_no_call_is_confirmed(lab):
    class Late(Runner):
        is_late = False

        async def renew(self, until):
            await super().renew(until - lease.LEASE_S * self.is_late)

    runner = Late(lab.scratch)
    lab.sweep(CALLER, retry={"tries": 1}, caps={"turns": None})
    running = asyncio.create_task(lab.run(lambda: runner))
    await until(lambda: lab.provider.seen)
    runner.is_late = True
    await until(lambda: not runner.has_lease)
    calls = len(lab.provider.seen)
    [made] = await running
    assert (made["status"], made["stop"]) == ("void", "lost") and len(lab.provider.seen) <= calls + 1


async def test_a_store_that_stalls_for_longer_than_the_lease_loses_nothing(lab, monkeypatch):
    journal, has_stalled = Writer.journal, threading.Event()

    def stalling(*arguments):
        if not has_stalled.is_set():
            has_stalled.set()
            time.sleep(lease.longest_survival_s() + 1)
            assert not lab.provider.seen
        journal(*arguments)

    monkeypatch.setattr(Writer, "journal", stalling)
    made = await lab.run_one(python_agent("call(); answer()"))
    assert (made["status"], made["reward"], has_stalled.is_set()) == ("counted", 1, True)
