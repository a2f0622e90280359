"""Settles a task's named checks: by missing files, by the grader's verdicts, and by readers."""

from __future__ import annotations

import hashlib
import json
import posixpath
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.attempt.environment import Means
from orchestrator.grading.readers import ask_readers
from orchestrator.grading.rewards import GraderFailed, read_small
from orchestrator.grading.rubric import CheckSpec, Rubric
from orchestrator.store.checks import Check, Reading
from orchestrator.units import one_line
from sandboxes.sandbox import Sandbox

VERDICTS = "checks.json"
_MAX_READ_BYTES = 200_000


@dataclass(frozen=True)
class Deliverables:
    missing: set[str]
    texts: dict[str, str]  # of those that readers are shown, if they are text and not too long
    hashes: dict[str, str]


async def take_deliverables(means: Means, sandbox: Sandbox, rubric: Rubric) -> Deliverables:
    """After test.sh, which may have turned a document into text."""
    places = {
        path: posixpath.join(sandbox.layout.work, path) for each in rubric.checks for path in each.reads
    }
    present = await sandbox.stamps(*places.values())
    taken = Deliverables({path for path, place in places.items() if place not in present}, {}, {})
    # In order, since the readers' shuffle is seeded with these.
    for path in sorted(places.keys() - taken.missing):
        with tempfile.TemporaryDirectory(dir=means.gateway.socket.parent) as folder:
            parent, name = posixpath.split(places[path].rstrip("/"))
            collected = await sandbox.collect(parent, Path(folder), 64 << 20, only=name)
            if (copy := Path(folder, name)).is_file() and not collected.unread:
                data = copy.read_bytes()
                taken.hashes[path] = hashlib.sha256(data).hexdigest()
                if len(data) <= _MAX_READ_BYTES and (text := _as_text(data)) is not None:
                    taken.texts[path] = text
    return taken


def _as_text(data: bytes) -> str | None:
    text = data.decode(
        "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace"
    )
    return None if "\0" in text else text


async def settle_checks(means: Means, rubric: Rubric, taken: Deliverables, logs: Path) -> list[Check]:
    """Raises GraderFailed. Without readers, the checks that ask a question are left out."""
    wanted = [each for each in rubric.checks if each.question is None or means.spec.gateway.readers]
    failed = {each.name: why for each in wanted if (why := _why_unreadable(each, taken))}
    by_code = [each.name for each in wanted if each.question is None and each.name not in failed]
    verdicts = _read_verdicts(logs / VERDICTS, by_code, rubric) if by_code else {}
    readings = await ask_readers(
        means, rubric, [e for e in wanted if e.question and e.name not in failed], taken.texts
    )
    checks = []
    for spec in wanted:
        files = [taken.hashes.get(path) for path in spec.reads]
        if spec.name in failed:
            checks.append(_check(spec, None, passed=False, by="missing", detail=failed[spec.name]))
        elif spec.question:
            checks.append(
                _check(
                    spec,
                    files,
                    passed=_agreed(readings[spec.name]),
                    by="models",
                    readings=readings[spec.name],
                )
            )
        else:
            passed, detail = verdicts[spec.name]
            detail = one_line(means.evidence.leaks.mask(detail), 1000)
            checks.append(_check(spec, None if detail else files, passed=passed, by="code", detail=detail))
    return checks


def _why_unreadable(spec: CheckSpec, taken: Deliverables) -> str | None:
    for path in spec.reads:
        if path in taken.missing:
            return f"{path} is missing"
        if spec.question and not taken.texts.get(path, "").strip():
            return f"{path} is empty, not a text file, or over {_MAX_READ_BYTES:,} bytes"
    return None


def _agreed(readings: list[Reading]) -> bool | None:
    verdicts = {each.passed for each in readings}
    return verdicts.pop() if len(verdicts) == 1 else None


def _check(spec: CheckSpec, files: list[str | None] | None, **found: Any) -> Check:
    # Readers may differ on one text from try to try, and it is still the same text.
    judged = files if spec.question and files else [files, found["passed"], found.get("detail")]
    basis = hashlib.sha256(json.dumps(judged).encode()).hexdigest()[:16]
    own = {name: getattr(spec, name) for name in ("name", "about", "group", "group_weight", "weight")}
    return Check(**own, **found, basis=basis)


def _read_verdicts(path: Path, needed: Collection[str], rubric: Rubric) -> dict[str, tuple[bool, str]]:
    if not path.exists():
        raise GraderFailed(f"it wrote no {VERDICTS} in $LOGS_DIR/verifier")
    try:
        written = json.loads(read_small(path))
    except (ValueError, RecursionError):
        written = None
    if not isinstance(written, dict):
        raise GraderFailed(f"its {VERDICTS} is not a JSON object")
    for name in written.keys() - {each.name for each in rubric.checks if each.question is None}:
        raise GraderFailed(
            f"its {VERDICTS} has `{one_line(name, 60)}`, which checks.toml does not leave to it"
        )
    verdicts = {}
    for name in needed:
        verdict = written[name] if isinstance(written.get(name), dict) else {"passed": written.get(name)}
        if not isinstance(verdict.get("passed"), bool):
            raise GraderFailed(f"its {VERDICTS} says neither true nor false of `{name}`")
        verdicts[name] = (bool(verdict["passed"]), str(verdict.get("detail") or ""))
    return verdicts
