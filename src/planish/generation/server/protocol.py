"""Reads the bodies of OpenAI's completion requests, and writes those of its responses."""

from __future__ import annotations

import reprlib
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from planish.generation.request import Request

_MOST_PROMPTS = 64
_ROLE = {"role": "assistant"}
_OPTIONS = ("temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop", "ignore_eos")
_LENGTHS = ("max_completion_tokens", "max_tokens")
_READ = {"model", "stream", "stream_options", *_OPTIONS, *_LENGTHS}
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
"""They say who is asking, and change no answer."""
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], 0),
    **dict.fromkeys(["echo", "store"], False),
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "suffix": "",
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
"""The parameters that planish cannot honour, each with the value that asks for nothing."""


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class Query:
    """The body of a request, checked but for its options' values."""

    prompts: Sequence[Any]
    """Texts or lists of token ids; for a chat, one list of messages."""
    options: Mapping[str, Any]
    is_chat: bool
    is_streamed: bool
    wants_usage: bool

    @staticmethod
    def of(body: Any, model: str, *, is_chat: bool) -> Query:
        if not isinstance(body, dict):
            raise ApiError("the body must be a JSON object")
        given = {name: value for name, value in body.items() if value is not None}
        if given.get("model", model) != model:
            wanted = reprlib.repr(given["model"])
            raise ApiError(
                f"this server has {model!r}, not {wanted}", 404, "model", "model_not_found"
            )
        subject = "messages" if is_chat else "prompt"
        for name in given.keys() - _READ - _LABELS - {subject}:
            asks_nothing = (
                given[name] is False if name == "logprobs" else given[name] == _NEUTRAL.get(name)
            )
            if not asks_nothing:
                message = f"{reprlib.repr(name)} is not supported"
                raise ApiError(message, 400, name[:100], "unsupported_parameter")
        if subject not in given:
            raise ApiError(f"{subject} is missing", 400, subject)
        options = {name: given[name] for name in _OPTIONS if name in given}
        options["max_new_tokens"] = next((given[x] for x in _LENGTHS if x in given), None)
        is_streamed, streaming = given.get("stream", False), given.get("stream_options", {})
        if not isinstance(is_streamed, bool):
            raise ApiError("stream must be true or false", 400, "stream")
        if not isinstance(streaming, dict) or streaming.keys() - {"include_usage"}:
            raise ApiError("stream_options may only have include_usage", 400, "stream_options")
        prompts = [_messages(given[subject])] if is_chat else _prompts(given[subject])
        return Query(prompts, options, is_chat, is_streamed, bool(streaming.get("include_usage")))


def _prompts(given: Any) -> list[Any]:
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    if is_several and len(given) > _MOST_PROMPTS:
        raise ApiError(f"a request may have at most {_MOST_PROMPTS} prompts", 400, "prompt")
    return [*given] if is_several else [given]


def _messages(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(x, dict) for x in given):
        raise ApiError("messages must be a list of objects", 400, "messages")
    return [*map(_message, given)]


def _message(given: dict[str, Any]) -> dict[str, Any]:
    role, content = given.get("role"), given.get("content")
    if role not in ("system", "developer", "user", "assistant"):
        raise ApiError(f"the role {reprlib.repr(role)} is not supported", 400, "messages")
    for name in given.keys() - {"role", "content"}:
        if given[name]:
            raise ApiError(f"{reprlib.repr(name)} in a message is not supported", 400, "messages")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not (
            isinstance(part, dict)
            and part.get("type") == "text"
            and isinstance(part.get("text"), str)
        ):
            raise ApiError("a message's content must be text", 400, "messages")
    text = "\n".join(part["text"] for part in parts)
    return {"role": "system" if role == "developer" else role, "content": text}


@dataclass(frozen=True)
class Reply:
    """Makes the response to one query, whole or as chunks."""

    query: Query
    model: str
    requests: Sequence[Request]
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self) -> dict[str, Any]:
        choices = [
            self._choice(index, "message", request.completion().text, request.finish_reason, _ROLE)
            for index, request in enumerate(self.requests)
        ]
        return self._body("chat.completion", choices) | {"usage": self._usage()}

    def first_chunk(self) -> dict[str, Any]:
        """A client joins every field of the deltas, so a chat's role is sent once."""
        return self._body("chat.completion.chunk", [self._choice(0, "delta", "", None, _ROLE)])

    def chunk(self, index: int, text: str, finish_reason: str | None) -> dict[str, Any]:
        choice = self._choice(index, "delta", text, finish_reason, {})
        return self._body("chat.completion.chunk", [choice])

    def last_chunk(self) -> dict[str, Any]:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage()}

    def _choice(
        self, index: int, key: str, text: str, reason: str | None, more: dict[str, str]
    ) -> dict[str, Any]:
        said = {key: more | {"content": text}} if self.query.is_chat else {"text": text}
        return {"index": index, **said, "logprobs": None, "finish_reason": reason}

    def _body(self, chat_kind: str, choices: list[Any]) -> dict[str, Any]:
        prefix, kind = (
            ("chatcmpl", chat_kind) if self.query.is_chat else ("cmpl", "text_completion")
        )
        about = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created}
        return about | {"model": self.model, "choices": choices}

    def _usage(self) -> dict[str, Any]:
        prompt = sum(request.prompt_length for request in self.requests)
        total = sum(len(request.tokens) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": total - prompt,
            "total_tokens": total,
            "prompt_tokens_details": {"cached_tokens": sum(x.reused for x in self.requests)},
        }
