from datetime import datetime, time, timedelta

import pytest

from worldkit import Clock

FRIDAY = datetime(2027, 3, 12, 16, 0)
HOUR = timedelta(hours=1)


def test_events_happen_in_order_each_at_its_own_time():
    clock, seen = Clock(FRIDAY, per_message=HOUR), []

    def note():
        seen.append(clock.now - FRIDAY)

    clock.schedule(FRIDAY + 3 * HOUR, "late", note)
    clock.schedule(FRIDAY + HOUR, "early", lambda: clock.schedule(clock.now + HOUR, "caused", note))
    clock.schedule(FRIDAY - HOUR, "past", note)
    assert (clock.tick(), clock.wait(5 * HOUR), clock.wait(HOUR)) == (["early"], ["caused", "late"], [])
    assert seen == [0 * HOUR, 2 * HOUR, 3 * HOUR] and clock.now == FRIDAY + 7 * HOUR


def test_a_frozen_clock_stays():
    clock = Clock(FRIDAY, frozen=True, per_message=HOUR)
    clock.schedule(FRIDAY + HOUR, "never")
    assert (clock.tick(), clock.wait(9 * HOUR), clock.now) == ([], [], FRIDAY)


def test_working_time_skips_nights_and_weekends():
    clock = Clock(FRIDAY)
    assert clock.is_working_time and clock.after_work(HOUR) == FRIDAY + HOUR
    assert clock.after_work(10 * HOUR) == datetime(2027, 3, 16, 10)
    clock.wait(HOUR)
    assert not clock.is_working_time and clock.after_work(0 * HOUR) == datetime(2027, 3, 15, 9)


def test_impossible_times_are_refused():
    for options in ({"days": []}, {"days": [7]}, {"hours": (time(9), time(9))}, {"per_message": -HOUR}):
        with pytest.raises(ValueError):
            Clock(FRIDAY, **options)
    for duration in (-HOUR, timedelta.max):
        with pytest.raises(ValueError):
            Clock(FRIDAY).wait(duration)
