"""A store's results, and their JSON and CSV forms."""

from __future__ import annotations

import csv
import io
import json
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from orchestrator.gateway.ledger import COLUMNS, Totals
from orchestrator.store.reader import Store
from orchestrator.store.records import Attempt, Epoch, Record

_DOCUMENT_FORMAT = 1
_CSV_FIELDS = (
    *("attempt", "task", "model", "setup", "repeat", "try", "status", "stop", "reason", "reward", "rewards"),
    *("provisional", "turns", "seconds", "dollars", "total_dollars", *(f"spend_{name}" for name in COLUMNS)),
    *("estimated", "simulated", "probes", "scan", "path"),
)


@dataclass(frozen=True)
class Results:
    epoch: Epoch
    records: list[Record]
    running: int

    @property
    def totals(self) -> Totals:
        totals = Totals()
        for record in self.records:
            totals.merge(record.outcome.totals)
        return totals

    def by_attempt(self) -> list[tuple[Attempt, Record | None]]:
        """Each planned attempt with its last try."""
        last = {record.start.attempt.id: record for record in self.records}
        return [(attempt, last.get(attempt.id)) for attempt in self.epoch.attempts]

    @property
    def is_complete(self) -> bool:
        return all(record and record.outcome.status == "counted" for _, record in self.by_attempt())


def load_results(store: Store) -> Results:
    epoch = store.latest_epoch()
    if store.has_driver():
        records, unfinished = store.tries()
        return Results(epoch, records, len(unfinished))
    return Results(epoch, store.records_with_lost(), 0)


def to_json(results: Results) -> str:
    counts: defaultdict[str, int] = defaultdict(int)
    for record in results.records:
        counts[record.start.attempt.id] += 1
    attempts = [
        attempt.model_dump()
        | {"status": last.outcome.status if last else None, "reward": last.outcome.reward if last else None}
        | {"tries": counts[attempt.id]}
        for attempt, last in results.by_attempt()
    ]
    tries = [_try_fields(record) for record in results.records]
    return json.dumps({"format": _DOCUMENT_FORMAT, "attempts": attempts, "tries": tries}, indent=1) + "\n"


def to_csv(results: Results) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_FIELDS)
    for fields in map(_try_fields, results.records):
        fields |= {f"spend_{name}": dollars for name, dollars in fields["spend"].items()}
        writer.writerow(_cell(fields[name]) for name in _CSV_FIELDS)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, dict | bool):
        return json.dumps(value)
    # A spreadsheet would run these as formulas.
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def _try_fields(record: Record) -> dict[str, Any]:
    attempt, outcome, totals = record.start.attempt, record.outcome, record.outcome.totals
    return {
        "attempt": attempt.id,
        **attempt.model_dump(exclude={"id"}),
        "try": record.start.number,
        **outcome.model_dump(include={"status", "stop", "reason"}),
        "reward": outcome.reward,
        "rewards": outcome.rewards,
        "provisional": False,  # no check asks for a ruling
        "turns": totals.turns,
        "seconds": outcome.seconds,
        "dollars": _number(totals.spend["agent"]),
        "total_dollars": _number(totals.dollars),
        "spend": {name: _number(dollars) for name, dollars in totals.spend.items()},
        **totals.model_dump(include={"estimated", "simulated", "refusals", "shortened_calls"}),
        **outcome.model_dump(include={"capacity_wait_seconds", "probes", "scan", "sandbox", "notes"}),
        **outcome.model_dump(include={"grading", "still_running", "conditions", "not_enforced"}),
        "path": record.start.path,
    }


def _number(dollars: Decimal | None) -> float | None:
    return None if dollars is None else float(dollars)
