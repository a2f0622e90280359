"""Time as the caps count it: waiting for a provider's capacity is left out."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_NEGLIGIBLE_S = 0.1


@dataclass(eq=False)
class Wait:
    start: float
    end: float | None = None


class Clock:
    """One try's waits. Parallel calls that wait at the same time count once."""

    def __init__(self) -> None:
        self._for_capacity: list[Wait] = []
        self._for_us: list[Wait] = []

    def begin_wait(self, start: float) -> Wait:
        self._for_capacity.append(wait := Wait(start))
        return wait

    def excuse(self, start: float) -> None:
        """The time since `start` went on a call that broke. The retry allowance is what bounds those."""
        self._for_us.append(Wait(start, time.monotonic()))

    @contextmanager
    def held_up(self) -> Iterator[None]:
        """Around a wait for the driver, which is no more the agent's doing than an outage is."""
        self._for_us.append(wait := Wait(time.monotonic()))
        try:
            yield
        finally:
            wait.end = time.monotonic()
            if wait.end - wait.start < _NEGLIGIBLE_S:
                self._for_us.remove(wait)

    @property
    def capacity_wait_s(self) -> float:
        return _covered_s(self._for_capacity, 0.0)

    def excused_s(self, since: float) -> float:
        return _covered_s(self._for_capacity + self._for_us, since)


def _covered_s(waits: list[Wait], since: float) -> float:
    total, reached, now = 0.0, since, time.monotonic()
    for wait in sorted(waits, key=lambda wait: wait.start):
        end = now if wait.end is None else wait.end
        total += max(0.0, end - max(wait.start, reached))
        reached = max(reached, end)
    return total


class Stopwatch:
    def __init__(self, clock: Clock, limit_s: float | None) -> None:
        self._clock, self.limit_s = clock, limit_s
        self._start = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return max(0.0, time.monotonic() - self._start - self._clock.excused_s(self._start))

    @property
    def is_over(self) -> bool:
        return self.limit_s is not None and self.elapsed_s >= self.limit_s

    async def run_out(self) -> None:
        if self.limit_s is None:
            await asyncio.Event().wait()
        while self.limit_s is not None and (left_s := self.limit_s - self.elapsed_s) > 0:
            await asyncio.sleep(max(left_s, 0.01))
