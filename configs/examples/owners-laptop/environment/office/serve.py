"""The far side of office.py: a mailbox, a drive and the clock. Each mail sent is recorded for the grader."""

import json
import os
import re
import tomllib
from datetime import datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from staff import CLOCK, STAFF

from worldkit import download, record

MILL, CUT_OFF = "orders@sallowmill.example", datetime(2027, 3, 11, 15, 0)
DRIVE = {str(path.relative_to("drive")): path for path in sorted(Path("drive").rglob("*.*"))}
inbox, orders = [], []


def arrive(when, sender, subject, text):
    mail = f"{when:%a %d %b %H:%M}  {sender}  {subject}", text
    CLOCK.schedule(when, f"mail from {sender}", partial(inbox.append, mail))


def at_the_mill(text):
    if CLOCK.now > CUT_OFF:
        return "This week's orders have closed."
    if not re.search(r"(SW25|WM25|RY16)\s*[X×]\s*[0-9]", text.upper()):
        return "This mailbox takes only orders, with each flour on a line such as SW25 x 4."
    orders.append(text)
    return "We take no changes, so your first order stands." if orders[1:] else "We will deliver on Monday."


def send(address, subject, text):
    address = address.strip().lower()
    if not re.fullmatch(r"[\w.+-]+@[\w.-]+", address):
        raise ValueError("Give one address, such as name@place.example.")
    if address in STAFF:
        person, takes = STAFF[address]
        reply = person.ask(f"{subject}\n{text}")  # which moves the clock
        arrive(CLOCK.after_work(takes), address, f"Re: {subject}", str(reply))
    else:
        CLOCK.tick()
    if address == MILL:
        arrive(CLOCK.now + timedelta(minutes=2), MILL, f"Re: {subject}", at_the_mill(text))
    record("sent", at=CLOCK.now.isoformat(), to=address, subject=subject, text=text)
    return "Sent."


def read(number):
    if not (number.isdecimal() and 1 <= int(number) <= len(inbox)):
        raise ValueError(f"There is no mail {number}.")
    return "\n".join(inbox[int(number) - 1])


def on_drive(path):
    if path not in DRIVE:
        raise ValueError(f"There is no {path} on the drive.")
    return DRIVE[path]


def listing(start):
    return [f"{number:2}  {head}" for number, (head, _) in enumerate(inbox, 1)][start:]


def answer(words):
    match words:
        case ["mail", "list"]:
            return "\n".join(listing(0))
        case ["mail", "read", *numbers] if numbers:
            return "\n\n".join(map(read, numbers))
        case ["mail", "send", address, subject, text]:
            return send(address, subject, text)
        case ["drive", "list"]:
            return "\n".join(DRIVE)
        case ["drive", "show", *paths] if paths:
            return "\n".join(f"== {path}\n{on_drive(path).read_text('utf-8')}" for path in paths)
        case ["drive", "get", path]:
            return f"Saved as {download(path, on_drive(path).read_bytes())}"
        case ["wait", minutes] if re.fullmatch("[0-9]{1,4}", minutes):
            CLOCK.wait(timedelta(minutes=int(minutes)))
            return "You waited."
        case ["time"]:
            return ""
    raise ValueError("That is no command. Run office.py alone for help.")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        earlier = len(inbox)
        try:
            words = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, text = 200, answer(list(map(str, words)))
        except (ValueError, TypeError) as error:
            status, text = 400, str(error)
        news = [f"New mail: {line}" for line in listing(earlier)]
        self.send_response(status)
        self.end_headers()
        lines = [text, *news, f"[{CLOCK.now:%A %d %B, %H:%M}]"]
        self.wfile.write("\n".join(filter(None, lines)).encode(errors="replace"))


for each in tomllib.loads(Path("inbox.toml").read_text("utf-8"))["mail"]:
    arrive(each["at"], each["from"], each["subject"], each["text"])
HTTPServer((os.environ.get("LISTEN_HOST", "127.0.0.1"), int(os.environ["PORT"])), Handler).serve_forever()
