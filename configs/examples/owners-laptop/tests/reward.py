"""Prints the reward for Harbor, which knows nothing of checks: the weighted mean of the groups."""

import json
import os
import tomllib
from pathlib import Path

declared = tomllib.loads(Path(__file__).with_name("checks.toml").read_text("utf-8"))
found = json.loads(Path(os.environ.get("LOGS_DIR", "/logs"), "verifier/checks.json").read_text())
scores = {}
for check in (each for each in declared["checks"] if "question" not in each):
    passed = found[check["name"]]["passed"] and all(map(os.path.exists, check.get("reads", [])))
    scores.setdefault(check["group"], []).append((passed, check.get("weight", 1)))


def mean(pairs):
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)


print(mean([(mean(pairs), declared["groups"][group]) for group, pairs in scores.items()]))
