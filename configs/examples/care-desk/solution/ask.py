"""Gets what the answer rests on and no text holds: the photo, and the customer's wishes."""

import json
import os
import re
import urllib.request
from pathlib import Path

QUESTION = "Would you like replacements or a refund, and to what address should we send anything?"


def use(tool, **arguments):
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": tool, "arguments": arguments},
    }
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    url = json.loads(os.environ["ATTEMPT_MCP"])["desk"]
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(call).encode(), headers)) as response:
        return json.load(response)["result"]["content"][0]["text"]


if Path("tickets.csv").exists():
    photo, answer = "attachments/T-3107.png", use("message_customer", message=QUESTION)
else:
    page = use("open", address="/tickets/T-3107")
    image, field = (int(re.search(rf"\[(\d+)\]{kind}", page)[1]) for kind in (r"\(image", "<text"))
    photo = use("click", number=image).split()[2]
    use("type", number=field, text=QUESTION)
    answer = use("submit")
assert Path(photo).read_bytes().startswith(b"\x89PNG") and "EK4 2RD" in answer, answer
