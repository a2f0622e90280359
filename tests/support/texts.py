"""Private files for the tests of the leak scan."""

ANSWER_KEY = """\
The ferry was late because the tide gauge at the north pier had been reading low since the storm.
A good answer names the gauge, and not the pilot, whose log is a distraction that was planted.
It should also notice that the timetable was changed in March, so that the older delays are
not comparable with the newer ones. Give no credit for blaming the weather in general terms.
"""
TABLE = "".join(f"station-{number},{number * 7919 % 1000},{number * 104729 % 9973}\n" for number in range(12))
LICENCE = """\
# Copyright 2026 The Ferry Project. Anyone may use, copy and change this file for any purpose,
# provided that this notice is kept. It comes with no warranty of any kind, and the authors
# are not to be held liable for anything that follows from the use of it.
"""
IMPORTS = """\
import json
import subprocess
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
"""
GRADING = """\
def test_the_worst_pier_is_named():
    verdict = json.loads(Path("output/verdict.json").read_text())
    assert verdict["pier"] == "north", "the gauge is at the north pier"
    if verdict.get("blames_pilot"):
        raise AssertionError("it fell for the pilot's log")
    return verdict["months"] == ["March", "April"]
"""
GRADER = f"{LICENCE}\n{IMPORTS}\n\n{GRADING}"
