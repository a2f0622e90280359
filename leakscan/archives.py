"""Archives and compressed streams. Each reader starts where the file stands."""

from __future__ import annotations

import binascii
import bz2
import codecs
import gzip
import lzma
import os
import re
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from typing import IO

from leakscan.members import CHUNK_BYTES, Member, Unreadable, chunks_of, whole

_GIT_HEADER = re.compile(rb"\A(?:blob|tree|commit|tag) \d+\0")
_OFFSET_DELTA, _NAMED_DELTA = 6, 7


def inflate(file: IO[bytes], window_bits: int = zlib.MAX_WBITS) -> Iterator[bytes]:
    """One deflate stream. It leaves the file at that stream's end."""
    stream = zlib.decompressobj(window_bits)
    while not stream.eof:
        data = stream.unconsumed_tail or file.read(4096)
        if not (chunk := stream.decompress(data, CHUNK_BYTES)) and not data:
            raise EOFError
        yield chunk
    file.seek(-len(stream.unused_data), os.SEEK_CUR)


def _single(stream: BufferedIOBase) -> Iterator[Member]:
    yield Member(None, chunks_of(stream))


def of_gzip(file: IO[bytes]) -> Iterator[Member]:
    return _single(gzip.open(file))


def of_bzip2(file: IO[bytes]) -> Iterator[Member]:
    return _single(bz2.open(file))


def of_xz(file: IO[bytes]) -> Iterator[Member]:
    return _single(lzma.open(file))


def of_zstd(file: IO[bytes]) -> Iterator[Member]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return _single(zstd.open(file))


def of_zlib(file: IO[bytes]) -> Iterator[Member]:
    """Most often one of git's loose objects."""

    def content() -> Iterator[bytes]:
        chunks = inflate(file)
        yield _GIT_HEADER.sub(b"", next(chunks))
        yield from chunks

    yield Member(None, content())


def of_tar(file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
        for entry in tar:
            content = tar.extractfile(entry) if entry.isfile() else None
            yield Member(entry.name, chunks_of(content) if content else ())


def of_zip(file: IO[bytes]) -> Iterator[Member]:
    def content(info: zipfile.ZipInfo) -> Iterator[bytes]:
        if info.flag_bits & 1:
            raise Unreadable("it is encrypted")
        if info.compress_type == zipfile.ZIP_BZIP2:
            # zipfile would expand a block of it whole, and 4 kB can make gigabytes.
            file.seek(info.header_offset)
            _read_entry_header(file)
            with bz2.open(file) as stream:
                yield from chunks_of(stream)
        else:
            with archive.open(info) as member:
                yield from chunks_of(member, 4096 if info.compress_type == zipfile.ZIP_LZMA else CHUNK_BYTES)

    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            yield Member(info.filename, content(info))


def _read_entry_header(file: IO[bytes]) -> tuple[str, bool]:
    """Its name, and whether it is deflated and not encrypted."""
    flags, method, name_bytes, extra_bytes = struct.unpack("<6xHH16xHH", file.read(30))
    name = file.read(name_bytes).decode(errors="replace")
    file.seek(extra_bytes, os.SEEK_CUR)
    return name, method == zipfile.ZIP_DEFLATED and not flags & 1


def of_zip_entry(file: IO[bytes]) -> Iterator[Member]:
    """One entry, by its own header: for an archive whose directory is missing or cannot be found."""
    name, is_deflated = _read_entry_header(file)
    if is_deflated:
        yield Member(name, inflate(file, -zlib.MAX_WBITS))


def of_git_pack(file: IO[bytes]) -> Iterator[Member]:
    def skip_number() -> int:
        first = byte = file.read(1)[0]
        while byte & 0x80:
            byte = file.read(1)[0]
        return first

    [count] = struct.unpack(">8xI", file.read(12))
    for number in range(1, count + 1):
        kind = skip_number() >> 4 & 7
        if kind == _OFFSET_DELTA:
            skip_number()
        elif kind == _NAMED_DELTA:
            file.seek(20, os.SEEK_CUR)
        chunks = inflate(file)
        yield Member(f"object {number}", _inserted(whole(chunks)) if kind >= _OFFSET_DELTA else chunks)


def _inserted(delta: bytes) -> Iterator[bytes]:
    """What a delta adds. What it copies is in its base, which is read too."""
    at = 0
    for _ in ("the base's size", "the result's size"):
        while delta[at] & 0x80:
            at += 1
        at += 1
    added = [b"\n"]  # so that part of an archive is not taken for a damaged one
    while at < len(delta):
        is_copy, operand = divmod(delta[at], 0x80)
        size = operand.bit_count() if is_copy else operand
        added.append(b"\n" if is_copy else delta[at + 1 : at + 1 + size])
        at += 1 + size
    yield b"".join(added)


def of_base64(file: IO[bytes]) -> Iterator[Member]:
    def content() -> Iterator[bytes]:
        rest = b""
        for chunk in chunks_of(file):
            text = rest + re.sub(rb"[^A-Za-z0-9+/]+", b"", chunk.replace(b"-", b"+").replace(b"_", b"/"))
            text, rest = text[: len(text) // 4 * 4], text[len(text) // 4 * 4 :]
            yield binascii.a2b_base64(text)
        yield binascii.a2b_base64(rest + b"==") if len(rest) > 1 else b""

    yield Member(None, content())


def of_utf16(file: IO[bytes]) -> Iterator[Member]:
    yield Member(None, (text.encode() for text in codecs.iterdecode(chunks_of(file), "utf-16", "replace")))
