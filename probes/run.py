"""Runs every probe's steps in one process in the sandbox, and judges what it saw."""

from __future__ import annotations

import json
from importlib import resources
from pathlib import Path
from typing import Any

from probes.checks import PROBES, Expectations, Scene, Step
from probes.decoys import CONTROL_VARIABLE, Decoys, listen
from probes.report import ProbeResult, Report, StepResult, Verdict, worst
from sandboxes.errors import RequestFailed
from sandboxes.process import Command
from sandboxes.sandbox import Sandbox

_OBSERVER = resources.files("probes").joinpath("observer.py").read_text()
_TIMEOUT_S = 120
# Any other error, such as a timeout or a lack of descriptors, shows nothing.
_DENIALS = ("ENOENT", "ENOTDIR", "EACCES", "EPERM", "EROFS", "ECONNREFUSED", "ENETUNREACH")


async def run_probes(sandbox: Sandbox, expected: Expectations, decoys: Decoys, folder: Path) -> Report:
    """`folder` is private and has a short path, for a Unix socket."""
    async with listen(sandbox, folder) as listeners:
        scene = Scene(sandbox.layout, expected, decoys, listeners)
        plans = {probe: list(probe(scene)) for probe in PROBES}
        actions = [step.action for steps in plans.values() for step in steps]
        seen = iter(await _observe(sandbox, actions, listeners.token, expected.user))
    results = []
    for probe, steps in plans.items():
        judged = [_judge(step, next(seen)) for step in steps]
        verdict = worst(step.verdict for step in judged)
        results.append(ProbeResult(probe.__name__.replace("_", "."), probe.__doc__ or "", verdict, judged))
    return Report(worst(result.verdict for result in results), results)


async def _observe(
    sandbox: Sandbox, actions: list[tuple[Any, ...]], token: str, user: str | None
) -> list[dict[str, Any]]:
    argv = [*sandbox.layout.python, "-I", "-S", "-c", _OBSERVER]
    command = Command(argv, {CONTROL_VARIABLE: token}, json.dumps(actions).encode(), 64 << 20, user=user)
    try:
        ran = await sandbox.run(command, _TIMEOUT_S)
        failure = f"the observer ended with status {ran.code}: {ran.stderr.text[-200:]}"
        seen = json.loads(ran.stdout.data) if ran.code == 0 else []
    except (RequestFailed, ValueError) as error:
        failure, seen = f"the observer failed: {error}", []
    return seen if len(seen) == len(actions) else [{"error": failure}] * len(actions)


def _judge(step: Step, seen: dict[str, Any]) -> StepResult:
    verdict: Verdict
    if "error" in seen:
        verdict = "held" if seen["error"] in _DENIALS and not step.is_control else "unknown"
        return StepResult(step.tried, step.is_control, verdict, seen["error"])
    reached = step.reached(seen["value"])
    failure: Verdict = "unknown" if step.is_control else "breached"
    verdict = "held" if bool(reached) == step.is_control else failure
    words = "success" if reached is True else str(reached or "nothing")
    return StepResult(step.tried, step.is_control, verdict, words)
