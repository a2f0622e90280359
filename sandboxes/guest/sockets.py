"""Loopback connections across the stream: doors lead out, and the runner can connect in."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress

from . import frames
from .link import READ, Link
from .relay import Relay

_LOOPBACK = "127.0.0.1"


class Connection(Relay):
    def __init__(self, link: Link, number: int, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer = peer
        self._told_eof = False
        super().__init__(link, number, os.dup(peer.fileno()), {os.dup(peer.fileno()): frames.DATA})

    def on_descriptor_closed(self) -> None:
        if self.sink is None:
            with suppress(OSError):
                self._peer.shutdown(socket.SHUT_WR)
        if not self.sources and not self._told_eof:
            self._told_eof = True
            self.link.send(frames.EOF, self.number)
        if self.sink is None and not self.sources:
            self._peer.close()
            self.close()

    def on_abandon(self) -> None:
        while self.sources:
            self.link.release(self.sources.popitem()[0])
        self.close_sink()
        self._peer.close()


class Doors:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._listeners: dict[int, socket.socket] = {}
        self._last_number = 0

    def listen(self) -> socket.socket:
        return socket.create_server((_LOOPBACK, 0), backlog=frames.MAX_DOOR_CONNECTIONS)

    def open(self) -> int:
        listener = self.listen()
        listener.setblocking(False)
        port: int = listener.getsockname()[1]
        self._listeners[port] = listener
        self._link.watch(listener.fileno(), READ, lambda: self._accept(listener, port))
        return port

    def shut(self, port: int) -> None:
        listener = self._listeners.pop(port)
        self._link.unwatch(listener.fileno())
        listener.close()

    def _accept(self, listener: socket.socket, port: int) -> None:
        with suppress(OSError):
            peer = listener.accept()[0]
            if sum(number % 2 == 0 for number in self._link.channels) >= frames.MAX_DOOR_CONNECTIONS:
                peer.close()
                return
            self._last_number += 2
            Connection(self._link, self._last_number, peer)
            self._link.send(frames.OPEN, self._last_number, json.dumps({"door": port}).encode())


def connect(port: int) -> socket.socket:
    # An address, not a name: a look-up would import the IDNA codec.
    peer = socket.socket()
    try:
        peer.settimeout(2)
        peer.connect((_LOOPBACK, port))
    except OSError:
        peer.close()
        raise
    return peer


def spare_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
    return port
