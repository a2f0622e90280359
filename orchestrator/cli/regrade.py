"""`orchestrate regrade`, and `rule --count`, which grades a quarantined try."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from rich.console import Console

from orchestrator.attempt.host import Host
from orchestrator.cli import consent, preflight
from orchestrator.cli.choosing import Choice, Signature, amending, describe_change
from orchestrator.cli.placement import choose_backends
from orchestrator.cli.terminal import new_console
from orchestrator.config.plan import Cell, Plan, load_plan
from orchestrator.errors import INTERRUPTED, BadInput
from orchestrator.gateway.ledger import add_up
from orchestrator.grading.regrade import Regrade
from orchestrator.scheduler.janitor import janitor
from orchestrator.scheduler.resume import budget_left
from orchestrator.scheduler.scratch import open_scratch, private_folder
from orchestrator.store.amendments import Kind
from orchestrator.store.reader import Store
from orchestrator.store.records import Change, Record
from orchestrator.store.writer import Writer
from orchestrator.units import show_count, show_dollars

Jobs = list[tuple[Record, Cell]]


@dataclass(frozen=True)
class Options:
    file: Path | None = None
    sandbox: str | None = None
    force: bool = False
    dry_run: bool = False
    yes: bool = False


def run_regrade(
    out: str, choice: Choice, signature: Signature, options: Options, kind: Kind = "regrade"
) -> int:
    store, console = Store(out), new_console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_scratch() as scratch, amending(store, console) as (writer, records):
        plan = _plan(store, options, scratch)
        jobs, refused = _jobs(console, plan, choice.among(records), kind, options.force or bool(choice.tries))
        if kind == "ruling" and not (choice and (jobs or refused)):
            raise BadInput("name a try that is quarantined")
        console.print(f"To grade: {show_count(len(jobs), 'try')}.")
        if options.dry_run or not jobs:
            for record, _ in jobs:
                console.print(f"  {record.start.label}", soft_wrap=True)
            return int(bool(refused))
        _confirm_spend(console, plan, jobs, budget_left(plan, store, store.records_with_lost()), options.yes)
        backends = choose_backends(console, [cell for _, cell in jobs], scratch)
        jobs = [
            (record, replace(cell, spec=replace(cell.spec, backend=backends[cell]))) for record, cell in jobs
        ]
        with janitor(scratch, {spec.kind for spec in backends.values()}):
            try:
                changes = asyncio.run(
                    _grade(console, writer, jobs, signature, kind, scratch, plan.sweep.concurrency)
                )
            except KeyboardInterrupt:
                console.print("Interrupted. Run the same command to grade the rest.")
                return INTERRUPTED
    return int(bool(refused) or any(each.failure for each in changes))


def _plan(store: Store, options: Options, scratch: Path) -> Plan:
    epoch = store.latest_epoch()
    if not (file := options.file or Path(epoch.file)).is_file():
        raise BadInput(f"the sweep file is no longer at {file}. Name it with --sweep")
    sandbox = preflight.sandbox_choice(options.sandbox)
    plan = load_plan(file, private_folder(scratch, "tasks"), sandbox, epoch.is_rehearsal)
    preflight.check_tasks(plan, store.folder or scratch)
    return plan


def _jobs(console: Console, plan: Plan, chosen: list[Record], kind: Kind, force: bool) -> tuple[Jobs, int]:
    """And how many cannot be graded."""
    cells, jobs, refused = {cell.attempt(1).cell: cell for cell in plan.cells}, [], 0
    for record in chosen:
        outcome, cell = record.outcome, cells.get(record.start.attempt.cell)
        if kind == "ruling":
            is_wanted = outcome.status == "quarantined"
        else:
            is_stale = force or outcome.status == "error" or (cell and cell.grader_hash != record.grader_hash)
            is_wanted = (
                bool(is_stale)
                and outcome.settled
                and outcome.status != "quarantined"
                and not record.was_failed
            )
        if is_wanted and (why := _why_not(record, cell)):
            console.print(f"{record.start.label}: cannot be graded again: {why}.", soft_wrap=True)
            refused += 1
        elif is_wanted and cell:
            jobs.append((record, cell))
    return jobs, refused


def _why_not(record: Record, cell: Cell | None) -> str | None:
    if cell is None:
        return "it is no longer in the sweep file"
    if cell.spec.task.is_grader_shared:
        return "its grader needs the agent's own sandbox. Give the task a separate one"
    if any(cell.identity[name] != record.start.identity.get(name) for name in ("prompt", "environment")):
        return "the task's prompt or environment has changed, and not only its grader"
    if record.outcome.scan is None or (record.outcome.status == "error" and record.outcome.scan != "clean"):
        return "its files were not all collected and scanned"
    return None


def _confirm_spend(console: Console, plan: Plan, jobs: Jobs, left: Decimal | None, yes: bool) -> None:
    gateways = [replace(cell.spec.gateway, agent=None) for _, cell in jobs]
    real = {each.name: each for gateway in gateways for each in gateway.providers if not each.is_rehearsal}
    if not real:
        return
    if problems := [*map(str, plan.providers.environment_problems(os.environ, real))]:
        raise BadInput("\n".join(problems))
    most = add_up(gateway.worst_case_dollars for gateway in gateways)
    if left is not None and most is not None and most > left:
        fix = "Raise `budget`, or grade fewer tries at a time"
        raise BadInput(
            f"that can cost {show_dollars(most)}, and {show_dollars(left)} of the budget is left. {fix}"
        )
    console.print(cost := f"Worst-case cost: {'unbounded' if most is None else show_dollars(most)}.")
    if not yes:
        consent.ask_to_spend(cost, {name: each.is_on_loopback for name, each in real.items()})


async def _grade(
    console: Console,
    writer: Writer,
    jobs: Jobs,
    signature: Signature,
    kind: Kind,
    scratch: Path,
    at_once: int,
) -> list[Change]:
    host, room = Host(scratch, os.environ), asyncio.Semaphore(at_once)

    async def grade(record: Record, cell: Cell) -> Change:
        async with room:
            work = Regrade(cell.spec, host, folder := Path(tempfile.mkdtemp(dir=scratch, prefix="try-")))
            change = await work.run(writer.store, record, cell.grader_hash)
            # Not in a thread: amendments are numbered in order, and this one must be stored even on Ctrl-C.
            writer.amend(signature.on(kind, {record.start.path: change}), work.evidence.folder)
            shutil.rmtree(folder, ignore_errors=True)
        console.print(describe_change(record, change), soft_wrap=True)
        return change

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(grade(record, cell)) for record, cell in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        await host.close()
    return [task.result() for task in tasks]
