"""A task with named checks, and readers for it."""

import json

from tests.support.bench import model
from tests.support.provider import Answer

CHECKS = """
[groups]
figures = 3
letter = 1

[[checks]]
name = "sum"
group = "figures"
about = "The sum is 42"
reads = ["answer"]
weight = 2

[[checks]]
name = "unit"
group = "figures"
reads = ["unit"]

[[checks]]
name = "sorry"
group = "letter"
reads = ["letter"]
question = "Does it apologise?"

[[references]]
folder = "kind"
passes = { sorry = true }

[[references]]
folder = "curt"
passes = { sorry = false }
"""
GRADER = """
exec python3 - <<'END'
import json, os, pathlib
def read(name):
    return pathlib.Path(name).read_text().strip() if os.path.exists(name) else None
verdicts = {"sum": {"passed": read("answer") == "42", "detail": f"it says {read('answer')}"}}
verdicts["unit"] = read("unit") in ("kg", None)
pathlib.Path(os.environ["LOGS_DIR"], "verifier/checks.json").write_text(json.dumps(verdicts))
END
"""
READERS = {"models": [model("Strict", model="strict"), model("Lenient", "responses", model="lenient")]}
_APOLOGIES = {"strict": ("sorry",), "lenient": ("sorry", "regret")}


def checked_task(bench, name="t", grader=GRADER, files=None, **options):
    own = {
        "tests/checks.toml": CHECKS,
        "tests/kind/letter": "We are sorry.",
        "tests/curt/letter": "No refund.",
    }
    return bench.task(name, grader=grader, files=own | (files or {}), **options)


def writer(name="M", **files):
    code = f"for name, text in {files!r}.items(): open(name, 'w').write(text)"
    return {"name": name, "agent": {"command": ["python3", "-c", code]}}


def batch_of(seen):
    return json.loads((seen.body.get("messages") or seen.body["input"])[-1]["content"])


def read(seen):
    """Stands in for a model that reads."""
    words, batch = _APOLOGIES[seen.body["model"]], batch_of(seen)
    answers = {
        letter: {
            "sorry": {
                "why": "I looked.",
                "answer": "Yes" if any(w in files["letter"] for w in words) else "no",
            }
        }
        for letter, files in batch["documents"].items()
    }
    return Answer(f"Here you are:\n```json\n{json.dumps(answers, indent=1)}\n```")
