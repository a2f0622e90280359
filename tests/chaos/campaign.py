"""Deals faults out to sweeps, and runs each sweep again and again until it is whole."""

import asyncio
import math
import random
from collections import Counter

from tests.chaos.audit import cost, tries_in
from tests.chaos.faults import KINDS
from tests.chaos.study import DOLLARS, LAVISH, LAVISH_DOLLARS, RETRY_DOLLARS

# In answered calls, so that a busy machine meets the same faults as an idle one.
_GAPS = (0, 0, 1, 2, 3, 5, 8)
_CALLS_PER_ATTEMPT = 3
_SPARE_ATTEMPTS = 10
_LAST_RUNS = 4  # for a sweep to become whole, once it is left alone


def deal(count, dice):
    """The names of the faults, by sandbox and store. Each kind comes once before any comes twice."""
    names = dice.sample(list(KINDS), len(KINDS))[:count]
    names += dice.choices(list(KINDS), [kind.weight for kind in KINDS.values()], k=count - len(names))
    dice.shuffle(names)
    cheap, dear = ("bubblewrap", "folder"), ("docker", "s3")
    is_long = count > 2 * len(KINDS)
    hands = {place: [] for place in (dear, cheap, *[("docker", "folder"), ("bubblewrap", "s3")] * is_long)}
    for name in names:
        kind = KINDS[name]
        places = [place for place in hands if kind.needs in (None, *place)]
        # A killed driver's lock on S3 takes half a minute to lapse.
        hands[cheap if kind.is_fatal and not is_long else dice.choice(places)].append(name)
    return hands


class Campaign:
    """Against one sweep."""

    def __init__(self, world, names, dice):
        self.landed = Counter()
        self._world, self._waiting, self._dice = world, list(names), dice
        self._striking = {}  # by what each holds

    async def run(self):
        world, last_runs = self._world, 0
        while last_runs < _LAST_RUNS:
            last_runs += not self._waiting
            await world.start(await self._provide())
            try:
                await self._attack()
                await asyncio.gather(*self._striking.values())
            finally:
                for task in self._striking.values():
                    task.cancel()
                await asyncio.gather(*self._striking.values(), return_exceptions=True)
            if (await world.finish()).exit_code == 0 and not self._waiting:
                return

    async def _provide(self):
        """Adds attempts if the faults to come would find none. Returns the next run's budget."""
        study, records = self._world.study, await asyncio.to_thread(self._world.records)
        counted = {attempt for _, attempt, _ in tries_in(records, "counted")}
        if self._waiting:
            calls = len(self._waiting) * sum(_GAPS) // len(_GAPS)
            study.grow(len(counted) + _SPARE_ATTEMPTS + calls // _CALLS_PER_ATTEMPT)
        left = [model for _, model in study.expected.keys() - counted]
        # At last also for a lavish try that was lost, and has no record to be charged by yet.
        lavish = max(0, left.count(LAVISH) + (-1 if self._waiting else 1))
        charged = sum(cost(outcome) for _, _, outcome in tries_in(records))
        return math.ceil(charged + lavish * LAVISH_DOLLARS + len(left) * (DOLLARS + RETRY_DOLLARS)) + 1

    async def _attack(self):
        world = self._world
        # Rather on a resume, which has a killed run to clear up after.
        if (early := self._next(is_at_start=True)) and (world.has_begun_before or not self._next()):
            self._waiting.remove(early)
            await self._strike(early, self._own_dice())
        while name := self._next():
            kind = KINDS[name]
            if kind.holds in self._striking:
                await self._striking[kind.holds]
            if not await self._moment():
                return
            self._waiting.remove(name)
            self._striking[kind.holds] = striking = asyncio.create_task(self._strike(name, self._own_dice()))
            if kind.is_fatal:
                await striking

    def _next(self, is_at_start=False):
        return next((name for name in self._waiting if KINDS[name].is_at_start == is_at_start), None)

    async def _moment(self):
        """Waits for a random one at which a try is under way. False if the command ends first."""
        world = self._world
        due, pause_s = world.study.answered + self._dice.choice(_GAPS), self._dice.uniform(0, 0.5)
        while await world.until(lambda due=due: world.has_begun and world.study.answered >= due):
            await asyncio.sleep(pause_s)
            if await world.look():
                return not world.driver.has_ended
            due = world.study.answered + 1
        return False

    async def _strike(self, name, dice):
        if await KINDS[name].strike(self._world, dice):
            self.landed[name] += 1
            self._world.note(name)
        else:
            self._waiting.append(name)

    def _own_dice(self):
        return random.Random(self._dice.random())
