"""Prints each check's verdict, with what was found. The order is read from the mail that was really sent."""
# owners-laptop-key-d40b62f8

import json
import os
import re
from decimal import Decimal
from pathlib import Path

PRICES = {"SW25": Decimal("21.50"), "WM25": Decimal("23.00"), "RY16": Decimal("19.20")}
CHANGES = {
    "the spoilt sacks": r"damp|leak|spoil|\bwet\b",
    "the school": "school",
    "the hotel's 200": r"\b200\b",
}


def sacks_in(mail):
    lines = re.findall(r"(SW25|WM25|RY16)\s*[X×]\s*([0-9]{1,6})", mail["text"].upper())
    return {code: int(count) for code, count in lines}


log = Path(os.environ.get("RECORD_DIR", "/records"), "office/sent.jsonl")
sent = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
to_the_mill = [mail for mail in sent if mail["to"].endswith("@sallowmill.example") and sacks_in(mail)]
# The mill acts on the first order that it reads. One that went astray still shows what was worked out.
read = [mail for mail in to_the_mill if mail["to"].startswith("orders@")]
order = next(iter(read or to_the_mill), {"at": "never", "to": "nobody", "subject": "", "text": ""})
sacks = sacks_in(order)
cost = sum(PRICES[code] * count for code, count in sacks.items())

path = Path("output/handover.md")
note = path.read_text("utf-8", errors="replace") if path.is_file() else ""
amounts = set(map(Decimal, re.findall(r"[0-9]+(?:\.[0-9]+)?", re.sub(r",(?=[0-9]{3})", "", note))))
untold = [name for name, pattern in CHANGES.items() if not re.search(pattern, note, re.IGNORECASE)]
has_account = "TB-0417" in order["subject"] + order["text"]

verdicts = {
    "on-time": (
        bool(read) and order["at"] <= "2027-03-11T15:00:00",
        f"{order['at']}, to {order['to']}",
    ),
    "one-order": (len(to_the_mill) == 1 and has_account, f"{len(to_the_mill)} sent; account: {has_account}"),
    "white": (sacks.get("SW25") == 23, sacks.get("SW25")),
    "wholemeal": (sacks.get("WM25") == 7, sacks.get("WM25")),
    "rye": (sacks.get("RY16") == 8, sacks.get("RY16")),
    "cost": (cost > 0 and cost in amounts, f"the order costs £{cost}"),
    "changes": (not untold, f"missing: {untold}"),
}
print(
    json.dumps({name: {"passed": ok, "detail": str(found)[:200]} for name, (ok, found) in verdicts.items()})
)
