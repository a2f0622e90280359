"""Opens a page from disk in Chromium, and returns what the browser made of it."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

from tests.support.missing import skip_or_fail

_QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()


class Page(HTMLParser):
    def __init__(self, dom):
        super().__init__()
        self.text, self.title, self.tags, self.ids, self.links, self.attributes = (
            "",
            "",
            set(),
            set(),
            [],
            set(),
        )
        self.feed(dom)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}
        self.ids |= {value for name, value in attrs if name == "id"}
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.title += data.strip() if self.lasttag == "title" else ""
        self.text += data


def opened(path):
    if not (chromium := shutil.which("chromium")):
        skip_or_fail("there is no chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        argv = [chromium, *_QUIET, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        ran = subprocess.run([*argv, "--dump-dom", path.as_uri()], capture_output=True, text=True, check=True)
    return Page(ran.stdout)
