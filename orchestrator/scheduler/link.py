"""The driver's side of one runner: it keeps the lease alive and stores what the runner reports."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator.attempt.spec import TrySpec
from orchestrator.gateway.failures import Halt
from orchestrator.gateway.ledger import Progress
from orchestrator.scheduler.messages import Ended, Failed, RunnerHandle, RunnerLost, Segment
from orchestrator.store.records import Record, Start
from orchestrator.store.writer import Writer
from orchestrator.units import one_line
from sandboxes.guest import tree


@dataclass
class _Running:
    start: Start
    ending: asyncio.Future[Ended | Failed]
    segments: Iterator[int] = field(default_factory=lambda: itertools.count(1))


class Link:
    def __init__(
        self, handle: RunnerHandle, writer: Writer, observe: Callable[[Start, Progress], None]
    ) -> None:
        self.load = 0
        self._handle, self._writer, self._observe = handle, writer, observe
        self._running: dict[str, _Running] = {}
        self._is_cancelled = False
        self._polling = asyncio.create_task(self._poll())

    @property
    def is_lost(self) -> bool:
        return self._polling.done()

    async def make_try(self, start: Start, spec: TrySpec) -> tuple[Record, Halt | None]:
        running = self._running[start.path] = _Running(start, asyncio.get_running_loop().create_future())
        await asyncio.to_thread(self._writer.start, start)
        try:
            await self._handle.start(start.path, spec)
            if self._is_cancelled:
                await self._handle.cancel()
            ends: list[asyncio.Future[Any]] = [running.ending, self._polling]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not running.ending.done():
                self._polling.result()
            if isinstance(ended := running.ending.result(), Ended):
                for path, why in list((await self._receive(start)).items())[:10]:
                    ended.outcome.notes.append(one_line(f"not stored: {why}: {path}"))
                return await asyncio.to_thread(self._writer.commit, start, ended.outcome), ended.halt
            reason = f"the runner failed: {ended.reason}"
        except RunnerLost as error:
            # Whatever it had reported is in the journal once the polling has ended.
            await asyncio.wait([self._polling])
            reason = f"the runner was lost: {error}"
        finally:
            del self._running[start.path]
        return await asyncio.to_thread(self._writer.commit_lost, start, reason), None

    async def cancel(self) -> None:
        self._is_cancelled = True
        with suppress(RunnerLost):
            await self._handle.cancel()

    async def close(self) -> None:
        self._polling.cancel()
        await asyncio.gather(self._polling, return_exceptions=True)
        await self._handle.close()

    async def _poll(self) -> None:
        while True:
            for event in await self._handle.poll():
                if (running := self._running.get(event.key)) is None:
                    continue
                if isinstance(event, Segment):
                    number = next(running.segments)
                    await asyncio.to_thread(self._writer.journal, running.start, number, event.progress)
                    self._observe(running.start, event.progress)
                else:
                    running.ending.set_result(event)

    async def _receive(self, start: Start) -> dict[str, str]:
        """Returns what could not be stored, and why."""
        unpacker = tree.Unpacker(str(self._writer.incoming(start)), keeps_modes=False)
        try:
            while chunk := await self._handle.read(start.path):
                await asyncio.to_thread(unpacker.feed, chunk)
            # No link is stored: collection.json lists them, and a store can then be copied anywhere.
            unpacker.links.clear()
            unpacker.finish()
        finally:
            unpacker.close()
        return unpacker.unread
