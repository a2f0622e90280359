"""Opens archives and compressed files, by their content and never by their name."""

from __future__ import annotations

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

_COMPRESSED: dict[bytes, tuple[str, Callable[[IO[bytes]], Any]]] = {
    b"\x1f\x8b\x08": ("gzip", gzip.open),
    b"\xfd7zXZ\x00": ("xz", lzma.open),
    **{b"BZh%d1AY&SY" % level: ("bzip2", bz2.open) for level in range(1, 10)},
}
_CLOSED = {
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"Rar!\x1a\x07": "a RAR archive",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"Salted__": "encrypted by OpenSSL",
    b"U2FsdGVkX1": "encrypted by OpenSSL",
    b"age-encryption.org/": "encrypted by age",
    b"-----BEGIN PGP MESSAGE": "encrypted by PGP",
}
# What the standard library raises on damaged or unsupported archives.
DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError, OverflowError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)


class Unreadable(Exception):
    pass


def members(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes] | None]]:
    """What a seekable file holds, by name; None for an encrypted member. Nothing for a plain file."""
    file.seek(0)
    start = file.read(512)
    file.seek(0)
    for magic, what in _CLOSED.items():
        if start.startswith(magic):
            raise Unreadable(f"it is {what}")
    for magic, (name, opener) in _COMPRESSED.items():
        if start.startswith(magic):
            yield name, opener(file)
            return
    if start[257:262] == b"ustar" and start[262:263] in (b"\0", b" "):
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for entry in tar:
                if entry.isfile() and (content := tar.extractfile(entry)):
                    yield entry.name, content
    elif start.startswith(b"PK\x03\x04") or _ends_in_zip(file):
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                yield info.filename, None if info.flag_bits & 1 else archive.open(info)


def _ends_in_zip(file: IO[bytes]) -> bool:
    # zipfile.is_zipfile goes by four bytes, which any program that handles zip files holds too.
    try:
        return bool(zipfile.ZipFile(file).infolist())
    except DAMAGE:
        return False
