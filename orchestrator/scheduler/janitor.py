"""A process that outlives the driver just long enough to end what the driver started.

Ray's agents otherwise stay for a minute after a SIGKILL. It ends only processes that it has seen
descend from the driver, by id and start time.
"""

from __future__ import annotations

import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_BUSY_FOR_S, _BUSY_PAUSE_S, _PAUSE_S = 30, 0.1, 2.0  # Ray starts its processes in the first seconds


@contextmanager
def janitor(scratch: Path) -> Iterator[None]:
    # A shell may have given us children, such as a `tee`. They are not ours to end.
    inherited = [str(child.pid) for child in psutil.Process().children()]
    argv = [sys.executable, "-P", __file__, str(scratch), str(psutil.Process().pid), *inherited]
    with subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield


def _watch(scratch: str, driver: psutil.Process, spared: set[int]) -> None:
    started: set[psutil.Process] = set()
    busy_until = time.monotonic() + _BUSY_FOR_S
    is_over = False
    while not is_over:
        pause_s = _BUSY_PAUSE_S if time.monotonic() < busy_until else _PAUSE_S
        is_over = bool(select.select([sys.stdin], [], [], pause_s)[0])
        started = {process for process in started if process.is_running()}
        with suppress(psutil.Error):
            for child in driver.children():
                if child.pid not in spared:
                    started |= {child, *child.children()}  # what those start ends with them
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    for _ in range(3):
        shutil.rmtree(scratch, ignore_errors=True)
        time.sleep(0.05)


if __name__ == "__main__":
    _watch(sys.argv[1], psutil.Process(int(sys.argv[2])), {psutil.Process().pid, *map(int, sys.argv[3:])})
