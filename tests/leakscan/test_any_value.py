"""The decoders with any canary at any alignment. test_scan.py varies what stands round one canary."""

import io
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakscan.match import Needle
from leakscan.scan import Search, scan
from tests.support.disguises import ENCODINGS
from tests.support.properties import examples

# Some disguises leave `%` and `&` as they are, and then these would read as the start of an escape.
PRINTABLE = string.ascii_letters + string.digits + string.punctuation.replace("%", "").replace("&", "")
CANARY = "canary-5c1e97ab"
MISSED = {
    "base64 in short lines": CANARY,
    "base64 three times": CANARY,
    "base64 with line numbers": CANARY + "-0f3a9cd41e7b2c66d8e09b5a77f1c3d2e4a6b8c0d1e2",
}


def verdict_on(data, canary):
    return scan({"file": io.BytesIO(data)}, Search([Needle("canary", "c", canary)])).verdict


@examples(100)
@given(
    canary=st.text(string.ascii_letters + string.digits + "-_/+.:", min_size=12, max_size=60),
    before=st.text(PRINTABLE + " ", max_size=20),
    after=st.text(PRINTABLE + " ", max_size=20),
    encoding=st.sampled_from([name for name in ENCODINGS if name not in MISSED]),
    is_padded=st.booleans(),
)
def test_any_canary_is_found_at_any_alignment(canary, before, after, encoding, is_padded):
    encoded = ENCODINGS[encoding](f"{before}{canary}{after}".encode())
    is_padded |= not encoding.startswith("base64")
    assert verdict_on(encoded if is_padded else encoded.rstrip(b"=\r\n"), canary) == "leak"


@pytest.mark.xfail(strict=True, reason="a run under 32 characters is skipped, and a line's number is kept")
@pytest.mark.parametrize("encoding", MISSED)
def test_the_shortest_and_the_longest_canaries_are_found_too(encoding):
    assert verdict_on(ENCODINGS[encoding](MISSED[encoding].encode()), MISSED[encoding]) == "leak"


STARTS = [
    *(b"\\", b"\\u", b"\\ud83d", b"\\x", b"%", b"%2", b"=", b"=\n", b"&#", b"&#x", b";", b"\0", b"\xff\xfe"),
    *(b"data: ", b'{"delta":', b'"', b"[" * 2000, b"}\n\n", b"0x", b"00000000: ", b"9" * 5000, b"QUJD" * 8),
    *(b"\x1f\x8b\x08", b"PK\x03\x04", b"BZh9", b"x\x9c", b"%PDF-1.4\n", b"From: a\n", b"<?xml ", b"PACK"),
]


@examples(200)
@given(st.lists(st.sampled_from(STARTS) | st.binary(max_size=8), max_size=12).map(b"".join))
def test_no_bytes_crash_a_decoder_or_hide_what_follows_them(junk):
    assert verdict_on(junk, CANARY) in ("clean", "incomplete")
    assert verdict_on(junk + CANARY.encode(), CANARY) == "leak"
