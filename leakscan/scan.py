"""Walks files, and what they hold, within limits. What could not be read is listed, never skipped."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from leakscan import unpack
from leakscan.match import Matcher, Needle
from leakscan.report import Finding, Report, Unread

_CHUNK_BYTES = 1 << 20
_MAX_DEPTH = 6
_MAX_MEMBERS = 200_000


class _OverLimit(Exception):
    pass


def scan(
    root: Path,
    names: Iterable[str],
    needles: Sequence[Needle],
    given: Collection[str] = (),
    max_unpacked_bytes: int = 2 << 30,
) -> Report:
    """Scan these entries of `root`, following no link.

    A file whose SHA-256 is in `given` is searched too, but need not be readable: the agent did not make it.
    """
    scanner = _Scanner(needles, frozenset(given), max_unpacked_bytes)
    for name in names:
        scanner.entry(root, name)
    return scanner.report


class _Scanner:
    def __init__(self, needles: Sequence[Needle], given: frozenset[str], max_unpacked_bytes: int) -> None:
        self.report = Report(looked_for=[f"{needle.kind}: {needle.label}" for needle in needles])
        self._matcher, self._given = Matcher(needles), given
        self._bytes_left, self._members_left = max_unpacked_bytes, _MAX_MEMBERS

    def entry(self, root: Path, path: str) -> None:
        place = root / path
        self._search([os.fsencode(place.name)], path, ())
        try:
            mode = place.lstat().st_mode
            if stat.S_ISDIR(mode):
                for name in sorted(os.listdir(place)):
                    self.entry(root, f"{path}/{name}")
            elif stat.S_ISLNK(mode):
                self._search([os.fsencode(os.readlink(place))], path, ())
            elif stat.S_ISREG(mode):
                with place.open("rb") as file:
                    self._file(file, path)
        except OSError as error:
            self.report.unread.append(Unread(path, (), error.strerror or "unreadable"))

    def _file(self, file: IO[bytes], path: str) -> None:
        self.report.files += 1
        known = len(self.report.unread)
        try:
            self._content(file, path, ())
        except _OverLimit:
            self.report.unread.append(Unread(path, (), "it unpacks to more than the scan's limit"))
        if len(self.report.unread) > known:
            digest = hashlib.sha256()
            for chunk in _chunks(file):
                digest.update(chunk)
            if digest.hexdigest() in self._given:
                del self.report.unread[known:]

    def _content(self, file: IO[bytes], path: str, inside: tuple[str, ...]) -> None:
        self._search(_chunks(file), path, inside)
        self.report.size_bytes += file.tell()
        try:
            for name, member in unpack.members(file):
                if len(inside) >= _MAX_DEPTH:
                    raise unpack.Unreadable(f"archives are nested more than {_MAX_DEPTH} deep")
                if member is None:
                    self.report.unread.append(Unread(path, (*inside, name), "it is encrypted"))
                else:
                    self._member(member, path, (*inside, name))
        except unpack.Unreadable as error:
            self.report.unread.append(Unread(path, inside, str(error)))
        except unpack.DAMAGE as error:
            self.report.unread.append(Unread(path, inside, f"a damaged archive: {error}"))

    def _member(self, member: IO[bytes], path: str, inside: tuple[str, ...]) -> None:
        self._members_left -= 1
        with tempfile.SpooledTemporaryFile(16 << 20) as copy:
            while self._members_left >= 0 and self._bytes_left >= 0:
                if not (chunk := member.read(_CHUNK_BYTES)):
                    return self._content(copy, path, inside)
                self._bytes_left -= copy.write(chunk)
        raise _OverLimit

    def _search(self, chunks: Iterable[bytes], path: str, inside: tuple[str, ...]) -> None:
        for needle, encoding in self._matcher.search(chunks):
            self.report.findings.append(Finding(needle.kind, needle.label, path, inside, encoding))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
