"""Reads a store. Safe at any time, also while a sweep writes to it."""

from __future__ import annotations

import fcntl
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import BadInput
from orchestrator.gateway import sse
from orchestrator.gateway.ledger import Entry, Progress, Totals
from orchestrator.store.records import FORMAT, Epoch, Outcome, Record, Start

PENDING = ".outcome.json"
DRIVER_LOST = "the sweep was ended before this try finished"
Stored = TypeVar("Stored", bound=BaseModel)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def epoch_numbers(self) -> list[int]:
        return _numbers(self.root / "epochs", ".json")

    def epoch_path(self, number: int) -> Path:
        return self.root / "epochs" / f"{number:06d}.json"

    def latest_epoch(self) -> Epoch:
        if not (numbers := self.epoch_numbers()):
            raise BadInput(f"{self.root} holds no sweep. Name the folder that `orchestrate sweep` wrote")
        return _load(self.epoch_path(numbers[-1]), Epoch)

    def tries(self) -> tuple[list[Record], list[Start]]:
        """The finished tries, and the unfinished ones."""
        records, starts = [], []
        for attempt in sorted(self.root.glob("tries/*/")):
            for folder in (attempt / str(number) for number in _numbers(attempt, "")):
                if (folder / "record.json").exists():
                    records.append(_load(folder / "record.json", Record))
                elif (folder / "start.json").exists():
                    starts.append(_load(folder / "start.json", Start))
        return records, starts

    def records_with_lost(self) -> list[Record]:
        """Every try, the unfinished ones as the next run will record them."""
        records, unfinished = self.tries()
        lost = [Record(start=start, outcome=self.as_lost(start, DRIVER_LOST)[0]) for start in unfinished]
        return sorted(records + lost, key=lambda record: (record.start.attempt.id, record.start.number))

    def journal(self, start: Start) -> list[Progress]:
        folder = self.root / start.path / "journal"
        try:
            return [_load(folder / f"{number:06d}.json", Progress) for number in _numbers(folder, ".json")]
        except BadInput:
            if (self.root / start.path / "record.json").exists():
                return []  # it has just finished
            raise

    def as_lost(self, start: Start, reason: str) -> tuple[Outcome, list[Entry]]:
        """What a try comes to if it never reports again: its journal, plus all that it had reserved."""
        if (pending := self.root / start.path / PENDING).exists():
            return _load(pending, Outcome), []
        segments = self.journal(start)
        entries = [entry for segment in segments for entry in segment.entries]
        totals = Totals.of(entries)
        if segments and segments[-1].reserved != 0:
            totals.charge("retries", segments[-1].reserved, estimated=True)
        totals.simulated |= bool(start.identity.get("simulated"))
        return Outcome(status="void", stop="lost", reason=reason, totals=totals), entries

    def has_driver(self) -> bool:
        try:
            with (self.root / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False


def _numbers(folder: Path, suffix: str) -> list[int]:
    names = (path.name.removesuffix(suffix) for path in folder.glob(f"*{suffix}"))
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def _load(path: Path, schema: type[Stored]) -> Stored:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    try:
        stored = schema.model_validate_json(data)
        written = getattr(stored, "format", FORMAT)
    except ValidationError:
        written = (sse.json_object(data) or {}).get("format")
        if not isinstance(written, int) or written <= FORMAT:
            raise BadInput(
                f"{path}: is damaged. Restore it from a copy, or move it out of the store"
            ) from None
    if written > FORMAT:
        raise BadInput(f"{path}: has format {written}, from a newer release. Upgrade orchestrate")
    return stored
