"""The program that runs in the sandbox. It tries things and reports; the runner judges.

Its modules are joined and sent as source, so they use only the standard library, and not each other.
It is given no secret of the runner's: it returns hashes.
"""

import marshal
import sys
from functools import cache
from importlib import resources

SOURCE = "\n".join(
    resources.files(__package__).joinpath(f"{name}.py").read_text()
    for name in ("files", "git", "network", "processes", "main")
)
# Compiling would be a third of the observer's work, so a Python that is the same as ours is spared it.
# It ends soon, and a walk of a whole image leaves no cycles, so it needs no collector.
LOADER = """\
import gc, marshal, sys
gc.disable()
version, code, source = marshal.load(sys.stdin.buffer)
exec(marshal.loads(code) if version == sys.version else source)"""


@cache
def program(source: str) -> bytes:
    """What `LOADER` reads first."""
    return marshal.dumps((sys.version, marshal.dumps(compile(source, "observer", "exec")), source), 4)
