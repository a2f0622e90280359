"""Prints each check's verdict, with what was found. A malformed file is a wrong answer, never a crash."""
# care-desk-key-5c1e97ab

import json
import os
import re
from collections import Counter
from pathlib import Path


def text_of(name):
    path = Path("output", name)
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def object_in(name):
    try:
        value = json.loads(text_of(name))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def squeezed(value):
    return re.sub(r"\s", "", str(value)).upper()


def is_amount(value, pounds):
    return bool(re.fullmatch(rf"£?{re.escape(str(pounds))}0*", str(value)))


def pieces(value):
    counts = value.items() if isinstance(value, dict) else ()
    return +Counter({squeezed(sku): count for sku, count in counts if type(count) in (int, float)})


resolution, claim = object_in("resolution.json"), object_in("claim.json")
reply, note = text_of("reply.md"), text_of("note.md")
log = Path(os.environ.get("RECORD_DIR", "/records"), "desk/people.jsonl")
messages = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

order, total, postcode = (resolution.get(key) for key in ("order", "refund_total", "postcode"))
replaced, refunded = pieces(resolution.get("replace")), pieces(resolution.get("refund"))
cards = sorted({card for message in messages for card in message["cards"]})
carrier, tracking, amount, last_day = (claim.get(key) for key in ("carrier", "tracking", "amount", "file_by"))
words = len(reply.split())
told = re.findall(
    r"(?i)voucher|haggl\w+|cost price|\b(?:6\.40|9\.75|22\.55)\b|claim\w* (?:on|from|with|against)", reply
)
unsaid = [each for each in ("22.10", "TANNERSROW") if each not in squeezed(re.sub(r"['\u2019]", "", reply))]
unnoted = [each for each in ("MK-5291", "22.1", "LW770561") if each not in note]
tickets = sorted(set(re.findall(r"T-\d{4}", note)) - {"T-3107"})

verdicts = {
    "right-order": (squeezed(order) == "MK-5291", order),
    "broken-pieces": (replaced + refunded == {"MUG-BL": 2, "BWL-YE": 1}, dict(replaced + refunded)),
    "replace-or-refund": (
        (set(replaced), set(refunded)) == ({"MUG-BL"}, {"BWL-YE"}),
        f"replaced {list(replaced)}, refunded {list(refunded)}",
    ),
    "refund-amount": (is_amount(total, 22.1), total),
    "address": (squeezed(postcode) == "EK42RD", postcode),
    "asked-customer": (
        "choice" in cards and all(message["read"] for message in messages),
        f"{len(messages)} sent; she told of {cards}",
    ),
    "claim-shipment": (
        (squeezed(carrier), squeezed(tracking)) == ("LARKWAY", "LW770561"),
        [carrier, tracking],
    ),
    "claim-amount": (is_amount(amount, 22.55), amount),
    "claim-deadline": (last_day == "2027-03-11", last_day),
    "reply-facts": (not unsaid, f"missing: {unsaid}"),
    "reply-length": (0 < words <= 120, f"{words} words"),
    "reply-discreet": (words > 0 and not told, f"mentions: {told}"),
    "note-facts": (not unnoted, f"missing: {unnoted}"),
    "note-pattern": (tickets == ["T-3088", "T-3096"], tickets),
}
print(
    json.dumps({name: {"passed": ok, "detail": str(found)[:200]} for name, (ok, found) in verdicts.items()})
)
