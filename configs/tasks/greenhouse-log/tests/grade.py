"""Prints the share of benches that are right."""

import json
from pathlib import Path

EXPECTED = {"north": 8.0, "east": 10.0, "south": 12.5, "west": 7.0}


def is_right(bench):
    try:
        return abs(json.loads(Path("output/lowest.json").read_text())[bench] - EXPECTED[bench]) < 0.05
    except Exception:  # a missing or malformed answer is a wrong one, not a grader's failure
        return False


print(sum(map(is_right, EXPECTED)) / len(EXPECTED))
