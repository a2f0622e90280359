import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from sandboxes.registry import BACKENDS
from tests.support.bench import Bench
from tests.support.provider import KEY, WIRES, open_provider

_health = {}


@pytest.fixture
def scratch():
    """Short enough for Unix sockets, and passable by the user that root's sandboxes run as."""
    folder = Path(tempfile.mkdtemp(prefix="orc-", dir="/tmp"))
    folder.chmod(0o711)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def require(name, scratch):
    if name not in _health:
        _health[name] = asyncio.run(BACKENDS[name](scratch).health())
    if not _health[name].usable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name}: {_health[name].detail}")
    return BACKENDS[name](scratch)


@pytest.fixture(params=list(BACKENDS))
def backend(request, scratch):
    return require(request.param, scratch)


@pytest.fixture
def bubblewrap(scratch):
    return require("bubblewrap", scratch)


@pytest.fixture
async def provider():
    async with open_provider() as opened:
        yield opened


@pytest.fixture(params=WIRES)
def wire(request):
    return request.param


@pytest.fixture
def bench(tmp_path, scratch, provider, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", KEY)
    return Bench(tmp_path, scratch, provider)


@pytest.fixture
def lab(bench, bubblewrap):
    """A bench whose sweeps can run."""
    return bench
