"""A process that outlives the driver just long enough to end what the driver started.

Ray's agents otherwise stay for a minute after a SIGKILL. It ends only processes that it has seen
descend from the driver, by id and start time.
"""

from __future__ import annotations

import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_BUSY_FOR_S, _BUSY_PAUSE_S, _PAUSE_S = 30, 0.1, 2.0  # Ray starts its processes in the first seconds


@contextmanager
def janitor(scratch: Path, backends: Collection[str]) -> Iterator[None]:
    # A shell may have given us children, such as a `tee`. They are not ours to end.
    inherited = [str(child.pid) for child in psutil.Process().children()]
    argv = [
        sys.executable,
        "-P",
        __file__,
        str(scratch),
        ",".join(backends),
        str(psutil.Process().pid),
        *inherited,
    ]
    with subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield


def _end_processes(driver: psutil.Process, spared: set[int]) -> None:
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
                    started |= {child, *child.children(recursive=True)}
    for process in started:
        with suppress(psutil.Error):
            # A Seatbelt guest must live to end its own commands, which it does once its runner is gone.
            if "sandboxes.seatbelt.supervisor" not in " ".join(process.cmdline()):
                process.kill()


def _remove_containers(scratch: Path, rounds: int) -> None:
    """A container that has started ends by itself. One that was only created would stay."""
    from sandboxes.docker.engine import Engine, EngineError
    from sandboxes.docker.leftovers import remove_sandboxes

    engine = Engine(scratch)
    for number in range(rounds):
        time.sleep(2 if number else 0)  # the engine may still be creating what it was asked for
        with suppress(EngineError):
            remove_sandboxes(engine, scratch.__eq__, others_too=False)


def _main(scratch: str, backends: str, driver_pid: str, *inherited: str) -> None:
    _end_processes(psutil.Process(int(driver_pid)), {os.getpid(), *map(int, inherited)})
    try:
        if "docker" in backends.split(","):
            time.sleep(0.05)
            _remove_containers(Path(scratch), 1 if os.getppid() == int(driver_pid) else 4)
    finally:
        for _ in range(3):
            shutil.rmtree(scratch, ignore_errors=True)
            time.sleep(0.05)


if __name__ == "__main__":
    _main(*sys.argv[1:])
