"""`orchestrate sweep`."""

from __future__ import annotations

import asyncio
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from orchestrator.cli import preflight
from orchestrator.cli.placement import choose_backends
from orchestrator.cli.progress import open_progress
from orchestrator.cli.terminal import new_console, show_results
from orchestrator.config.plan import Plan, load_plan
from orchestrator.errors import INTERRUPTED, BadInput, OrchestratorError
from orchestrator.report.results import load_results
from orchestrator.scheduler.driver import Driver
from orchestrator.scheduler.embedded_ray import embedded_ray
from orchestrator.scheduler.resume import Remaining, describe_epoch, find_remaining
from orchestrator.scheduler.schedule import Schedule
from orchestrator.scheduler.scratch import open_scratch, private_folder
from orchestrator.store.reader import DRIVER_LOST, Store
from orchestrator.store.records import Record
from orchestrator.store.writer import Writer, open_writer

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_sweep(file: Path, out: str | None, sandbox: str | None, dry_run: bool, yes: bool) -> int:
    console = new_console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_scratch() as scratch:
        plan = load_plan(file, private_folder(scratch, "tasks"), preflight.sandbox_choice(sandbox))
        folder = _out_folder(out, plan)
        store = Store(folder)
        problems = [str(problem) for problem in plan.providers.environment_problems(os.environ)]
        if problems and not dry_run:
            raise BadInput("\n".join(problems))
        if not problems:
            preflight.check_tasks(plan, folder)
        remaining = find_remaining(plan, store, store.records_with_lost())
        preflight.show_plan(console, plan, remaining, folder, in_detail=dry_run)
        if dry_run:
            for line in (*(f"Note: {problem}." for problem in problems), "Dry run: nothing was started."):
                console.print(line, soft_wrap=True)
            return 0
        backends = choose_backends(console, [job.cell for job in remaining.jobs], scratch)
        if not yes:
            preflight.confirm(plan, remaining)
        with open_writer(store) as writer:
            # Again, now that nobody else can write.
            remaining = find_remaining(plan, store, store.records_with_lost()).placed(backends, store.root)
            records, unfinished = store.tries()
            records += [writer.commit_lost(start, DRIVER_LOST) for start in unfinished]
            writer.begin(describe_epoch(plan))
            is_interrupted = bool(remaining.jobs) and _drive(
                console, plan, remaining, writer, records, scratch
            )
    results = load_results(store)
    console.print()
    show_results(console, results)
    if is_interrupted:
        console.print("Interrupted. Run the same command to resume.")
        return INTERRUPTED
    return 0 if results.is_complete else 1


def _out_folder(written: str | None, plan: Plan) -> Path:
    if written is None:
        return Path("runs", plan.name.replace("/", "-").lstrip(".")[:60] or "sweep")
    if "://" in written or not written or os.path.isfile(written):
        raise BadInput(f"--out: `{written}` is not supported. Name a folder")
    return Path(written)


def _drive(
    console: Console, plan: Plan, remaining: Remaining, writer: Writer, earlier: list[Record], scratch: Path
) -> bool:
    """Whether it was interrupted."""
    schedule = Schedule(remaining.jobs, plan.sweep.concurrency, plan.sweep.retry.tries, remaining.budget_left)
    specs = [job.cell.spec for job in remaining.jobs]
    libraries = {
        spec.gateway.agent.provider.api
        for spec in specs
        if spec.agent.kind == "builtin" and spec.gateway.agent
    }
    libraries |= {"mcp" for spec in specs if spec.task.services or spec.task.mcp_servers}
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signals = _Signals()
    with embedded_ray(scratch, {spec.backend.kind for spec in specs}, libraries) as new_runner:
        signals.catch()  # Ray has put in handlers of its own
        with open_progress(console, remaining.planned, remaining.planned - len(remaining.jobs)) as view:
            driver = Driver(schedule, writer, earlier, new_runner, view)
            asyncio.run(_until_signalled(driver, signals, console))
    return signals.count > 0


class _Signals:
    """Counts them, and raises nothing: an exception within Ray's start would leave its processes behind."""

    def __init__(self) -> None:
        self.count = 0
        self._caught = [
            each for each in _SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
        ]
        self.catch()

    def catch(self) -> None:
        for number in self._caught:
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


async def _until_signalled(driver: Driver, signals: _Signals, console: Console) -> None:
    if signals.count:
        return
    running = asyncio.create_task(driver.run())
    while not (await asyncio.wait([running], timeout=0.1))[0]:
        if signals.count and not driver.is_interrupted:
            driver.interrupt()
            console.print("Stopping the running tries. Press Ctrl-C again to skip the wait.")
            signals.count = 1  # one keypress can arrive twice, through a wrapper such as make or uv
        elif signals.count > 1:
            running.cancel()
            await asyncio.wait([running])
            return
    with suppress(*([OrchestratorError] if signals.count else [])):  # the signal may have reached Ray too
        running.result()
