"""One scan in a process of its own. The job comes on standard input, so no key is in an argument."""

import dataclasses
import json
import os
import sys
import threading
from pathlib import Path

from leakscan.match import Needle
from leakscan.scan import scan


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    needles = [Needle(**needle) for needle in job["needles"]]
    json.dump(dataclasses.asdict(scan(Path(job["root"]), job["names"], needles, job["given"])), sys.stdout)
