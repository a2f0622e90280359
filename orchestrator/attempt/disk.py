"""Failures of the runner's own disk. A sandbox writes elsewhere, so none is an agent's doing."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection
from pathlib import Path

_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


def is_disks_fault(error: OSError) -> bool:
    return error.errno in _FAILURES


def write_whole(path: Path, text: str) -> None:
    """Or not at all: half a report would be stored with the void try, and fail `verify` for good."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_scan(reasons: Collection[str]) -> None:
    """Raises OSError if that is why something went unread. The scan unpacks large members to disk."""
    for number in _FAILURES:
        if (words := os.strerror(number)).lower() in reasons:
            raise OSError(number, words)
