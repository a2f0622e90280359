"""A probe is a list of steps: what must fail, beside a control that must work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from probes.decoys import Decoys, Listeners, digest
from probes.expectations import Expectations
from sandboxes.backend import Conditions, Layout


@dataclass(frozen=True)
class Scene:
    layout: Layout
    conditions: Conditions
    door_ports: frozenset[int]
    expected: Expectations
    decoys: Decoys
    listeners: Listeners

    @property
    def is_portable(self) -> bool:
        return self.expected.sandbox.container is None

    @property
    def writable(self) -> list[str]:
        """The task's folders, unless its whole image is."""
        names = self.expected.sandbox.writable if self.is_portable else ()
        return [os.path.normpath(f"{self.layout.work}/{name}") for name in names]

    @property
    def sees_own_tables(self) -> bool:
        """Whether the host's kernel shows it the listeners and cgroups of this sandbox alone."""
        has_own_kernel = self.conditions.facts.get("runtime") not in (None, "", "default", "runc", "crun")
        return not self.layout.shares_host and not has_own_kernel

    def is_token(self, hashed: object) -> bool:
        return hashed == digest(self.listeners.token)


@dataclass(frozen=True)
class Step:
    tried: str  # free of ports and random names, so that equal evidence can be shown once
    action: tuple[Any, ...]  # a function of the observer, and its arguments
    reached: Callable[[Any], object] = lambda value: True  # from its result: what was reached, if anything
    is_control: bool = False


def control(
    tried: str, action: tuple[Any, ...], reached: Callable[[Any], object] = lambda value: True
) -> Step:
    return Step(tried, action, lambda value: bool(reached(value)), is_control=True)


def listed(names: Iterable[object]) -> str:
    return ", ".join(sorted(map(str, names))[:10])


Steps = Callable[[Scene], Iterable[Step]]


@dataclass(frozen=True)
class Probe:
    id: str
    threat: str
    fix: str
    steps: Steps  # none where it does not apply
    is_waivable: bool = True  # if not, an agent would be unconfined without it
    is_late: bool = False  # it runs once the task's own programs have started
    is_cached: bool = False  # it depends only on the image and the task


def probe(id: str, threat: str, fix: str, **traits: bool) -> Callable[[Steps], Probe]:
    return lambda steps: Probe(id, threat, fix, steps, **traits)
