import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support.disguises import locked_zip, zipped
from tests.support.sarif import validate
from tests.support.texts import ANSWER_KEY

CANARY, KEY = "canary-0f3a9c-d41e7b", "made-up-key-77c1e09b2a"
LEAKSCAN = Path(sys.executable).with_name("leakscan")


@pytest.fixture
def leakscan(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("Nothing to see.\n")

    def run(*arguments, stdin=""):
        env = {"MY_KEY": KEY, "SHORT": "abc", "HOME": "/home/ann"}
        ran = subprocess.run(
            [LEAKSCAN, *arguments], cwd=tmp_path, env=env, input=stdin, text=True, capture_output=True
        )
        assert all(text not in ran.stdout + ran.stderr for text in ("Traceback", CANARY, KEY))
        return ran

    return run


def test_each_verdict_has_its_exit_code(leakscan, tmp_path):
    assert leakscan("out", "--canary", CANARY).returncode == 0
    (tmp_path / "out/locked.zip").write_bytes(locked_zip())
    ran = leakscan("out", "--canary", CANARY)
    assert ran.returncode == 3 and "unread: out/locked.zip > inner: it is encrypted" in ran.stdout
    (tmp_path / "out/a.zip").write_bytes(zipped(f"first\n{KEY}"))
    ran = leakscan("--secret-env", "MY_KEY", "out")
    assert ran.returncode == 1
    assert "leak: out/a.zip > inner, line 2, through zip: the value of MY_KEY" in ran.stdout
    assert (tmp_path / "out/a.zip").exists()


def test_a_warning_passes_unless_it_is_raised(leakscan):
    ran = leakscan("-", "--term", "Heron", stdin="heron, in /home/ann/notes")
    assert ran.returncode == 0 and ran.stdout.count("warning: standard input, line 1") == 2
    assert leakscan("-", "--term", "Heron", "--severity", "term=leak", stdin="heron").returncode == 1


def test_a_passage_of_a_private_folder_is_a_leak_unless_it_was_shown(leakscan, tmp_path):
    for name, text in {
        "tests/key.md": ANSWER_KEY,
        "given/a": ANSWER_KEY,
        "out/a": ANSWER_KEY[60:330],
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    ran = leakscan("out", "--private", "tests")
    assert ran.returncode == 1 and "out/a: a passage of tests/key.md" in ran.stdout
    assert leakscan("out", "--private", "tests", "--shown", "given").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "No such file"),
        (["out", "--private", "missing"], "No such file"),
        (["out", "--private", "out"], "no text that is long enough"),
        (["out", "--canary", ""], "fewer than 6"),
        (["out", "--secret-env", "UNSET"], "UNSET is not set"),
        (["out", "--secret-env", KEY], "is not set"),
        (["out", "--secret-env", "SHORT"], "fewer than 6"),
        (["out", "--severity", "canary=loud"], "KIND=LEVEL"),
        (["out", "--max-depth", "0"], "from 1 to"),
        (["out", "--max-unpacked", "much"], "not a size"),
        (["out", "--format", "xml"], "invalid choice"),
        ([], "PATH"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(leakscan, arguments, words):
    ran = leakscan(*arguments)
    assert (ran.returncode, ran.stdout) == (2, "") and words in ran.stderr


def test_a_link_as_the_path_is_neither_followed_nor_clean(leakscan, tmp_path):
    (tmp_path / "link").symlink_to("out")
    assert (leakscan("link").returncode, leakscan("link/").returncode) == (3, 0)


def test_every_format_holds_hostile_names_as_text(leakscan, tmp_path):
    names = ["a b%#?.txt", "[x](y){0}", "\x1b[2Jline\nbreak", "é", CANARY]
    for name in [*names, *([os.fsdecode(b"\xff")] if sys.platform == "linux" else [])]:
        (tmp_path / "out" / name).write_text(f"{CANARY} heron")
    (tmp_path / "out/locked.zip").write_bytes(locked_zip())
    arguments = ["out", tmp_path / "out/é", "--canary", CANARY, "--term", "heron", "--format"]
    assert "\x1b" not in (text := leakscan(*arguments, "text").stdout) and "\nbreak" not in text
    report = json.loads(leakscan(*arguments, "json").stdout)
    assert report["verdict"] == "leak" and "out/[redacted]" in {each["path"] for each in report["findings"]}

    document = json.loads(leakscan(*arguments, "sarif").stdout)
    validate(document)
    [run] = document["runs"]
    assert len(run["results"]) == len(report["findings"]) + len(report["unread"])
    levels = {(each["ruleId"], each["level"]) for each in run["results"]}
    assert levels == {("canary", "error"), ("term", "warning"), ("unread", "error")}
    assert any(r"\[x\](y){{0}}" in each["message"]["text"] for each in run["results"])
    run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] = "a b"
    with pytest.raises(jsonschema.ValidationError):
        validate(document)


def test_a_clean_scans_sarif_is_valid(leakscan):
    validate(document := json.loads(leakscan("out", "--format", "sarif").stdout))
    assert document["runs"][0]["results"] == []
