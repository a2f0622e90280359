"""Server-sent events, as whole answers: the gateway never passes on part of a stream."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass
from typing import Any

import orjson

Json = dict[str, Any]

CONTENT_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"
_MAX_DEPTH = 200
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)
_LINE_END = re.compile(rb"\r\n?")


@dataclass(frozen=True)
class Event:
    raw: bytes
    data: Json  # empty unless the event holds a JSON object
    is_done: bool = False


def parse(stream: bytes) -> list[Event]:
    if b"\r" in stream:
        stream = _LINE_END.sub(b"\n", stream)
    events = []
    for block in stream.removeprefix(codecs.BOM_UTF8).split(b"\n\n"):
        if block.strip():
            payload = b"\n".join(_DATA.findall(block))
            events.append(Event(block + b"\n\n", json_object(payload) or {}, payload.strip() == b"[DONE]"))
    return events


def encode(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def to_bytes(value: Any, sort_keys: bool = False) -> bytes:
    """As JSON. Every call holds the whole conversation, which the standard encoder is slow to write."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS * sort_keys)
    except orjson.JSONEncodeError:  # half a surrogate pair, or a number beyond 64 bits
        return json.dumps(value, sort_keys=sort_keys).encode()


def json_object(text: bytes | str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and (len(text) < _MAX_DEPTH or _is_shallow(value)) else None


def _is_shallow(value: Json) -> bool:
    """Python can parse deeper than it can later write, from further down its stack."""
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return True
    return False
