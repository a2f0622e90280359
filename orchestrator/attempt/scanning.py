"""Runs the leak scan in a subprocess, so that no file can stall a runner, and withholds what holds a key."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import tenacity
from pydantic import TypeAdapter

import leakscan
from leakscan.match import Needle
from leakscan.report import Report, Unread

_TIMEOUT_S = 1800
_REPORT = TypeAdapter(Report)


class Scanner:
    def __init__(self, scratch: Path) -> None:
        self._room = asyncio.Semaphore(os.cpu_count() or 1)
        self._env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self._env |= {"PYTHONPATH": str(Path(leakscan.__file__).parent.parent), "TMPDIR": str(scratch)}

    async def scan(
        self, root: Path, names: Sequence[str], needles: Sequence[Needle], given: Collection[str] = ()
    ) -> Report:
        job = {"root": str(root), "names": names, "given": list(given)}
        line = json.dumps(job | {"needles": [dataclasses.asdict(needle) for needle in needles]})
        try:
            async with self._room, asyncio.timeout(_TIMEOUT_S):
                report = await self._run(line.encode() + b"\n")
        except (OSError, ValueError) as error:
            report = Report(unread=[Unread(".", (), f"the scanner failed: {type(error).__name__}")])
        for finding in report.findings:
            if finding.kind == "key":
                _remove(root / finding.path)
        return report

    # Its failure quarantines the try, so one that was killed or could not start gets another go.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((OSError, ValueError)),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(0.5),
        reraise=True,
    )
    async def _run(self, job: bytes) -> Report:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-S", "-P", "-m", "leakscan.worker"),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.DEVNULL,
            env=self._env,
            start_new_session=True,  # out of Ctrl-C's reach: a cancelled try is scanned too
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(job)
            return _REPORT.validate_python(json.loads(await process.stdout.read()))
        finally:
            process.stdin.close()  # which ends it
            await process.wait()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
