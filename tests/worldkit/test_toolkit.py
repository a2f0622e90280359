import subprocess
import sys

from sandboxes import toolkit
from sandboxes.backend import SandboxSpec
from sandboxes.docker.kit import recipe
from sandboxes.process import Command


async def test_every_backend_has_it(backend):
    code = "import worldkit; print(worldkit.Browser('.').calc('6 * 7'))"
    async with backend.open(SandboxSpec()) as box:
        ran = await box.run(Command([*box.layout.python, "-c", code]))
    assert ran.stdout.text == "42\n", ran.stderr.text


def test_a_toolkit_that_an_engine_builds_gets_the_same(scratch):
    context = recipe("amd64", None, scratch).context
    code = "from sandboxes import toolkit; print(toolkit.__file__, toolkit.worldkit_version())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=context, text=True)
    assert printed.split() == [str(context / "sandboxes/toolkit.py"), toolkit.worldkit_version()]
