"""The guest's entry point, and the requests that it answers."""

from __future__ import annotations

import json
import os

from . import sockets
from .harden import harden
from .link import Channel, Link
from .processes import Processes
from .transfers import Incoming, Outgoing


def main(max_processes: int, silence_s: float) -> None:
    _volunteer_for_oom_killer()
    harden()
    link = Link(*_take_stream(), silence_s)
    processes, doors = Processes(link, max_processes), sockets.Doors(link)

    def on_open(number: int, payload: bytes) -> None:
        request = json.loads(payload)
        try:
            match request["op"]:
                case "hello":
                    Channel(link, number).close()
                case "run":
                    processes.start(number, request["argv"], request["env"], request["cwd"])
                case "stop":
                    processes.stop_all(number)
                case "put":
                    Incoming(link, number, request["folder"])
                case "get":
                    Outgoing(link, number, request["folder"])
                case "open_door":
                    Channel(link, number).close(port=doors.open())
                case "shut_door":
                    doors.shut(request["port"])
                    Channel(link, number).close()
                case "spare_port":
                    Channel(link, number).close(port=sockets.spare_port())
                case "knock":
                    sockets.connect(request["port"]).close()
                    Channel(link, number).close()
                case "connect":
                    sockets.Connection(link, number, sockets.connect(request["port"]))
        except OSError as error:
            Channel(link, number).close(error=str(error))

    link.serve(on_open)


def _take_stream() -> tuple[int, int]:
    """Move the stream off standard input and output, to descriptors that no command inherits."""
    incoming, outgoing = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(nowhere, fd)
    os.close(nowhere)
    os.set_blocking(incoming, False)
    os.set_blocking(outgoing, False)
    return incoming, outgoing


def _volunteer_for_oom_killer() -> None:
    # Commands inherit this, so when memory runs out the kernel ends the largest of them, not a runner.
    try:
        with open("/proc/self/oom_score_adj", "w") as setting:
            setting.write("1000")
    except OSError:
        pass
