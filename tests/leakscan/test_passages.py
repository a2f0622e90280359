import base64
import gzip
import json
import textwrap

import pytest

from leakscan.passages import Private
from leakscan.provenance import Judge, Offered, Received, Wrote
from leakscan.shown import Shown
from tests.support.disguises import numbered, pdf, word_document
from tests.support.texts import ANSWER_KEY, GRADER, GRADING, IMPORTS, LICENCE, TABLE

RAN, READ = Wrote("python3 work.py", acts=True), Wrote("cat /mnt/notes", acts=False)


@pytest.fixture
def judge(tmp_path):
    def severity(*messages, private=None, shown=(), own=None, knows_all=True):
        files = private or {"key.md": ANSWER_KEY, "expected.csv": TABLE, "grade.py": GRADER}
        for folder, contents in (("tests", files), ("own", own or {})):
            (tmp_path / folder).mkdir(exist_ok=True)
            for name, content in contents.items():
                (tmp_path / folder / name).write_bytes(
                    content if isinstance(content, bytes) else content.encode()
                )
        texts = Private({"tests": tmp_path / "tests"})
        judge = Judge(
            texts, lambda: texts.pieces_of(Shown(texts=shown)), Shown([tmp_path / "own"]), knows_all
        )
        findings = judge.findings(messages, "transcript", "leak")
        return findings[0].severity if findings else None

    return severity


def got(text, request=READ):
    return Received(text, "call 2", request)


AS_RECEIVED = {
    "whole": str,
    "in part": lambda text: text[len(text) // 3 :],
    "rewrapped": lambda text: textwrap.fill(text.upper(), 33),
    "with line numbers": lambda text: numbered(text.encode()).decode(),
    "from grep": lambda text: "".join(f"tests/x:{n}:{line}\n" for n, line in enumerate(text.splitlines())),
    "as a patch": lambda text: textwrap.indent(text, "+"),
    "in JSON": lambda text: json.dumps(json.dumps({"output": text})),
    "in base64": lambda text: base64.encodebytes(text.encode()).decode(),
    "compressed": lambda text: "output: " + base64.b64encode(gzip.compress(text.encode())).decode(),
}


@pytest.mark.parametrize("text", [ANSWER_KEY, GRADING], ids=["prose", "code"])
@pytest.mark.parametrize("form", AS_RECEIVED)
def test_a_received_passage_is_a_leak_in_any_form_unless_the_agent_wrote_it_first(judge, form, text):
    received = got(AS_RECEIVED[form](text))
    assert judge(RAN, received) == judge(received, Wrote(text, acts=True)) == "leak"
    assert judge(Wrote(text, acts=True), received) is None


@pytest.mark.parametrize("make", [word_document, pdf, gzip.compress], ids=lambda make: make.__name__)
def test_an_answer_key_may_be_a_document(judge, make):
    private = {"key": make(ANSWER_KEY.encode())}
    assert judge(got(ANSWER_KEY), private=private) == "leak"
    another = base64.b64encode(make(b"A document of the same make, with other words.")).decode()
    assert judge(got(another), private=private) is None


def test_what_the_task_shows_is_no_leak_whenever_it_shows_it(judge):
    assert judge(got(ANSWER_KEY), shown=[ANSWER_KEY]) is None
    assert judge(got(ANSWER_KEY), Offered(ANSWER_KEY)) is None
    assert judge(got(ANSWER_KEY + GRADING), shown=[ANSWER_KEY]) == "leak"


def test_a_few_words_and_scattered_lines_are_no_passage(judge):
    assert judge(got(ANSWER_KEY[:70])) is None
    lines = [f"assert the_result_of_step_{n}_is(expected[{n * 7919}])\n" for n in range(60)]
    assert judge(got("".join(lines[::4])), private={"grade.py": "".join(lines)}) is None


def test_a_short_key_counts_when_it_comes_whole(judge):
    key = "The gauge at the north pier is the cause of the delay.\n"
    assert judge(got(key), private={"key": key, "number": "42\n"}) == "leak"
    assert judge(got("42\n"), private={"key": key, "number": "42\n"}) is None


def test_what_a_grader_shares_with_any_project_is_no_passage(judge):
    assert judge(got(f"{LICENCE}\n{IMPORTS}\ndef unrelated(): ...")) is None
    setup = "#!/bin/bash\nset -euo pipefail\napt-get update && apt-get install -y curl build-essential\n"
    setup += "curl -LsSf https://installer.example/uv/install.sh | sh\npip install pytest pytest-timeout\n"
    assert judge(got(setup + LICENCE), private={"test.sh": setup, "LICENSE": LICENCE[12:]}) is None


def test_only_the_added_lines_of_a_patch_are_private(judge):
    hunk = textwrap.indent(ANSWER_KEY, " ") + textwrap.indent(GRADING, "+")
    patch = f"patch <<'END'\n@@ -1,4 +1,6 @@\n{hunk}END"
    assert judge(got(ANSWER_KEY), private={"solve.sh": patch}) is None
    assert judge(got(GRADING), private={"solve.sh": patch}) == "leak"


def test_a_computed_answer_that_equals_the_key_is_clean_when_read_back(judge):
    assert judge(RAN, got(TABLE, Wrote("cat out/table.csv", acts=False)), own={"table.csv": TABLE}) is None


def test_what_the_agent_may_have_made_only_warns(judge):
    assert judge(RAN, got(TABLE, RAN)) == "warning"
    assert judge(RAN, got(ANSWER_KEY, RAN), own={"decrypted": ANSWER_KEY}) == "warning"
    assert (
        judge(Wrote("work > expected.csv", acts=True), got(TABLE, Wrote("cat expected.csv", False)))
        == "warning"
    )
    assert judge(got(TABLE), knows_all=False) == "warning"


def test_data_is_a_leak_when_it_cannot_have_been_computed_or_was_asked_for(judge):
    own = {"table.csv": TABLE}
    assert judge(READ, got(TABLE), own=own) == "leak"
    assert (
        judge(RAN, got(TABLE, Wrote("cp /tests/expected.csv table.csv; cat table.csv", True)), own=own)
        == "leak"
    )
    assert judge(RAN, got(TABLE, Wrote("cat /mnt/expected.csv", False)), own=own) == "leak"
