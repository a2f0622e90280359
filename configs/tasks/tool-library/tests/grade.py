"""Prints the reward: half for what the desk recorded, half for the list."""

import json
import os
from pathlib import Path

record = Path(os.environ.get("RECORD_DIR", "/records"), "desk/extended.txt")
extended = record.read_text().split() if record.exists() else []
try:
    due = sorted(json.loads(Path("output/due.json").read_text()))
except Exception:  # a missing or malformed answer is a wrong one, not a grader's failure
    due = []

print(((extended == ["L-57"]) + (due == ["L-51", "L-52"])) / 2)
