"""Runs a schedule on runners until nothing more can start."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.attempt.spec import TrySpec
from orchestrator.gateway.ledger import Progress, Totals
from orchestrator.scheduler.link import Link
from orchestrator.scheduler.messages import RunnerHandle
from orchestrator.scheduler.schedule import Job, Schedule
from orchestrator.store.records import Record, Start
from orchestrator.store.writer import Writer

_TRIES_PER_RUNNER = 32  # before another is started, up to one for each core
_REFRESH_S = 0.5


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    spend: Totals  # of every try in the store, with those still running


class Watcher(Protocol):
    def say(self, message: str) -> None: ...

    def try_ended(self, record: Record, is_made_again: bool) -> None: ...

    def update(self, status: Status) -> None: ...


class Driver:
    def __init__(
        self,
        schedule: Schedule,
        writer: Writer,
        earlier: Iterable[Record],
        new_runner: Callable[[], RunnerHandle],
        watcher: Watcher,
    ) -> None:
        self.is_interrupted = False
        self._schedule, self._writer, self._new_runner, self._watcher = schedule, writer, new_runner, watcher
        self._numbers: Counter[str] = Counter()
        self._spent, self._spending = Totals(), dict[str, Totals]()
        for record in earlier:
            attempt = record.start.attempt.id
            self._numbers[attempt] = max(self._numbers[attempt], record.start.number)
            self._spent.merge(record.outcome.totals)
        self._links: list[Link] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def interrupt(self) -> None:
        """Start nothing more, and end the running tries as void."""
        self.is_interrupted = True
        self._tasks |= {asyncio.create_task(link.cancel()) for link in self._links}

    async def run(self) -> None:
        try:
            while True:
                while not self.is_interrupted and (taken := self._schedule.take()):
                    self._tasks.add(asyncio.create_task(self._make_try(*taken, self._least_loaded())))
                self._show()
                if not self._tasks:
                    return
                done, _ = await asyncio.wait(
                    self._tasks, timeout=_REFRESH_S, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    self._tasks.remove(task)
                    task.result()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for link in self._links:
                await link.close()

    def _least_loaded(self) -> Link:
        live = [link for link in self._links if not link.is_lost]
        link = min(live, key=lambda link: link.load, default=None)
        if link is None or (link.load >= _TRIES_PER_RUNNER and len(live) < (os.cpu_count() or 1)):
            self._links.append(link := Link(self._new_runner(), self._writer, self._observe))
        link.load += 1
        return link

    async def _make_try(self, job: Job, spec: TrySpec, link: Link) -> None:
        self._numbers[job.attempt.id] += 1
        start = Start(
            attempt=job.attempt,
            number=self._numbers[job.attempt.id],
            epoch=self._writer.epoch,
            identity=job.cell.identity,
            grader_hash=job.cell.grader_hash,
        )
        self._spending[start.path] = Totals()
        record, halt = await link.make_try(start, spec)
        link.load -= 1
        del self._spending[start.path]
        self._spent.merge(record.outcome.totals)
        is_made_again = self._schedule.finish(job, record.outcome, halt)
        self._watcher.try_ended(record, is_made_again)

    def _observe(self, start: Start, progress: Progress) -> None:
        for entry in progress.entries:
            self._spending[start.path].add(entry)
            self._schedule.observe(entry)

    def _show(self) -> None:
        while self._schedule.messages:
            self._watcher.say(self._schedule.messages.pop(0))
        spend = Totals()
        for totals in (self._spent, *self._spending.values()):
            spend.merge(totals)
        self._watcher.update(Status(len(self._schedule.running), self._schedule.waiting, spend))
