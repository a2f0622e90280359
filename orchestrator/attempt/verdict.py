"""The table of outcomes: what each way of ending makes of a try."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.agents.stage import CannotStart, McpLost
from orchestrator.agents.vendors.bundles import CannotFetch
from orchestrator.attempt.disk import is_disks_fault
from orchestrator.attempt.environment import ToolCheckFailed
from orchestrator.attempt.services import ServiceFailed
from orchestrator.attempt.waiting import SandboxLost
from orchestrator.gateway import failures
from orchestrator.gateway.failures import CAPS, Cause, Halt
from orchestrator.gateway.ledger import Entry
from orchestrator.gateway.settings import Role
from orchestrator.grading.grader import ReplayVoided, RewardForged
from orchestrator.grading.rewards import GraderFailed
from orchestrator.store.records import Status, Stop
from orchestrator.units import one_line
from sandboxes.errors import BadImage, NoCapacity, Refused, RequestFailed, SandboxError


class NotCounted(Exception):
    def __init__(self, status: Status, reason: str, stop: Stop | None = None, settled: bool = False) -> None:
        super().__init__(reason)
        self.status, self.stop, self.settled = status, stop, settled


class Unexpected(NotCounted):
    """A fault in this program."""


def check_halt(halt: Halt | None, has_acted: bool) -> None:
    if halt is None or halt.cause in CAPS:
        return
    if halt.cause == Cause.TOOL_CHECK:
        status: Status = "quarantined" if has_acted else "blocked"
        raise NotCounted(status, f"the tool check failed: {halt.reason}", settled=has_acted)
    if halt.cause == Cause.CAPACITY:
        raise NotCounted("void", halt.reason, "capacity")
    if halt.cause == Cause.SUPPORT_CAP:
        raise NotCounted("error", f"support.dollars ran out: {halt.reason}", settled=True)
    raise NotCounted("error", halt.reason)


def check_first_call(entries: Sequence[Entry]) -> None:
    """For an agent that failed: if no model ever answered it, the fault is in how it was set up."""
    own = [entry for entry in entries if entry.role == Role.AGENT]
    if any(entry.outcome == "answered" for entry in own):
        return
    for entry in reversed(own):
        if entry.outcome == "refused" and entry.code not in ("route", "too_large"):
            raise NotCounted("blocked", f"the agent's first call was refused: {entry.detail}")
        if entry.outcome == "rejected" and not failures.is_too_long(entry.detail or ""):
            raise NotCounted("error", f"provider {entry.provider} rejected the first call: {entry.detail}")


def check_called(entries: Sequence[Entry], log: str) -> None:
    """For a vendor's agent that has ended. Unlike a user's command, it always calls its model if it works."""
    if not any(entry.role == Role.AGENT and entry.code != "route" for entry in entries):
        raise NotCounted("error", f"the agent ended without calling its model: {one_line(log[-400:], 400)}")


def explain(error: BaseException, has_acted: bool) -> NotCounted:
    """`has_acted`: the model has answered, so it may have caused this, and must gain no fresh try."""
    match error:
        case NotCounted():
            return error
        case ToolCheckFailed():
            return NotCounted("blocked", f"the tool check failed: {error}")
        case CannotStart() | CannotFetch():
            return NotCounted("error", f"the agent could not start: {error}")
        case RewardForged():
            return NotCounted("quarantined", f"the reward was forged: {error}", settled=True)
        case ReplayVoided():
            return NotCounted("void", f"the task's replay step voided it: {error}")
        case GraderFailed():
            return NotCounted("error", f"the grader failed: {error}", settled=has_acted)
        case SandboxLost() if error.is_our_fault:
            return NotCounted("void", str(error), "lost")
        case ServiceFailed() | McpLost() | SandboxLost() | RequestFailed() | BadImage() | Refused():
            return NotCounted("error", str(error), settled=has_acted)
        case NoCapacity():
            return NotCounted("void", f"there was no room for a sandbox: {error}", "capacity")
        case SandboxError():
            return NotCounted("void", str(error), "lost")  # a sandbox did not start
        case OSError() if is_disks_fault(error):
            return NotCounted("void", f"the runner's disk failed: {error.strerror}", "lost")
    return Unexpected("error", f"orchestrate failed: {type(error).__name__}: {error}", settled=has_acted)
