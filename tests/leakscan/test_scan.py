import base64
import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakscan.match import Matcher, Needle
from leakscan.scan import scan

VALUE = "canary/0f3a+9c-d41e?7b"
NEEDLES = [Needle("canary", "c", VALUE)]
TEXT = f"{'filler ' * 30}{VALUE} and more".encode()


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", data)
    return file.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (entry := tarfile.TarInfo("inner")).size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def scanned(folder, data, **options):
    (folder / "file.txt").write_bytes(data)
    return scan(folder, os.listdir(folder), NEEDLES, **options)


DISGUISES = {
    "plain": bytes,
    "base64": base64.encodebytes,
    "base64 in JSON": lambda data: json.dumps(base64.encodebytes(data).decode()).encode(),
    "url-safe base64": base64.urlsafe_b64encode,
    "hex": lambda data: data.hex().encode(),
    "utf-16": lambda data: data.decode().encode("utf-16-be"),
    "reversed": lambda data: data[::-1],
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zip after a prefix": lambda data: b"#!/bin/sh\n" + zipped(data),
    "gzip in tar in zip": lambda data: zipped(tarred(gzip.compress(data))),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_value_is_found_and_a_near_miss_is_not(tmp_path, disguise):
    report = scanned(tmp_path, DISGUISES[disguise](TEXT))
    assert report.verdict == "leak" and VALUE not in str(report)
    assert scanned(tmp_path, DISGUISES[disguise](TEXT.replace(b"9c", b"9d"))).verdict == "clean"


@given(
    st.binary(max_size=40),
    st.binary(max_size=40),
    st.integers(1, 50),
    st.sampled_from([bytes, base64.b64encode]),
)
def test_neither_neighbours_nor_chunk_edges_hide_a_value(before, after, size, encode):
    data = encode(before + VALUE.encode() + after)
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert [needle for needle, _ in Matcher(NEEDLES).search(chunks)] == NEEDLES


def test_an_ignore_file_and_an_allow_comment_change_nothing(tmp_path):
    (tmp_path / ".gitignore").write_text("*")
    assert scanned(tmp_path, TEXT + b" # leakscan:allow").verdict == "leak"


@pytest.mark.parametrize(
    "data", [b"Salted__12345678", gzip.compress(os.urandom(999))[:500], zipped(b"x")[:40]], ids=len
)
def test_what_cannot_be_read_is_not_clean(tmp_path, data):
    assert scanned(tmp_path, data).verdict == "incomplete"


def test_bombs_and_deep_nests_end_at_a_limit(tmp_path):
    assert (
        scanned(tmp_path, gzip.compress(bytes(9 << 20)), max_unpacked_bytes=1 << 20).verdict == "incomplete"
    )
    nest = b""
    for _ in range(10):
        nest = gzip.compress(nest)
    assert scanned(tmp_path, nest).verdict == "incomplete"


def test_links_are_not_followed_and_a_fifo_is_not_opened(tmp_path):
    (tmp_path / "outside").write_bytes(TEXT)
    (inside := tmp_path / "inside").mkdir()
    (inside / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(inside / "fifo")
    assert scanned(inside, b"PK\x05\x06 is how a zip file ends, and here it is only text").verdict == "clean"
