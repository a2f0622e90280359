"""Looks for values by encoding each one every common way, which is cheaper than decoding the text."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import quote

from leakscan.report import Kind

_LINE_BREAKS = (b"\\r", b"\\n", b"\r", b"\n")  # as JSON spells them, and plain


@dataclass(frozen=True)
class Needle:
    kind: Kind
    label: str
    value: str = field(repr=False)


class Matcher:
    def __init__(self, needles: Iterable[Needle]) -> None:
        self._forms: dict[bytes, tuple[Needle, str]] = {}
        for needle in needles:
            for encoding, form in _forms(needle.value):
                self._forms.setdefault(form, (needle, encoding))
        self._overlap = 2 * max(map(len, self._forms), default=1)

    def search(self, chunks: Iterable[bytes]) -> Iterator[tuple[Needle, str]]:
        """Each needle in the data, once, with its encoding."""
        forms, tail = self._forms, b""
        for chunk in chunks:
            text = unwrapped = tail + chunk
            # base64 and xxd wrap their output.
            for mark in _LINE_BREAKS:
                unwrapped = unwrapped.replace(mark, b"")
            for form, (needle, encoding) in forms.items():
                if form in forms and form in (unwrapped if encoding in ("base64", "hex") else text):
                    forms = {form: entry for form, entry in forms.items() if entry[0] != needle}
                    yield needle, encoding
            tail = text[-self._overlap :]


def _forms(value: str) -> Iterator[tuple[str, bytes]]:
    raw = value.encode(errors="surrogateescape")
    yield "plain", raw
    yield "json", json.dumps(value)[1:-1].encode()
    yield "json", json.dumps(value, ensure_ascii=False)[1:-1].encode(errors="surrogateescape")
    yield "url", quote(raw, safe="").encode()
    # Less its last byte, this is also within the big-endian form.
    yield "utf-16", value.encode("utf-16-le", errors="surrogatepass")[:-1]
    yield "reversed", raw[::-1]
    yield "hex", raw.hex().encode()
    yield "hex", raw.hex().upper().encode()
    for offset in range(3):
        # Only the characters that do not depend on the neighbouring bytes.
        first, last = -(-offset * 8 // 6), (offset + len(raw)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield "base64", encode(bytes(offset) + raw)[first:last]
