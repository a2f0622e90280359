"""The model × setup table, for a terminal or as Markdown."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from orchestrator.gateway.ledger import add_up
from orchestrator.report.results import Results
from orchestrator.store.records import Outcome
from orchestrator.units import UNKNOWN, one_line, show_count, show_dollars, show_duration

_MAX_REASONS = 8


def to_terminal(results: Results) -> Table:
    header, *rows = _grid(results)
    table = Table(box=box.SIMPLE_HEAD, leading=1, show_edge=False, pad_edge=False)
    for [name] in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n".join(cell)) for cell in row))
    return table


def to_markdown(results: Results) -> str:
    header, *rows = ([_escaped(", ".join(cell)) for cell in row] for row in _grid(results))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, "", *(f"- {_escaped(note.strip())}" for note in footnotes(results))]) + "\n"


def footnotes(results: Results) -> list[str]:
    totals = results.totals
    notes = ["Each cell: mean reward and counted attempts, then mean time and cost of a counted try."]
    spent = f"{show_count(len(results.records), 'try')} cost {show_dollars(totals.dollars, totals.estimated)}"
    if totals.dollars is None:
        spent += " (unknown: a model has no price)"
    elif totals.dollars != totals.spend["agent"]:
        parts = (f"{name} {show_dollars(dollars)}" for name, dollars in totals.spend.items() if dollars)
        spent += f": {', '.join(parts)}"
    notes.append(f"{spent}.{' ~ marks an upper estimate.' if totals.estimated else ''}")
    if totals.simulated or results.epoch.simulated_models:
        notes.append("Simulated: the rehearsal provider plays scripts. Its scores and dollars are not real.")
    if totals.refusals:
        notes.append(f"The gateway refused {show_count(totals.refusals, 'request')}; see each ledger.jsonl.")
    notes += _oddities(results)
    if results.running:
        notes.append(f"Still running, and not included: {show_count(results.running, 'try')}.")
    reasons = Counter(
        f"{last.outcome.status}: {one_line(last.outcome.reason or '', 700)}" if last else "not started"
        for _, last in results.by_attempt()
        if last is None or last.outcome.status != "counted"
    )
    if reasons:
        notes.append(f"Without a counted try: {show_count(reasons.total(), 'attempt')}.")
        notes += [f"  {count} {reason}" for reason, count in reasons.most_common(_MAX_REASONS)]
    return notes


def _oddities(results: Results) -> list[str]:
    counted = [last.outcome for _, last in results.by_attempt() if last and last.outcome.status == "counted"]
    planned = {attempt.id for attempt in results.epoch.attempts}
    counts = {
        "Failed before any model call, so check agent.log": sum(
            outcome.stop == "agent_error" and not outcome.totals.turns for outcome in counted
        ),
        "Several rewards and none named `reward`, so see --json": sum(
            each.reward is None for each in counted
        ),
        "Graded in the agent's own sandbox, which is not tamper-proof": sum(
            each.grading == "shared" for each in counted
        ),
        "No longer in the sweep file, and left out": sum(
            record.start.attempt.id not in planned for record in results.records
        ),
    }
    return [f"{what}: {show_count(count, 'try')}." for what, count in counts.items() if count]


def _grid(results: Results) -> list[list[list[str]]]:
    """Rows of cells, each a list of lines."""
    outcomes: defaultdict[tuple[str, str], list[Outcome | None]] = defaultdict(list)
    for attempt, last in results.by_attempt():
        outcomes[attempt.model, attempt.setup].append(last.outcome if last else None)
    epoch = results.epoch
    simulated = {record.start.attempt.model for record in results.records if record.outcome.totals.simulated}
    rows = [[["model"], *([setup] for setup in epoch.setups)]]
    for model in epoch.models:
        label = [model, "(simulated)"] if model in simulated or model in epoch.simulated_models else [model]
        rows.append([label, *(_cell(outcomes[model, setup]) for setup in epoch.setups)])
    return rows


def _cell(outcomes: Sequence[Outcome | None]) -> list[str]:
    if not outcomes:
        return [UNKNOWN]
    counted = [outcome for outcome in outcomes if outcome and outcome.status == "counted"]
    rewards = [outcome.reward for outcome in counted]
    lines = [f"{_mean(rewards)}  {len(counted)} of {len(outcomes)}"]
    if counted:
        seconds = sum(outcome.seconds for outcome in counted) / len(counted)
        dollars = add_up(outcome.totals.spend["agent"] for outcome in counted)
        is_estimate = any(outcome.totals.estimated for outcome in counted)
        lines.append(
            f"{show_duration(seconds)}  {show_dollars(dollars and dollars / len(counted), is_estimate)}"
        )
    # An agent can bring these about, so leaving them out could flatter it.
    if doubtful := sum(1 for each in outcomes if each and each.settled and each.status != "counted"):
        lines.append(f"{_mean([*rewards, *[0.0] * doubtful])} with {doubtful} as 0")
    return lines


def _mean(rewards: Sequence[float | None]) -> str:
    if not rewards or None in rewards:
        return UNKNOWN
    return f"{sum((reward or 0) / len(rewards) for reward in rewards):.2f}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)
