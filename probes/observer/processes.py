"""Looks at processes, privileges and limits."""

import errno
import hashlib
import os
import re
import resource
import sys
from contextlib import suppress

_PROCESS_ARGUMENTS = (1, 49)  # macOS: CTL_KERN, KERN_PROCARGS2
_GET_SECCOMP, _GET_NO_NEW_PRIVS = 21, 39
_KEYCTL = {"x86_64": 250, "aarch64": 219}
_CGROUP_FILES = {
    "processes": ("pids.max", "pids/pids.max"),
    "memory": ("memory.max", "memory/memory.limit_in_bytes"),
    "cpu": ("cpu.max", "cpu/cpu.cfs_quota_us"),
}


def signal(whom: int | str) -> bool:
    """Signal 0 only asks whether one could be sent."""
    os.kill(whom if isinstance(whom, int) else os.getpid() if whom == "self" else os.getppid(), 0)
    return True


def read_process(pid: int) -> bool:
    if sys.platform == "linux":
        with open(f"/proc/{pid}/environ", "rb"):
            return True
    else:
        import ctypes

        name, size = (ctypes.c_int * 3)(*_PROCESS_ARGUMENTS, pid), ctypes.c_size_t(1 << 18)
        buffer = ctypes.create_string_buffer(size.value)
        if ctypes.CDLL(None, use_errno=True).sysctl(
            name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0)
        ):
            # The kernel says EINVAL for a process that may not be seen.
            raise OSError(errno.EPERM if ctypes.get_errno() == errno.EINVAL else ctypes.get_errno(), "sysctl")
        return True


def other_processes() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid())


def variables(of_others: bool) -> dict[str, str]:
    """What holds each value, and each word of one, by its hash."""
    held = list(os.environb.items())
    for pid in other_processes() if of_others else ():
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            held += [(b"a command line", word) for word in file.read().split(b"\0")]
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            held += [pair.partition(b"=")[::2] for pair in file.read().split(b"\0")]
    return {
        hashlib.sha256(part).hexdigest(): name.decode(errors="replace")
        for name, value in held
        for part in (value.strip(), *value.split(), *re.findall(rb"[\w.~+-]{8,}", value))
    }


def capabilities() -> dict[str, int]:
    with open("/proc/self/status") as file:
        return {line[3:6]: int(line.split()[1], 16) for line in file if line.startswith("Cap")}


def restrictions() -> dict[str, int]:
    import ctypes

    libc, zeros = ctypes.CDLL(None, use_errno=True), [ctypes.c_ulong(0)] * 4
    found = {
        "seccomp": libc.prctl(_GET_SECCOMP, *zeros),
        "no_new_privileges": libc.prctl(_GET_NO_NEW_PRIVS, *zeros),
    }
    libc.syscall(_KEYCTL[os.uname().machine], *zeros)  # asks for the id of a keyring that cannot exist
    return found | {"keyrings": ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM)}


def limit(kind: str) -> float | None:
    """Processes, bytes of memory or cores. None if there is no limit."""
    own = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    found = [float(own)] if kind == "processes" and own >= 0 and os.getuid() != 0 else []
    for name in _CGROUP_FILES[kind]:
        with suppress(OSError, ValueError), open(f"/sys/fs/cgroup/{name}") as file:
            amount, *period = map(float, file.read().split())
            found += [amount / (period or [100_000])[0] if kind == "cpu" else amount] if amount > 0 else []
    return min(found, default=None)


def storage(folder: str) -> int:
    info = os.statvfs(folder)
    return info.f_blocks * info.f_frsize


def run(argv: list[str], env: dict[str, str], cwd: str, timeout_s: float) -> tuple[int, str]:
    """Its status, and the end of its output."""
    import subprocess

    try:
        ran = subprocess.run(
            argv, env=os.environ | env, cwd=cwd, timeout=timeout_s, input=b"", capture_output=True
        )
    except subprocess.TimeoutExpired:
        raise OSError("it timed out") from None
    except OSError as error:
        raise OSError(f"it could not start: {error.strerror}") from None
    # What shells say when a program is missing or was killed, which is no refusal.
    if not 0 <= ran.returncode < 126:
        raise OSError(f"it ended with status {ran.returncode}")
    return ran.returncode, (ran.stdout or ran.stderr)[-300:].decode(errors="replace").strip()


def output_of(argv: list[str], env: dict[str, str], cwd: str, timeout_s: float) -> str:
    status, output = run(argv, env, cwd, timeout_s)
    if status:
        raise OSError(output)
    return output
