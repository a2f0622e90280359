"""Walks folders, containers and encodings within limits. What could not be read is listed, never skipped."""

from __future__ import annotations

import errno
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from typing import IO

from leakscan import decode, unpack
from leakscan.decode import Decoded, Span
from leakscan.engine import Patterns
from leakscan.members import CHUNK_BYTES, Member, Unreadable
from leakscan.report import Limits, Unread
from leakscan.unpack import Format

_OVERLAP_BYTES = 8192
_WIDEST_WINDOW_BYTES = 32 << 20
_CELL_BYTES, _SIGN_BYTES = 4096, 64
_ZEROS = bytes(_CELL_BYTES + _SIGN_BYTES)  # on which Hyperscan is at its slowest
_MAX_ESCAPINGS, _MAX_RUNS = 3, 16  # on top of each other
_SPOOL_BYTES = 8 << 20
_PUNCTUATION = re.compile(rb"[^\w+/%=\\\s-]")

LineAt = Callable[[int], int | None]


class _OverLimit(Exception):
    pass


@dataclass(frozen=True)
class Place:
    path: str
    inside: tuple[str, ...] = ()
    decoding: tuple[str, ...] = ()
    depth: int = 0  # in containers
    is_text: bool = False
    is_name: bool = False
    is_opened: bool = False  # these are a container's raw bytes, whose members are read apart
    is_embedded: bool = False  # it was cut out of other data, so a fault in it says nothing

    def through(self, step: str) -> Place:
        return replace(self, decoding=(*self.decoding, step))


@dataclass
class _Signs:
    spans: dict[decode.Escaping, list[Span]]
    embedded: list[tuple[int, Format]]
    has_stream: bool = False


