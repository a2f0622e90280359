"""OpenAI Chat Completions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from orchestrator.gateway import sse
from orchestrator.gateway.prices import Usage
from orchestrator.gateway.speech import Offered, Speech, ToolResult
from orchestrator.gateway.sse import Event, Json
from orchestrator.gateway.wires import base, openai_common
from orchestrator.gateway.wires.base import Answer, Request, Wire, as_object, blocks, objects, tokens

_REPEATED_IN_DELTAS = ("role", "id", "type", "name", "format")
_FAILED_FINISHES = ("error", "insufficient_system_resource")  # OpenRouter's and DeepSeek's


class Chat(Wire):
    name = "chat"
    api = "openai"
    route = "/v1/chat/completions"
    conversation_key = "messages"
    answer_key = "choices"
    limit_keys = ("max_completion_tokens", "max_tokens")
    prompt_fields = frozenset(
        """model tools tool_choice functions function_call parallel_tool_calls response_format
        reasoning_effort verbosity reasoning thinking enable_thinking""".split()
    )
    other_fields = openai_common.FIELDS | {
        *("n", "seed", "stop", "logit_bias", "logprobs", "frequency_penalty", "presence_penalty"),
        *("top_k", "min_p", "repetition_penalty", "cache_control", "modalities"),
    }

    def inspect(self, request: Request) -> None:
        body = request.body
        for holder in (body, *(piece.content for piece in request.pieces[1:])):
            for tool in objects(holder.get("tools"), "tools"):
                if tool.get("type") not in ("function", "custom"):
                    raise base.server_tool(tool.get("type"))
        for piece in request.pieces[1:]:
            if piece.content.get("audio"):
                raise base.remote_media("audio")
            for part in blocks(piece.content.get("content")):
                kind = str(part.get("type"))
                if kind == "image_url":
                    openai_common.add_image(piece, kind, as_object(part.get(kind)).get("url", part.get(kind)))
                elif kind == "file":
                    openai_common.add_file(piece, kind, as_object(part.get(kind)))
                elif kind not in ("text", "refusal", "thinking"):
                    raise base.unknown_content(kind)
        if body.get("modalities", ["text"]) != ["text"]:
            raise base.Refusal("field", 'only text output can be metered, so `modalities` must be ["text"]')
        request.choices = base.whole_number(body, "n") if "n" in body else 1
        openai_common.note_billing(request)

    def outgoing(self, body: Json, output_limit: int | None, is_vendor: bool) -> Json:
        if output_limit is not None and not is_vendor:
            # Compatible servers all honour the older name, and some ignore the newer. OpenAI rejects it.
            body = {"max_tokens": output_limit} | body
        body = super().outgoing(body, output_limit, is_vendor)
        if body.get("stream"):
            return body | {"stream_options": as_object(body.get("stream_options")) | {"include_usage": True}}
        return body

    def replay(self, events: list[Event], body: Json) -> bytes:
        if not as_object(body.get("stream_options")).get("include_usage"):
            # A client that did not ask for this chunk may assume that every chunk has a choice.
            events = [event for event in events if event.data.get("choices") or not event.data.get("usage")]
        return super().replay(events, body)

    def count_query(self, request: Request, known_pieces: int) -> tuple[str, Json]:
        # This API counts nothing, so its neighbour is asked about what is new.
        media, texts = [], []
        for piece in request.pieces[known_pieces:]:
            parts = list(blocks(piece.content.get("content")))
            media += [each for each in map(_as_input, parts) if each]
            texts.append(piece.content | {"content": [part for part in parts if not _as_input(part)]})
        text = "\n".join(_strings(texts))
        content = [{"type": "input_text", "text": text}, *media]
        return "/v1/responses/input_tokens", {
            "model": request.model,
            "input": [{"role": "user", "content": content}],
        }

    def failure(self, answer: Json) -> Json | None:
        for choice in blocks(answer.get("choices")):
            if choice.get("error") or choice.get("finish_reason") in _FAILED_FINISHES:
                return {"error": choice.get("error") or f"the answer ended on {choice['finish_reason']}"}
        return super().failure(answer)

    def assemble(self, events: list[Event]) -> Answer:
        completion: Json = {}
        choices: dict[int, Json] = {}
        error = None
        for data in (event.data for event in events):
            error = data if data.get("error") else error
            completion |= {key: value for key, value in data.items() if value and key != "choices"}
            for delta in blocks(data.get("choices")):
                index = tokens(delta, "index")
                choice = choices.setdefault(index, {"index": index, "message": {}, "finish_reason": None})
                _merge(choice["message"], as_object(delta.get("delta")))
                choice |= {"error": delta["error"]} if delta.get("error") else {}
                choice["finish_reason"] = delta.get("finish_reason") or choice["finish_reason"]
        finished = bool(choices) and all(choice["finish_reason"] for choice in choices.values())
        is_done = any(event.is_done for event in events)
        is_whole = (is_done and bool(choices)) or (finished and "usage" in completion)
        body = completion | {"object": "chat.completion", "choices": list(choices.values())}
        return Answer(body, is_whole, error, bool(choices))

    def usage(self, answer: Json) -> list[Usage]:
        return openai_common.usage(answer, "prompt_tokens", "completion_tokens")

    def hit_output_limit(self, answer: Json) -> bool:
        return any(choice.get("finish_reason") == "length" for choice in blocks(answer.get("choices")))

    def offered(self, body: Json) -> Iterator[Offered]:
        for holder in (body, *blocks(body.get("messages"))):
            for tool in blocks([holder.get("tools"), holder.get("functions")]):
                yield base.named_tool(as_object(tool.get(str(tool.get("type")))) or tool)

    def speech(self, message: Json) -> Iterator[Speech]:
        if message.get("role") in ("tool", "function"):
            yield ToolResult(str(message.get("tool_call_id")), base.text_of(message.get("content")))
            return
        yield from base.words(message, message.get("reasoning_content") or message.get("reasoning"), True)
        yield from base.words(message, [message.get("content"), message.get("refusal")])
        for call in blocks(message.get("tool_calls")):
            tool = as_object(call.get("function") or call.get("custom"))
            yield base.tool_call(call.get("id"), tool.get("name"), tool.get("arguments", tool.get("input")))

    def messages_of(self, answer: Json) -> list[Json]:
        return [
            as_object(choice.get("message")) | {"role": "assistant"}
            for choice in blocks(answer.get("choices"))
        ]

    def error_event(self, error: Json) -> bytes:
        return sse.encode({"error": error.get("error", error)})


def _merge(into: Json, delta: Json) -> None:
    for key, value in delta.items():
        known = into.get(key)
        if isinstance(value, str) and isinstance(known, str):
            into[key] = (known or value) if key in _REPEATED_IN_DELTAS else known + value
        elif isinstance(value, dict):
            into[key] = as_object(known)
            _merge(into[key], value)
        elif isinstance(value, list):
            into[key] = known if isinstance(known, list) else []
            for item in blocks(value):
                same = (each for each in into[key] if "index" in item and each.get("index") == item["index"])
                if (target := next(same, None)) is None:
                    into[key].append(target := {})
                _merge(target, item)
        elif value is not None:
            into[key] = value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield f'"{name}": '
            yield from _strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    else:
        yield str(value)


def _as_input(part: Any) -> Json | None:
    """An image or a file, in the form that Responses takes."""
    kind = as_object(part).get("type")
    if kind == "image_url":
        image = as_object(part.get(kind))
        return {"type": "input_image", "image_url": image.get("url", part.get(kind)), "detail": "high"}
    return as_object(part.get(kind)) | {"type": "input_file"} if kind == "file" else None
