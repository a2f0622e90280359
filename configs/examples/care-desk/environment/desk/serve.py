"""The desk's tools: the browser over the hub, or with --plain the customer alone."""

import sys

from customer import ODILE
from hub import app

from worldkit import Browser, serve


def message_customer(message: str) -> str:
    """Send a message to the customer of ticket T-3107, and get her answer."""
    return str(ODILE.ask(message))


browser = Browser(app, screen_characters=1000)
serve(*([message_customer, browser.calc, browser.wordcount] if "--plain" in sys.argv else browser.tools))
