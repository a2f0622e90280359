"""What Responses and Chat Completions have in common."""

from __future__ import annotations

from orchestrator.gateway.prices import STANDARD, Caching, Usage
from orchestrator.gateway.sse import Json
from orchestrator.gateway.wires import base
from orchestrator.gateway.wires.base import Piece, Request, as_object, tokens

FIELDS = frozenset(
    """stream stream_options metadata store temperature top_p top_logprobs user safety_identifier service_tier
    prompt_cache_key prompt_cache_options prompt_cache_retention""".split()
)
# The dearest documented case: gpt-4o-mini bills 2,833 tokens and 5,667 for each of 8 tiles.
_IMAGE_TOKENS = 50_000


def note_billing(request: Request) -> None:
    request.tier = _tier(request.body.get("service_tier"))
    if options := as_object(request.body.get("prompt_cache_options")):
        is_long = options.get("ttl") not in (None, "30m")
        request.caching = max(request.caching, Caching.LONG if is_long else Caching.SHORT)


def add_image(piece: Piece, kind: str, url: object) -> None:
    if not isinstance(url, str) or not url.startswith("data:"):
        raise base.remote_media(kind)
    base.add_media(piece, url, _IMAGE_TOKENS)


def add_file(piece: Piece, kind: str, file: Json) -> None:
    data = file.get("file_data")
    if file.get("file_id") or file.get("file_url") or not isinstance(data, str):
        raise base.remote_media(kind)
    # Some compatible servers fetch `file_data` when it is a URL. Base64 has no colon.
    if ":" in data and not data.startswith("data:"):
        raise base.remote_media(kind)
    base.add_media(piece, data, None)


def usage(answer: Json, input_key: str, output_key: str) -> list[Usage]:
    reported = as_object(answer.get("usage"))
    all_input, details = tokens(reported, input_key), as_object(reported.get(f"{input_key}_details"))
    if not all_input or not isinstance(reported.get(output_key), int):
        return []
    read = min(tokens(details, "cached_tokens"), all_input)
    written = min(tokens(details, "cache_write_tokens"), all_input - read)
    long = min(tokens(details.get("cache_write_tokens_details"), "ttl_12h_tokens"), written)
    reasoning = tokens(reported.get(f"{output_key}_details"), "reasoning_tokens")
    output = tokens(reported, output_key)
    # Some compatible servers leave reasoning out of the output, and count it in the total.
    if reasoning and tokens(reported, "total_tokens") == all_input + output + reasoning:
        output += reasoning
    tier = _tier(answer.get("service_tier")) or STANDARD
    return [Usage(all_input - read - written, read, written - long, long, output, reasoning, tier)]


def _tier(named: object) -> str | None:
    if named in (None, "auto"):
        return None
    return STANDARD if named in ("default", "on_demand") else str(named)
