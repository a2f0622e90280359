"""The driver's hold on a store. Each file is written once, and appears whole or not at all."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tenacity
from pydantic import BaseModel

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.gateway.ledger import Progress, ledger_text
from orchestrator.store.reader import PENDING, Store
from orchestrator.store.records import Epoch, Outcome, Record, Start

_INCOMING = ".incoming"


class Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.epoch = max(store.epoch_numbers(), default=0) + 1

    def begin(self, epoch: Epoch) -> None:
        _write_once(self.store.epoch_path(self.epoch), epoch)

    def start(self, start: Start) -> None:
        self._check_fence()
        _write_once(self.store.root / start.path / "start.json", start)

    def journal(self, start: Start, number: int, progress: Progress) -> None:
        self._check_fence()
        _write_once(self.store.root / start.path / "journal" / f"{number:06d}.json", progress)

    def incoming(self, start: Start) -> Path:
        """Where a try's files gather until `commit`."""
        return self.store.root / start.path / _INCOMING

    def commit(self, start: Start, outcome: Outcome) -> Record:
        self._check_fence()
        folder, incoming = self.store.root / start.path, self.incoming(start)
        # Hashing many files takes a while. With this, the next run can finish what a kill interrupts.
        if not (folder / PENDING).exists():
            _write_once(folder / PENDING, outcome)
        for path in list(incoming.glob("*")):
            path.rename(folder / path.name)
        shutil.rmtree(incoming, ignore_errors=True)
        return self._record(start, outcome)

    def commit_lost(self, start: Start, reason: str) -> Record:
        self._check_fence()
        if (self.store.root / start.path / PENDING).exists():
            return self.commit(start, self.store.as_lost(start, reason)[0])
        outcome, entries = self.store.as_lost(start, reason)
        shutil.rmtree(self.incoming(start), ignore_errors=True)
        if not (ledger := self.store.root / start.path / "ledger.jsonl").exists():
            _write_once(ledger, ledger_text(entries))
        return self._record(start, outcome)

    def _record(self, start: Start, outcome: Outcome) -> Record:
        folder, hashes = self.store.root / start.path, {}
        for top, _, names in os.walk(folder):
            for path in (Path(top, name) for name in sorted(names) if Path(top) != folder / "journal"):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    hashes[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
        hashes.pop(PENDING, None)
        record = Record(start=start, outcome=outcome, files=hashes)
        _write_once(folder / "record.json", record)
        shutil.rmtree(folder / "journal", ignore_errors=True)  # the ledger holds all of it
        (folder / PENDING).unlink(missing_ok=True)
        return record

    def _check_fence(self) -> None:
        # The lock does not reach across every network file system.
        if self.store.epoch_path(self.epoch + 1).exists():
            raise OrchestratorError(f"another sweep has taken over {self.store.root}")


@contextmanager
def open_writer(store: Store) -> Iterator[Writer]:
    try:
        store.root.mkdir(parents=True, exist_ok=True)
        lock = (store.root / "lock").open("ab")
    except OSError as error:
        raise BadInput(f"cannot write to {store.root}: {error.strerror}. Choose another --out") from None
    with lock:
        try:
            _take_lock(lock.fileno())
        except BlockingIOError:
            raise BadInput(
                f"another sweep is running in {store.root}. Wait, or choose another --out"
            ) from None
        try:
            yield Writer(store)
        except OSError as error:
            message = f"cannot write to {store.root}: {error.strerror}"
            raise OrchestratorError(f"{message}. Fix that, and run the same command again") from None


# A reader holds the lock for an instant, to see whether a driver lives.
@tenacity.retry(stop=tenacity.stop_after_attempt(10), wait=tenacity.wait_fixed(0.1), reraise=True)
def _take_lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _write_once(path: Path, content: BaseModel | str) -> None:
    if path.exists():
        raise OrchestratorError(f"{path} exists already: another sweep is writing to this folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(content if isinstance(content, str) else content.model_dump_json(indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
