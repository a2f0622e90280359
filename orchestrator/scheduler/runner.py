"""Hosts many tries in one process. It knows nothing of Ray, which only carries calls to it."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.attempt.host import Host
from orchestrator.attempt.lifecycle import Try
from orchestrator.attempt.spec import TrySpec
from orchestrator.gateway.ledger import Progress
from orchestrator.scheduler.messages import LEASE_S, Ended, Event, Failed, Segment
from sandboxes.guest import tree

_POLL_S = 1.0


@dataclass
class _Hosted:
    work: Try
    folder: Path
    task: asyncio.Task[None] | None = None
    chunks: Iterator[bytes] | None = None


class Runner:
    def __init__(self, scratch: Path, lease_s: float = LEASE_S) -> None:
        self.host = Host(scratch, os.environ)
        self._lease_s, self._renewed = lease_s, time.monotonic()
        self._tries: dict[str, _Hosted] = {}
        self._outbox: list[tuple[Event, asyncio.Future[None]]] = []
        self._unconfirmed: list[asyncio.Future[None]] = []
        self._has_news = asyncio.Event()
        self._lease: asyncio.Task[None] | None = None

    async def start(self, key: str, spec: TrySpec) -> None:
        self._renewed = time.monotonic()
        self._lease = self._lease or asyncio.create_task(self._watch_lease())
        folder = Path(tempfile.mkdtemp(dir=self.host.scratch, prefix="try-"))
        hosted = self._tries[key] = _Hosted(Try(spec, self.host, folder, partial(self._journal, key)), folder)
        hosted.task = asyncio.create_task(self._run(key, hosted.work))

    async def poll(self) -> list[Event]:
        """Renews the lease, and confirms that the driver has stored what the last poll returned."""
        self._renewed = time.monotonic()
        for stored in self._unconfirmed:
            if not stored.done():
                stored.set_result(None)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _POLL_S)
        self._has_news.clear()
        sent, self._outbox = self._outbox, []
        self._unconfirmed = [stored for _, stored in sent]
        return [event for event, _ in sent]

    async def read(self, key: str) -> bytes:
        """The next piece of an ended try's folder. After the last, the try is forgotten."""
        hosted = self._tries[key]
        hosted.chunks = hosted.chunks or tree.pack(str(hosted.work.evidence.folder))
        if not (chunk := await asyncio.to_thread(next, hosted.chunks, b"")):
            del self._tries[key]
            await asyncio.to_thread(shutil.rmtree, hosted.folder, ignore_errors=True)
        return chunk

    async def cancel(self) -> None:
        for hosted in self._tries.values():
            hosted.work.cancel()

    async def close(self) -> None:
        if self._lease:
            self._lease.cancel()
        await self.host.close()

    def _journal(self, key: str, progress: Progress) -> asyncio.Future[None]:
        return self._send(Segment(key, progress))

    def _send(self, event: Event) -> asyncio.Future[None]:
        stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._outbox.append((event, stored))
        self._has_news.set()
        return stored

    async def _run(self, key: str, work: Try) -> None:
        try:
            outcome = await work.run()
            self._send(Ended(key, outcome, work.halt))
        except Exception as error:  # a full disk, for one: the try could not even be concluded
            await asyncio.to_thread(shutil.rmtree, self._tries.pop(key).folder, ignore_errors=True)
            reason = f"{type(error).__name__}: {error}, in {self.host.scratch}"
            self._send(Failed(key, work.evidence.redactor.text(reason)))

    async def _watch_lease(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._lease_s / 4))
            if time.monotonic() - self._renewed > self._lease_s:
                for hosted in self._tries.values():
                    hosted.work.abandon("the runner lost touch with the driver")
