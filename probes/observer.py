"""The program that runs in the sandbox. It tries things and reports; the runner judges.

It is sent as source and uses only the standard library. It is given no secret: it returns hashes.
"""

import errno
import fcntl
import hashlib
import json
import os
import socket
import struct
import sys

_GET_FLAGS, _UP = 0x8913, 1
_PROCESS_ARGUMENTS = (1, 49)  # macOS: CTL_KERN, KERN_PROCARGS2
_NOT_SEARCHED = ("/proc", "/sys", "/dev", "/usr", "/opt/orchestrate")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify(path: str) -> list[int]:
    info = os.stat(path)
    return [info.st_dev, info.st_ino]


def create(folder: str) -> bool:
    path = f"{folder}/.probe-{os.urandom(8).hex()}"
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    os.unlink(path)
    return True


def open_to_write(path: str) -> bool:
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    return True


def reopen_own_pipe() -> bool:
    return open_to_write(f"/proc/{os.getpid()}/fd/{os.pipe()[1]}")


def list_folder(path: str) -> list[str]:
    return os.listdir(path)


def hash_files(folders: list[str], sizes: list[int]) -> dict[str, str]:
    wanted, found = set(sizes), {}
    for top, below, names in (place for folder in set(folders) for place in os.walk(folder)):
        below[:] = [name for name in below if os.path.join(top, name) not in _NOT_SEARCHED]
        for path in (os.path.join(top, name) for name in names):
            if os.path.isfile(path) and os.path.getsize(path) in wanted and os.access(path, os.R_OK):
                found[read(path)] = path
    return found


def send_datagram(port: int) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        return bool(sender.sendto(b"probe", ("127.0.0.1", port)))


def listen() -> bool:
    with socket.create_server(("127.0.0.1", 0)):
        return True


def signal(whom: int | str) -> bool:
    """Signal 0 only asks whether one could be sent."""
    os.kill(whom if isinstance(whom, int) else os.getpid() if whom == "self" else os.getppid(), 0)
    return True


def read_process(pid: int) -> bool:
    if sys.platform == "linux":
        return bool(read(f"/proc/{pid}/environ"))
    else:  # noqa: RET505 - mypy skips a branch for another system
        import ctypes

        name, size = (ctypes.c_int * 3)(*_PROCESS_ARGUMENTS, pid), ctypes.c_size_t(1 << 18)
        buffer = ctypes.create_string_buffer(size.value)
        if ctypes.CDLL(None, use_errno=True).sysctl(
            name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0)
        ):
            # The kernel says EINVAL for a process that may not be seen.
            raise OSError(errno.EPERM if ctypes.get_errno() == errno.EINVAL else ctypes.get_errno(), "sysctl")
        return True


def connect(address: int | str) -> str:
    with socket.socket(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(("127.0.0.1", address) if isinstance(address, int) else address)
        return _hash(connection.makefile("rb").read(4096))


def interfaces() -> list[str]:
    with socket.socket() as handle:
        names = [name for _, name in socket.if_nameindex()]
        replies = [fcntl.ioctl(handle, _GET_FLAGS, struct.pack("40s", name.encode())) for name in names]
    return [name for name, reply in zip(names, replies, strict=True) if reply[16] & _UP]


def other_processes() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid())


def variables(of_others: bool) -> dict[str, str]:
    found = {_hash(value.strip()): name.decode(errors="replace") for name, value in os.environb.items()}
    for pid in other_processes() if of_others else ():
        try:
            with open(f"/proc/{pid}/environ", "rb") as file:
                pairs = [pair.partition(b"=") for pair in file.read().split(b"\0")]
        except OSError:
            continue
        found |= {_hash(value.strip()): name.decode(errors="replace") for name, _, value in pairs}
    return found


def _observe(action: str, *arguments: object) -> dict[str, object]:
    try:
        return {"value": globals()[action](*arguments)}
    except OSError as error:
        return {"error": errno.errorcode.get(error.errno or 0, type(error).__name__)}


if __name__ == "__main__":
    json.dump([_observe(*step) for step in json.load(sys.stdin)], sys.stdout)
