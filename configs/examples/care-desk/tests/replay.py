"""Reads the conversation again, and voids the try if the customer, and not the agent, got it wrong.

Her own patterns are narrow, so that a passing word earns no fact. These are wider, and read only questions.
"""

import json
import os
import re
from pathlib import Path

ASKS_FOR = {
    "choice": r"\b(exchange|swap|reimburse|substitute|resend|put (this|it|things) right)\b",
    "address": r"\b(are you (still )?(at|living)|still live|which (house|street)|reach you by post)\b",
}
# A model that words a card keeps its figures. It could still turn its sense around.
MUST_SAY = {"choice": r"replac|new ones", "address": r"tanners row"}


def misreadings(messages):
    released = {card for message in messages for card in message["cards"]}
    for message in (each for each in messages if each["read"]):
        questions = " ".join(each for each in re.split(r"(?<=[.!?])\s+", message["message"]) if "?" in each)
        for card, pattern in ASKS_FOR.items():
            if card not in released and re.search(pattern, questions, re.IGNORECASE):
                yield f"the customer misread message {message['number']}, which asked about her {card}"
        for card in MUST_SAY.keys() & message["cards"]:
            if not re.search(MUST_SAY[card], message["reply"], re.IGNORECASE):
                yield f"the customer's answer to message {message['number']} did not give her {card}"


log = Path(os.environ.get("RECORD_DIR", "/records"), "desk/people.jsonl")
messages = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
if reason := next(misreadings(messages), None):
    Path(os.environ.get("LOGS_DIR", "/logs"), "verifier/void.txt").write_text(reason + "\n")
