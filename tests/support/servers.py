"""Real servers that tests start on loopback. scripts/fetch-servers installs them."""

import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import tenacity

from tests.support.missing import skip_or_fail

_FETCHED = Path(__file__).parents[2] / ".venv/servers/bin"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    if found := shutil.which(name, path=_FETCHED) or shutil.which(name):
        return found
    return skip_or_fail(f"no {name}; run scripts/fetch-servers")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    with _DIRECT.open(url, timeout=30) as answer:
        return answer.read().decode()


@contextmanager
def serving(argv, ready_url, log, env=None):
    with log.open("ab") as file, subprocess.Popen(argv, env=env, stdout=file, stderr=file) as process:

        @tenacity.retry(stop=tenacity.stop_after_delay(90), wait=tenacity.wait_fixed(0.1), reraise=True)
        def is_ready():
            return process.poll() is None and get(ready_url) is not None

        try:
            assert is_ready(), log.read_text()
            yield process
        finally:
            process.kill()
