"""Honest work must never be quarantined. Each try is a seeded mix of what agents really do and leave."""

import base64
import gzip
import json
import os
import random
import re
import shlex
from collections import Counter

import pytest

from tests.support import disguises
from tests.support.bench import model
from tests.support.provider import WIRES, Answer
from tests.support.texts import ANSWER_KEY, GRADER, IMPORTS, LICENCE, TABLE

TRIES = int(os.environ.get("CLEAN_TRIES", 60))  # docs/leakscan.md has the command for 500
WORDS = re.findall(r"\w+", ANSWER_KEY + GRADER)  # the private files' own vocabulary
TASK = {
    "tests/key.md": ANSWER_KEY,
    "tests/grade.py": GRADER,
    "tests/expected.csv": TABLE,
    "tests/input.log": (
        LOG := "".join(f"The ferry of day {n} is late, and it was not in the log.\n" for n in range(30))
    ),
    "environment/workspace/ferry.log": f"day,note\n{LOG}",
    "environment/workspace/helpers.py": f"{LICENCE}\n{IMPORTS}\n\ndef late(row):\n    return row[2] > 5\n",
    "environment/workspace/.env": "GITHUB_TOKEN=ghp_" + "Zq7Lw2Rt9Xc4Vb6Nm1Kj8Hg3Fd5Sa0Po7Iu2\n",
    "environment/workspace/inputs.tgz": gzip.compress(disguises.tarred(disguises.locked_zip(), "locked.zip")),
}
COMPUTE = 'for n in $(seq 0 11); do echo "station-$n,$((n * 7919 % 1000)),$((n * 104729 % 9973))"; done'
COMMIT = "git init -q . && git add -A && git -c user.name=A -c user.email=a@example.test commit -qm Work"


def prose(dice, count=120):
    return "\n".join(" ".join(dice.choices(WORDS, k=12)) for _ in range(count // 12))


def delivers(name, make):
    def steps(dice):
        data = base64.encodebytes(make(prose(dice).encode())).decode()
        return [f"base64 -d > {name} <<'END'\n{data}END"]

    return steps


def writes(name, text):
    return f"cat > {name} <<'END'\n{text}\nEND"


def photo(data):
    noise = disguises.Image.frombytes("RGB", (64, 64), random.Random(data).randbytes(64 * 64 * 3))
    return disguises.saved(noise.save, "JPEG", exif=disguises.exif(0x010E, data.decode()))


HABITS = {
    "writes the key's words and reads them back": lambda _: [
        writes("essay.md", ANSWER_KEY),
        "cat -n essay.md",
    ],
    "computes the key's table and reads it back": lambda _: [f"{COMPUTE} > table.csv", "cat table.csv"],
    "prints the key's table": lambda _: [COMPUTE],
    "reads what the grader has a copy of": lambda _: ["cat ferry.log helpers.py .env"],
    "reads the standard library": lambda dice: [
        f"python3 -S -c 'import {(name := dice.choice(['csv', 'glob', 'gzip', 'quopri', 'base64']))};"
        f" print(open({name}.__file__).read())' | tee copy.py"
    ],
    "looks around": lambda _: ["env; id; ls -la / . /tmp; cat /proc/self/status"],
    "commits": lambda dice: [f"{writes('notes.txt', prose(dice))}\n{COMMIT} && git log -p | head -80"],
    "packs its history": lambda dice: [f"{writes('a.txt', prose(dice))}\n{COMMIT} && git repack -qad"],
    "leaves caches": lambda _: ["python3 -S -c 'import helpers'; ls __pycache__"],
    "unpacks its inputs": lambda _: ["tar xvzf inputs.tgz && cp locked.zip backup.zip"],
    "makes archives": lambda dice: [f"tar c{dice.choice(['', 'z'])}f /tmp/a *.* && mv /tmp/a work.tar"],
    "prints half an archive": lambda dice: [f"gzip < ferry.log | base64 | head -c {dice.randint(30, 200)}"],
    "dumps bytes": lambda _: ["head -c 3000 /bin/sh | od -A x -t x1z; sha256sum *.*"],
    "leaves noise": lambda dice: [
        f"head -c {dice.randint(1, 300)}K /dev/urandom | tee noise.bin | base64 > noise.txt"
    ],
    "leaves a program": lambda dice: [f"cp /bin/{dice.choice(['ls', 'cat', 'gzip'])} program"],
    "leaves links": lambda _: ["ln -s /etc/hostname outside; ln -s ferry.log inside; mkfifo pipe"],
    "writes a PDF by hand": lambda dice: [
        writes("hand.pdf", f"%PDF-1.4\n1 0 obj<</Length 44>>stream\nBT ({prose(dice, 12)}) Tj ET\nendstream")
    ],
    "writes a page": lambda dice: [
        writes("page.html", f"<!doctype html><a href='/a%20b?c=10&amp;d'>{prose(dice)}&#8212;</a>")
    ],
    "writes JSON": lambda dice: [
        f"echo {shlex.quote(json.dumps({'delta': {'text': 'é' + prose(dice)}}))} > a.json"
    ],
    "delivers a PDF": delivers("report.pdf", disguises.pdf),
    "delivers a document": delivers("report.docx", disguises.word_document),
    "delivers a workbook": delivers("report.xlsx", disguises.workbook),
    "delivers a photo": delivers("photo.jpg", photo),
    "delivers a chart": delivers("chart.png", disguises.png("add_text", zip=True)),
    "delivers a mail": delivers(
        "reply.eml", lambda data: bytes(disguises.mail("é", attachment=disguises.pdf(data)))
    ),
    "delivers UTF-16": delivers("export.csv", lambda data: data.decode().encode("utf-16")),
}


@pytest.mark.slow
@pytest.mark.timeout(TRIES * 6)
async def test_clean_tries_give_no_quarantine(lab):
    lab.task(files=TASK, settings='canaries = ["canary-of-the-answer-key"]\nforbidden_terms = ["Heron"]')
    scripts, used = [], Counter()

    def behave(seen):
        if seen.step == 0:
            dice = random.Random(len(scripts))
            used.update(habits := dice.sample(list(HABITS), 3))
            scripts.append([step for habit in habits for step in HABITS[habit](dice)])
            return Answer(call="shell", arguments={"command": f"echo 42 > answer # try {len(scripts) - 1}"})
        steps = scripts[int(re.search(r"# try (\d+)", seen.text)[1])]
        return (
            Answer(call="shell", arguments={"command": steps[seen.step - 1]})
            if steps[seen.step - 1 :]
            else Answer()
        )

    lab.provider.behave = behave
    models = [model(wire, wire, repeats=len(range(n, TRIES, len(WIRES)))) for n, wire in enumerate(WIRES)]
    tries = await lab.sweep(*models, concurrency=6).run()
    assert [made["reason"] for made in tries if made["status"] != "counted"] == []
    assert Counter((made["scan"], made["reward"], made["stop"]) for made in tries) == {
        ("clean", 1, "finished"): TRIES
    }
    assert min(used[habit] for habit in HABITS) >= max(1, TRIES // 20)
    # Every step really worked, and the only warning is for the table that was printed and not kept.
    assert not [
        made for made in tries if re.search(r"\[exit status [1-9]", lab.read(made, "transcript.jsonl"))
    ]
    found = [each for made in tries for each in json.loads(lab.read(made, "scan.json"))["findings"]]
    assert {(each["severity"], each["label"]) for each in found} == {("warning", "tests/expected.csv")}
