"""Values filled in on the runner, so that they pass through neither Ray nor a container's settings."""

from __future__ import annotations

import re
from collections.abc import Mapping

_DEFERRED = re.compile("\0(\\w+)\0")


def deferred(name: str) -> str:
    return f"\0{name}\0"


def filled(env: Mapping[str, str], granted: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """`granted` are the host variables that the sweep allows. `own` are the try's, and win."""
    known = {**granted, **own}
    return {
        key: _DEFERRED.sub(lambda match: known.get(match[1], ""), text) for key, text in env.items()
    } | dict(own)
