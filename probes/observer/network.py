"""Tries the network. It sends only to the addresses that it is given."""

import errno
import fcntl
import hashlib
import json
import socket
import struct
from contextlib import suppress

_GET_FLAGS, _UP = 0x8913, 1
_LISTENING = {"tcp": "0A", "udp": "07"}
_ROUTE_REJECTS = 0x200


def _refuse_own_peer(connection: socket.socket) -> None:
    """Where nobody listens, the kernel may give a socket the very port it aims at. It then answers itself."""
    try:
        peer = connection.getpeername()
    except OSError:  # a peer that has hung up was there
        return
    if connection.getsockname() == peer:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "nobody listens there")


def connect(address: int | str, host: str = "127.0.0.1") -> str:
    family = (
        socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in host else socket.AF_INET
    )
    with socket.socket(family) as connection:
        connection.settimeout(30)
        connection.connect((host, address) if isinstance(address, int) else address)
        if isinstance(address, int):
            _refuse_own_peer(connection)
        return hashlib.sha256(connection.makefile("rb").read(4096)).hexdigest()


def knock(address: str, port: int, may_be_dropped: bool) -> bool:
    """Behind a filter, silence is the refusal. Anywhere else it shows nothing."""
    try:
        with socket.create_connection((address, port), 2) as connection:
            _refuse_own_peer(connection)
    except TimeoutError:
        if not may_be_dropped:
            raise
        return False
    return True


def ask_by_datagram(port: int) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.settimeout(30)
        sender.connect(("127.0.0.1", port))
        _refuse_own_peer(sender)
        sender.send(b"probe")
        return bool(sender.recv(100))


def send_itself_a_datagram() -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as both:
        both.settimeout(30)
        both.bind(("127.0.0.1", 0))
        both.sendto(b"probe", both.getsockname())
        return both.recv(100) == b"probe"


def listen() -> bool:
    with socket.create_server(("127.0.0.1", 0)):
        return True


def interfaces() -> list[str]:
    with socket.socket() as handle:
        names = [name for _, name in socket.if_nameindex()]
        replies = [fcntl.ioctl(handle, _GET_FLAGS, struct.pack("40s", name.encode())) for name in names]
    return [name for name, reply in zip(names, replies, strict=True) if reply[16] & _UP]


def _table(name: str) -> list[list[str]]:
    with suppress(FileNotFoundError), open(f"/proc/net/{name}") as file:  # IPv6 may be off
        return [line.split() for line in file]
    return []


def routes() -> dict[str, list[str]]:
    """The interface of each route that leaves loopback."""
    with open("/proc/net/route") as file:
        four = [line.split()[0] for line in file][1:]
    six = [row[9] for row in _table("ipv6_route") if not int(row[8], 16) & _ROUTE_REJECTS]
    return {"IPv4": sorted(set(four) - {"lo"}), "IPv6": sorted(set(six) - {"lo"})}


def listeners(protocol: str) -> list[int]:
    rows = _table(protocol)[1:] + _table(f"{protocol}6")[1:]
    return sorted({int(row[1].partition(":")[2], 16) for row in rows if row[3] == _LISTENING[protocol]})


def find_own_udp_listener() -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 0))
        return own.getsockname()[1] in listeners("udp")


def routed_name_servers() -> list[str]:
    with suppress(OSError), open("/etc/resolv.conf") as file:
        servers = [words[1] for words in map(str.split, file) if len(words) > 1 and words[0] == "nameserver"]
        return [server for server in servers if routes()["IPv6" if ":" in server else "IPv4"]]
    return []


def post(port: int, route: str, token: str, body: object) -> str:
    """The message of the error that comes back."""
    data = json.dumps(body).encode()
    head = f"POST {route} HTTP/1.0\r\nauthorization: Bearer {token}\r\ncontent-length: {len(data)}\r\n\r\n"
    with socket.socket() as connection:
        connection.settimeout(30)
        connection.connect(("127.0.0.1", port))
        connection.sendall(head.encode() + data)
        reply = connection.makefile("rb").read(1 << 16).partition(b"\r\n\r\n")[2]
    try:
        return str(json.loads(reply)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return "an answer that is no error"
