"""`orchestrate check`: lints tasks, then runs their reference and empty answers. It calls no model."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from orchestrator.cli import preflight
from orchestrator.cli.placement import choose_backends
from orchestrator.cli.terminal import new_console
from orchestrator.config.network import unknown_keys
from orchestrator.config.plan import load_plan
from orchestrator.config.source import Source
from orchestrator.config.task_file import TaskFile
from orchestrator.config.tasks import find_task_folders, setups_of
from orchestrator.errors import BadInput
from orchestrator.scheduler.driver import Driver
from orchestrator.scheduler.janitor import janitor
from orchestrator.scheduler.resume import describe_epoch, find_remaining
from orchestrator.scheduler.runner import Runner
from orchestrator.scheduler.schedule import Schedule
from orchestrator.scheduler.scratch import open_scratch, private_folder
from orchestrator.store.reader import Store
from orchestrator.store.records import Record, Verdict
from orchestrator.store.writer import open_writer
from orchestrator.units import one_line

_REFERENCE, _NAIVE, _EMPTY = "reference answer", "naive answer", "empty answer"
_MISSING_PROGRAM = re.compile(r"^.*(: command not found|: not found|: No module named \S+)$", re.MULTILINE)
_COMPOSE_MISNAMES = ("docker-compose.yml", "compose.yaml", "compose.yml")


@dataclass(frozen=True)
class Options:
    sandbox: str | None
    image: str | None
    allow: list[str]


def run_check(paths: list[Path], options: Options) -> int:
    """2 if a task cannot be read, else 1 if one has a problem."""
    console, worst = new_console(), 0
    preflight.sandbox_choice(options.sandbox)
    for path in paths:
        if not path.is_dir() or not find_task_folders(path):
            raise BadInput(f"{path} holds no task. Name a folder with a task.toml in it")
    for folder in (folder for path in paths for folder in find_task_folders(path)):
        console.print(f"{folder}", style="bold", soft_wrap=True)
        try:
            problems, code = _check(console, folder.absolute(), options), 1
        except BadInput as error:
            problems, code = [str(error)], 2
        for line in [f"  problem: {problem}" for problem in problems] or ["  ok"]:
            console.print(line, soft_wrap=True)
        worst = max(worst, code if problems else 0)
    return worst


def _check(console: Console, folder: Path, options: Options) -> list[str]:
    source = Source(folder / "task.toml")
    file = source.parse(TaskFile)
    has_solution = (folder / "solution/solve.sh").is_file()
    for warning in _lint(folder, source, file, has_solution):
        console.print(f"  warning: {warning}", soft_wrap=True)
    models = [{"name": _REFERENCE, "agent": "oracle"}] * has_solution
    models += [{"name": _NAIVE, "agent": "naive"}] * (
        has_solution and (folder / "solution/naive.sh").is_file()
    )
    models += [{"name": _EMPTY, "agent": "nop"}]
    sweep = {"tasks": [str(folder)], "setups": sorted(setups_of(folder, file)), "models": models}
    settings = {"network": {"allow": options.allow}} | ({"image": options.image} if options.image else {})
    with open_scratch() as scratch:
        (private := private_folder(scratch, "check")).joinpath("options").write_text(
            json.dumps(sweep | settings, ensure_ascii=False)
        )
        plan = load_plan(private / "options", private / "tasks", options.sandbox)
        preflight.check_tasks(plan, private)
        chosen = choose_backends(console, plan.cells, scratch)
        with (
            janitor(scratch, {spec.kind for spec in chosen.values()}),
            open_writer(Store(private / "out")) as writer,
        ):
            writer.begin(describe_epoch(plan))
            jobs = find_remaining(plan, writer.store, []).placed(chosen, private / "out").jobs
            schedule = Schedule(jobs, plan.sweep.concurrency, tries=1)
            asyncio.run(Driver(schedule, writer, [], lambda: Runner(scratch)).run())
            records = writer.store.tries()[0]
            for record in records:
                console.print(f"  {_label(record)}: {_result(record)}", soft_wrap=True)
            return list(dict.fromkeys(_problems(records, private / "out")))


def _lint(folder: Path, source: Source, file: TaskFile, has_solution: bool) -> Iterator[str]:
    for key in unknown_keys(file):
        yield str(source.error(key, "is no key of Harbor's, and is ignored"))
    for name in _COMPOSE_MISNAMES:
        if (folder / "environment" / name).exists():
            yield f"environment/{name} is ignored. Harbor reads only docker-compose.yaml"
    if not has_solution:
        yield "there is no solution/solve.sh, so nothing shows that the task can be solved"


def _label(record: Record) -> str:
    return f"{record.start.attempt.model}, {record.start.attempt.setup}"


def _result(record: Record) -> str:
    outcome = record.outcome
    rewards = ", ".join(
        f"{key} {value:g}" for key, value in (outcome.rewards or {}).items() if not key.startswith("group:")
    )
    if outcome.lost_checks and record.start.attempt.model != _EMPTY:
        rewards += f" (lost {', '.join(outcome.lost_checks)})"
    return f"{rewards or outcome.status}; probes {outcome.probes or 'not reached'}"


def _problems(records: list[Record], out: Path) -> Iterator[str]:
    floors = {r.start.attempt.setup: r.outcome.rewards for r in records if r.start.attempt.model == _EMPTY}
    tops = {r.start.attempt.setup: r.outcome.reward for r in records if r.start.attempt.model == _REFERENCE}
    has_reference = len(floors) < len(records)
    for record in records:
        outcome, is_reference = record.outcome, record.start.attempt.model == _REFERENCE
        if outcome.rewards is None:
            yield f"{outcome.status}: {outcome.reason}"
            continue
        # After the empty answer, what is missing may be just what the agent should have made.
        output = (out / record.start.path / "grader/output.log").read_text(errors="replace")
        if (is_reference or not has_reference) and (missing := _MISSING_PROGRAM.search(output)):
            yield f"the grader lacks something that it calls: {one_line(missing[0])}"
        if is_reference and outcome.stop != "finished":
            log = (out / record.start.path / "agent.log").read_text(errors="replace")
            yield f"solve.sh ended on {outcome.stop}: {one_line(log[-300:])}"
        floor = floors[record.start.attempt.setup]
        if (
            is_reference
            and floor
            and not any(value > floor.get(key, 0) for key, value in outcome.rewards.items())
        ):
            yield f"the {_label(record)}, scores no higher than the empty answer"
        if is_reference and outcome.lost_checks:
            yield f"the {_label(record)}, loses checks"
        if record.start.attempt.model == _NAIVE:
            bounds = (
                Verdict(status="counted", rewards=floor).reward,
                outcome.reward,
                tops[record.start.attempt.setup],
            )
            known = [each for each in bounds if each is not None]
            if known != sorted(set(known)):
                yield f"the {_label(record)}, does not score between the empty and the reference answer"
