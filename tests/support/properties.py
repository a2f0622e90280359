"""What the tests of bad input share: their number of examples, some strategies, and a clock."""

import copy
import itertools
import os
import time
from contextlib import contextmanager

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# HUNT=50 runs 50 times as many examples, and new ones each time.
_HUNT = int(os.environ.get("HUNT", "0"))


def examples(count):
    return settings(
        max_examples=count * (_HUNT or 1),
        derandomize=not _HUNT,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def chunks(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if end > start]


CUTS = st.lists(st.integers(0, 1 << 20), max_size=12)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


REMOVED = object()


def edited(document, path, value):
    """A copy, with `value` at `path`."""
    if not path:
        return {} if value is REMOVED else value
    document = copy.copy(document)
    if len(path) == 1 and value is REMOVED:
        del document[path[0]]
    else:
        document[path[0]] = edited(document[path[0]], path[1:], value)
    return document


@st.composite
def mutants(draw, document, values):
    """Wholly random input fails the first check. This is right but for a few places, and so gets further."""
    for _ in range(draw(st.integers(1, 3))):
        path = draw(st.sampled_from(list(places(document))[1:] or [()]))
        document = edited(document, path, draw(st.just(REMOVED) | values))
    return document


@contextmanager
def quickly(cpu_s=5):
    """CPU time, which a loaded machine hardly changes."""
    started = time.process_time()
    yield
    assert time.process_time() - started < cpu_s
