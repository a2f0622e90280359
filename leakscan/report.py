"""What a scan found. A report names what leaked and never holds the value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["clean", "leak", "incomplete"]
Kind = Literal["canary", "key"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    label: str
    path: str
    inside: tuple[str, ...]  # the way through archives, outermost first
    encoding: str


@dataclass(frozen=True)
class Unread:
    path: str
    inside: tuple[str, ...]
    reason: str


@dataclass
class Report:
    looked_for: list[str] = field(default_factory=list)
    files: int = 0
    size_bytes: int = 0  # what was unpacked included
    findings: list[Finding] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return "leak" if self.findings else "incomplete" if self.unread else "clean"
