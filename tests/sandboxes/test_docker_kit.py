import secrets
import subprocess

import pytest

from sandboxes.docker import kit
from sandboxes.docker.engine import Engine
from sandboxes.docker.images import Images
from tests.support.bench import BUSYBOX


def docker(*words):
    return subprocess.run(["docker", *words], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("backend", ["docker-busybox"], indirect=True)
async def test_a_volume_that_a_killed_engine_left_half_filled_is_filled_again(backend, scratch):
    (folder := scratch / f"bundle-{secrets.token_hex(8)}").mkdir()
    for name in ("first", "second"):
        (folder / name).write_text(folder.name)
    engine = Engine(scratch)
    made = await kit.provide_bundle(engine, Images(engine), folder, scratch)
    within = ("run", "--rm", "--network=none", f"--volume={made.volume}:/kit", BUSYBOX)
    try:
        docker(*within, "rm", "/kit/second")
        docker("volume", "rm", f"{made.volume}-whole")
        assert await kit.provide_bundle(engine, Images(engine), folder, scratch) == made
        assert docker(*within, "ls", "/kit").split() == ["first", "second"]
    finally:
        docker("volume", "rm", "--force", made.volume, f"{made.volume}-whole")
        docker("image", "rm", "--force", made.image)
