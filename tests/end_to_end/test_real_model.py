"""The gateway and the built-in agent against llama.cpp. Optional: `make test-llama` fetches it."""

import json
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import tenacity

from tests.support.bench import model

LLAMA = Path(__file__).parents[2] / ".venv/llama"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (LLAMA / "model.gguf").exists(), reason="optional: run `make test-llama`"),
]


@tenacity.retry(stop=tenacity.stop_after_delay(120), wait=tenacity.wait_fixed(0.2), reraise=True)
def served(url):
    """The server's own counts of the input tokens that it computed and the output tokens that it made."""
    text = urllib.request.urlopen(f"{url}/metrics").read().decode()
    names = ("prompt_tokens_total", "tokens_predicted_total")
    return [int(re.search(rf"^llamacpp:{name} (\d+)", text, re.MULTILINE)[1]) for name in names]


@pytest.fixture
def llama():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    argv = [LLAMA / "env/bin/llama-server", "--model", LLAMA / "model.gguf", "--port", str(port), "--metrics"]
    argv += ["--temp", "0", "--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--jinja"]
    argv += ["--chat-template-file", Path(__file__).with_name("tool_calls.jinja")]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
        try:
            served(url := f"http://127.0.0.1:{port}")
            yield url
        finally:
            server.kill()


def sweep_on(lab, url, wire, prompt, **settings):
    lab.task(files={"instruction.md": prompt})
    provider = {"api": "openai", "wire": wire, "base_url": f"{url}/v1"}
    providers = {wire: {"api": "anthropic", "base_url": url} if wire == "messages" else provider}
    entry = model(wire=wire, tools=["files"], max_output_tokens=60)
    return lab.run_one(entry, providers=providers, retry={"capacity_wait": "5s", "tries": 1}, **settings)


async def test_a_real_model_calls_a_tool_and_the_ledger_equals_the_servers_count(lab, llama, wire):
    made = await sweep_on(lab, llama, wire, "Read the file input.txt", caps={"turns": 3})
    assert (made["status"], made["estimated"]) == ("counted", False), made
    assert made["turns"] >= 2 and "result: six times seven" in lab.read(made, "agent.log")
    usages = [
        usage for line in lab.read(made, "ledger.jsonl").splitlines() for usage in json.loads(line)["usage"]
    ]
    assert [sum(usage[key] for usage in usages) for key in ("input", "output")] == served(llama)


async def test_an_overlong_prompt_goes_back_to_the_agent(lab, llama, wire):
    made = await sweep_on(lab, llama, wire, "word " * 3000)
    assert (made["status"], made["stop"], made["total_dollars"]) == ("counted", "agent_error", 0), made
