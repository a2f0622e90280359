import csv
import io
import json
import sys
from decimal import Decimal

import pytest

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.gateway.ledger import Entry, Progress, Totals
from orchestrator.report import table
from orchestrator.report.results import load_results, to_csv, to_json
from orchestrator.scheduler.resume import describe_epoch, find_remaining
from orchestrator.store.reader import Store
from orchestrator.store.records import Outcome, Start
from orchestrator.store.writer import Writer, open_writer
from tests.support.bench import model

ANSWERED = Entry(
    call=1, role="agent", outcome="answered", provider="p", column="agent", dollars=Decimal("0.3")
)


@pytest.fixture
def begun(bench):
    """A writer, and the start of the first of two attempts."""
    plan = bench.sweep(model("=1+1 | <b>[bold]"), repeats=2, budget=100).plan()
    with open_writer(Store(bench.out)) as writer:
        writer.begin(describe_epoch(plan))
        attempt, cell = next(plan.attempts())
        writer.start(
            start := Start(attempt=attempt, number=1, epoch=1, identity=cell.identity, grader_hash="")
        )
        writer.incoming(start).mkdir()
        yield writer, start


async def test_a_lost_try_is_charged_its_journal_and_what_it_had_reserved(bench, begun):
    writer, start = begun
    writer.journal(start, 1, Progress(entries=[], reserved=Decimal(9)))
    writer.journal(start, 2, Progress(entries=[ANSWERED], reserved=Decimal(2)))
    assert (load_results(writer.store).running, bench.tries) == (1, [])
    assert find_remaining(
        bench.plan(), writer.store, writer.store.records_with_lost()
    ).budget_left == Decimal("97.7")
    writer.commit_lost(start, "gone")
    [lost] = bench.tries
    assert (lost["status"], lost["dollars"], lost["total_dollars"], lost["estimated"]) == (
        "void",
        0.3,
        2.3,
        True,
    )
    assert Entry.model_validate_json(bench.read(lost, "ledger.jsonl")) == ANSWERED


async def test_one_sweep_writes_at_a_time(bench, begun):
    writer, start = begun
    with pytest.raises(BadInput, match="another sweep is running"), open_writer(Store(bench.out)):
        pass
    Writer(writer.store).begin(writer.store.latest_epoch())
    with pytest.raises(OrchestratorError, match="taken over"):
        writer.commit(start, Outcome(status="counted"))


@pytest.mark.parametrize(
    ("change", "words"), [({"format": 2}, "newer release"), ({"outcome": 1}, "is damaged")]
)
async def test_a_record_that_cannot_be_read_is_named(bench, begun, change, words):
    writer, start = begun
    writer.commit(start, Outcome(status="counted"))
    path = bench.out / start.path / "record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BadInput, match=f"record.json: .*{words}"):
        load_results(writer.store)


async def test_an_unknown_cost_is_never_0_and_names_stay_text(bench, begun):
    writer, start = begun
    totals = Totals.of([ANSWERED, ANSWERED.model_copy(update={"dollars": None})])
    writer.commit(start, Outcome(status="counted", rewards={"reward": -1}, totals=totals))
    results = bench.results
    document, [row] = json.loads(to_json(results)), csv.DictReader(io.StringIO(to_csv(results)))
    assert [attempt["status"] for attempt in document["attempts"]] == ["counted", None]
    assert document["tries"][0]["dollars"] is document["tries"][0]["total_dollars"] is None
    assert (row["model"], row["reward"], row["dollars"]) == ("'=1+1 | <b>[bold]", "-1.0", "")
    assert r"| =1+1 \| \<b\>\[bold\] | -1.00  1 of 2, 0s  – |" in table.to_markdown(results)


async def test_a_commit_that_was_cut_short_is_finished_and_not_repeated(bench, begun, monkeypatch):
    writer, start = begun
    (writer.incoming(start) / "agent.log").write_text("kept")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Writer, "_record", lambda *_: sys.exit())
        writer.commit(start, Outcome(status="counted", settled=True))
    assert len(find_remaining(bench.plan(), writer.store, writer.store.records_with_lost()).jobs) == 1
    record = writer.commit_lost(start, "killed")
    assert (record.outcome.status, set(record.files)) == ("counted", {"start.json", "agent.log"})
