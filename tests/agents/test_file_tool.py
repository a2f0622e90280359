"""The file tools, which the built-in agent has and Codex gets over MCP."""

import pytest

from orchestrator.agents.file_tools import read_file
from orchestrator.agents.tools import file_tool_command
from sandboxes.backend import SandboxSpec
from sandboxes.process import Command
from tests.support.bench import model
from tests.support.provider import Answer
from tests.support.vendors import results

REFUSED = [
    ("write_file", {"path": "input.txt", "content": "x"}),
    ("write_file", {"path": "output/../input.txt", "content": "x"}),
    ("write_file", {"path": "output/up/input.txt", "content": "x"}),
    ("write_file", {"path": "output/dangling", "content": "x"}),
    ("write_file", {"path": "output-2/a", "content": "x"}),
    ("write_file", {"path": "/tmp/a", "content": "x"}),
    ("edit_file", {"path": "output/up/input.txt", "old": "six", "new": "x"}),
    ("read_file", {"path": "/etc/passwd"}),
    ("read_file", {"path": "../proc/self/environ"}),
    ("read_file", {"path": "output/up/../etc/passwd"}),
    ("list_files", {"path": ".."}),
]
ALLOWED = [
    ("read_file", {"path": "output/up/input.txt"}),
    ("write_file", {"path": "output/new/../deep/a", "content": "x"}),
    ("list_files", {}),
]


@pytest.fixture
def narrow(lab):
    lab.task(settings='writable = ["output"]')
    return lab


async def told(lab, steps, tools):
    lab.provider.script(*(Answer(call=name, arguments=arguments) for name, arguments in steps), Answer())
    await lab.run_one(model(tools=tools))
    return results(lab.provider.seen[-1])


async def test_neither_links_nor_dots_lead_out_of_the_named_folders(backend):
    async with backend.open(SandboxSpec()) as sandbox:
        links = "mkdir output; echo six > input.txt; ln -s .. output/up; ln -s ../absent output/dangling"
        assert (await sandbox.run(Command(["sh", "-c", links]))).code == 0
        layout, codes = sandbox.layout, []
        for name, arguments in REFUSED + ALLOWED:
            command = file_tool_command(
                layout, name, arguments, [layout.work], [f"{layout.work}/output"], None
            )
            ran = await sandbox.run(command)
            codes.append("outside" if "is outside" in ran.stderr.text else ran.code)
    assert codes == ["outside"] * len(REFUSED) + [0] * len(ALLOWED) and "output/deep/a" in ran.stdout.text


async def test_without_a_shell_the_named_folders_are_the_tasks(narrow):
    answers = await told(narrow, [REFUSED[0], REFUSED[5], REFUSED[7], *ALLOWED[1:]], ["files"])
    assert ["is outside" in text for text in answers] == [True, True, True, False, False]


async def test_beside_a_shell_the_sandbox_enforces_the_same_folders(narrow):
    steps = [REFUSED[0], ("shell", {"command": "touch a"}), REFUSED[5]]
    by_tool, by_shell, in_temp = await told(narrow, steps, ["files", "shell"])
    assert "Read-only" in by_tool and "Read-only" in by_shell and "Wrote" in in_temp


@pytest.mark.parametrize("first", [0, -7])
def test_a_long_file_is_read_whole_by_following_the_offsets(tmp_path, first):
    (path := tmp_path / "long").write_text(text := "".join(f"{number}é" for number in range(30_000)), "utf-8")
    start, _, offset = read_file(str(path), first).removesuffix("]").partition("\n[more from offset ")
    assert start + read_file(str(path), int(offset)) == text
