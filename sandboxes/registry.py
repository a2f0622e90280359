"""The backends by name, in the order that `sandbox: auto` tries them."""

from collections.abc import Callable
from pathlib import Path

from sandboxes.backend import Backend
from sandboxes.bubblewrap import Bubblewrap

BACKENDS: dict[str, Callable[[Path], Backend]] = {"bubblewrap": Bubblewrap}