class Walker:
    """A subclass is shown every buffer that can be got out of what it walks."""

    def __init__(self, limits: Limits) -> None:
        self.unread: list[Unread] = []
        self.files = self.size_bytes = 0
        self._limits = limits
        self._bytes_left, self._members_left = limits.unpacked_bytes, limits.members

    def look(self, data: bytes, place: Place, line_at: LineAt) -> None:
        raise NotImplementedError

    def name(self, name: str, place: Place) -> str:
        """Look at the name of something in `place`. Returns what to call it in a report."""
        self.buffer(os.fsencode(name), replace(place, is_name=True), _no_line)
        return name

    def entry(self, real: str, path: str) -> list[tuple[str, str]]:
        """Read one file or link. For a folder, returns the real path and the name of each thing in it."""
        try:
            mode = os.lstat(real).st_mode
            if stat.S_ISDIR(mode):
                return [(os.path.join(real, name), name) for name in sorted(os.listdir(real))]
            if stat.S_ISLNK(mode):
                self.content(BytesIO(os.fsencode(os.readlink(real))), Place(path, is_text=True))
            elif stat.S_ISREG(mode):
                # The flags are for one that has just been swapped for a link or a FIFO.
                with open(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                    self.file(file, path)
        except OSError as error:
            self.unread.append(Unread(path, (), (error.strerror or "unreadable").lower()))
        return []

    def child(self, real: str, name: str, folder: str) -> str:
        """The path to report for something in a folder."""
        return os.path.join(folder, self.name(name, Place(folder)))

    def tree(self, real: str, path: str, skip: Collection[str] = ()) -> None:
        pending = [(real, path)]
        while pending:
            real, path = pending.pop()
            children = [] if real in skip else self.entry(real, path)
            pending += reversed([(each, self.child(each, name, path)) for each, name in children])

    def file(self, file: IO[bytes], path: str) -> None:
        self.files += 1
        self._bytes_left, self._members_left = self._limits.unpacked_bytes, self._limits.members
        self.content(file, Place(path))

    def content(self, file: IO[bytes], place: Place) -> None:
        form = unpack.sniff(file)
        # An archive's members come first, so that a finding gets its innermost place.
        if form and form.is_archive:
            is_whole = self._open(form, file, 0, place)
            self._raw(file, replace(place, is_opened=is_whole), form)
        else:
            self._raw(file, replace(place, is_opened=form is not None and form.name in ("pdf", "mail")), form)
            if form:
                self._open(form, file, 0, place)

    def buffer(self, data: bytes, place: Place, line_at: LineAt, escapings: int = 0, runs: int = 0) -> _Signs:
        """Look at it, and at all that it decodes to."""

        def within(decoded: Decoded, escapings: int, runs: int) -> None:
            inner = place.through(decoded.encoding)
            signs = self.buffer(decoded.data, inner, _through(decoded, line_at), escapings, runs)
            self._follow(signs, BytesIO(decoded.data), 0, inner, joins=True)

        self.look(data, place, line_at)
        for joined in decode.unwrap(data):
            if runs >= _MAX_RUNS:
                self._give_up(place, f"it is encoded more than {_MAX_RUNS} times over")
                break
            for decoded in decode.from_runs(joined):
                within(decoded, 0, runs + 1)
            self.look(joined.data, place.through("unwrapped"), _through(joined, line_at))
        # Last, or a stray sign nearby would enter the trail of what the runs hold.
        signs = _find_signs(data)
        for escaping, spans in signs.spans.items() if escapings < _MAX_ESCAPINGS else ():
            within(escaping.near(data, spans), escapings + 1, runs)
        return signs

    def _raw(self, file: IO[bytes], place: Place, form: Format | None) -> None:
        lines, has_stream = _Lines(file), False
        for start, data, is_cut in _windows(file):

            def line_at(offset: int, data: bytes = data, start: int = start) -> int | None:
                if place.is_text or b"\0" in data:
                    return None
                return lines.before(start) + data.count(b"\n", 0, offset) + 1

            members_left = self._members_left
            signs = self.buffer(data, place, line_at)
            if is_cut and self._members_left < members_left:
                self._give_up(place, f"it holds an encoded archive of over {_WIDEST_WINDOW_BYTES >> 20} MB")
            signs.embedded = [
                (at, inner)
                for at, inner in signs.embedded
                # Not what the last window followed, nor the file itself over again.
                if (
                    at >= _OVERLAP_BYTES - _SIGN_BYTES
                    if start
                    else at or not form or inner.members != form.members
                )
            ]
            self._follow(signs, file, start, place, joins=False)
            has_stream |= signs.has_stream
        self.size_bytes += file.seek(0, os.SEEK_END)
        self._follow(_Signs({}, [], has_stream), file, 0, place, joins=True)

    def _follow(self, signs: _Signs, file: IO[bytes], start: int, place: Place, joins: bool) -> None:
        for offset, form in () if place.is_opened else signs.embedded:
            self._open(form, file, start + offset, replace(place, is_embedded=True))
        if signs.has_stream and joins and "stream" not in place.decoding:
            file.seek(0)
            for text in decode.join_fragments(iter(lambda: file.readline(_WIDEST_WINDOW_BYTES), b"")):
                inner = place.through("stream")
                self._follow(self.buffer(text, inner, _no_line), BytesIO(text), 0, inner, joins=False)

    def _open(self, form: Format, file: IO[bytes], offset: int, place: Place) -> bool:
        """Returns whether every member was listed."""
        try:
            with self._excusing(form, place):
                file.seek(offset)
                for member in form.members(file):
                    self._member(form, member, place)
                return True
        except _OverLimit:
            if place.depth:
                raise
            self._give_up(replace(place, inside=()), "it unpacks to more than the scan's limit")
        return False

    def _member(self, form: Format, member: Member, outer: Place) -> None:
        place = replace(outer.through(form.name), depth=outer.depth + 1, is_text=member.is_text)
        if member.name is not None:
            place = replace(place, inside=(*place.inside, self.name(member.name, place)))
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as copy:
            with self._excusing(form, place):
                for chunk in member.chunks:
                    self._bytes_left -= copy.write(chunk)
                    if self._bytes_left < 0:
                        break
            if copy.tell():
                self._members_left -= 1
                if place.depth > self._limits.depth and not member.is_text:
                    self._give_up(outer, f"containers are nested more than {self._limits.depth} deep")
                elif place.depth <= self._limits.depth + 1:
                    self.content(copy, place)
        if self._bytes_left < 0 or self._members_left < 0:
            raise _OverLimit

    @contextmanager
    def _excusing(self, form: Format, place: Place) -> Iterator[None]:
        """Readers raise all sorts on hostile input, and their words may quote it."""
        try:
            yield
        except _OverLimit:
            raise
        except MemoryError:
            self._give_up(place, "reading it takes too much memory")
        except Exception as error:
            # A full disk, for one. EINVAL is a seek that the file asked for.
            if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
                self._give_up(place, os.strerror(error.errno).lower())
            elif not (place.is_embedded or form.is_guess):
                is_named = isinstance(error, Unreadable)
                self._give_up(place, str(error) if is_named else f"it is damaged {form.name} data")

    def _give_up(self, place: Place, reason: str) -> None:
        if (unread := Unread(place.path, place.inside, reason)) not in self.unread[-8:]:
            self.unread.append(unread)


class _Lines:
    """Counted only up to a finding, since most files have none."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offset, self._count = file, 0, 0

    def before(self, offset: int) -> int:
        """The offsets asked for never decrease."""
        position = self._file.tell()
        self._file.seek(self._offset)
        while data := self._file.read(min(CHUNK_BYTES, offset - self._offset)):
            self._offset += len(data)
            self._count += data.count(b"\n")
        self._file.seek(position)  # an embedded archive may be being read
        return self._count


def _no_line(_: int) -> None:
    return None


def _through(decoded: Decoded, line_at: LineAt) -> LineAt:
    return lambda offset: line_at(decoded.origin(offset))


def _windows(file: IO[bytes]) -> Iterator[tuple[int, bytes, bool]]:
    """Overlapping pieces that end at punctuation, so that an encoded archive stays whole, unless cut."""
    start = 0
    while True:
        file.seek(start)
        data = file.read(CHUNK_BYTES)
        if len(data) < CHUNK_BYTES:
            yield start, data, False
            return
        pieces, size, step = [data], len(data), 256
        while size < _WIDEST_WINDOW_BYTES and (piece := file.read(step)):
            pieces.append(piece)
            size, step = size + len(piece), min(2 * step, CHUNK_BYTES)
            if _PUNCTUATION.search(piece):
                break
        yield start, b"".join(pieces), size >= _WIDEST_WINDOW_BYTES
        start += size - _OVERLAP_BYTES


@cache
def _sign_table() -> tuple[Patterns, list[decode.Escaping | Format | None]]:
    table: list[tuple[bytes, decode.Escaping | Format | None]] = [
        *((sign, escaping) for escaping in decode.ESCAPINGS for sign in escaping.signs),
        *((form.magic, form) for form in unpack.EMBEDDED),
        *((sign, None) for sign in decode.STREAM_SIGNS),
    ]
    return Patterns([sign for sign, _ in table]), [meaning for _, meaning in table]


def _find_signs(data: bytes) -> _Signs:
    """Cell by cell, so that neither one sign nor a million cost much."""
    (patterns, meanings), signs = _sign_table(), _Signs({}, [])
    for start in range(0, len(data), _CELL_BYTES):
        cell = data[start : start + _CELL_BYTES + _SIGN_BYTES]
        for index, end in () if cell == _ZEROS else patterns.find(cell).items():
            meaning = meanings[index]
            if meaning is None:
                signs.has_stream = True
            elif isinstance(meaning, Format):
                offsets = (match.start() for match in re.finditer(meaning.magic, cell))
                signs.embedded += [(start + at, meaning) for at in offsets if at < _CELL_BYTES]
            else:
                spans = signs.spans.setdefault(meaning, [])
                first, last = start + end - 1, min(len(data), start + _CELL_BYTES + decode.REACH_BYTES)
                if spans and first - decode.REACH_BYTES <= spans[-1][1]:
                    first = min(first, spans.pop()[0])
                spans.append((first, last))
    return signs
