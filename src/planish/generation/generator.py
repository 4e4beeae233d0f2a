"""Generator: text from a language model, as whole completions or as a stream."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from planish.errors import InputError, ModelError
from planish.extras import needing
from planish.generation.detokenizer import Detokenizer
from planish.generation.engine import Engine
from planish.generation.loading import open_model, open_tokenizer
from planish.generation.options import Options
from planish.generation.pages import PAGE_TOKENS, pages_for
from planish.generation.request import Completion, Request
from planish.generation.scheduler import MOST_RUNNING
from planish.jit.devices import open_device
from planish.system.floating_point import default_floating_point

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_USUAL_LENGTH = 2048
"""For a model that does not say how long a text it takes."""
_CACHE_SHARE = 4
"""The KV cache takes at most this fraction of the device's memory."""


class Generator:
    """A language model, compiled. It is thread-safe, and concurrent calls share its batches.

    Every method that generates takes these options: `max_new_tokens`, `temperature` (0 is greedy),
    `top_p`, `top_k`, `repetition_penalty`, `seed`, `stop` and `ignore_eos`. One that is left out
    takes its value in `config`, which is the model's generation config.

    Args:
        model: a Hugging Face id or folder, a transformers model, or an ONNX decoder with a cache.
        device: "cpu", "cuda" or "cuda:N".
        quantize: "int8", "int4" or "fp8", to round the weights to that type.
        threads: how many CPU threads a step uses; by default, what affinity and cgroup allow.
        tokenizer: a transformers tokenizer, or its id or folder; by default, the model's own.
        max_length: the most tokens in a prompt and its completion; by default, the model's own.
    """

    def __init__(
        self,
        model: Any,
        device: str = "cpu",
        quantize: str | None = None,
        threads: int | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
    ) -> None:
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise InputError(f"max_length must be a positive integer, not {max_length!r}")
        target = open_device(device, threads)
        with default_floating_point():
            decoder, self.config, home = open_model(model, target, quantize)
        if max_length and decoder.max_length and max_length > decoder.max_length:
            raise InputError(
                f"max_length is {max_length}, but the model takes {decoder.max_length}"
            )
        self._tokenizer_source = home if tokenizer is None else tokenizer
        self._vocabulary = decoder.vocabulary
        length = max_length or decoder.max_length or _USUAL_LENGTH
        affordable = target.memory_bytes() // _CACHE_SHARE // (decoder.token_bytes * PAGE_TOKENS)
        pages = max(min(affordable, MOST_RUNNING * pages_for(length)), pages_for(max_length or 1))
        self.max_length = min(length, pages * PAGE_TOKENS)
        self._engine = Engine(decoder, target, pages)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None if the model came without one."""
        source = self._tokenizer_source
        return open_tokenizer(source) if isinstance(source, str | os.PathLike) else source

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continue each prompt, which is a text or a list of token ids."""
        prompts = _listed(prompts, "prompts must be a list of texts, or of lists of token ids")
        requests = [self._request_for(prompt, options, is_chat=False) for prompt in prompts]
        with self._running(requests):
            return [self._finish(request).completion() for request in requests]

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer a conversation: a list of dicts, each with a "role" and a "content"."""
        with self._running([request := self._chat_request(messages, options)]):
            return self._finish(request).completion()

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[str]:
        """Yield the text of one completion as it comes. A piece never splits a character."""
        self._needed_tokenizer("a stream")
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
        return self._pieces(self._request_for(prompt, options, is_chat=is_chat))

    def score(self, tokens: Prompt) -> list[float]:
        """Return the log-probability of each token after the first, given those before it."""
        ids = self._encode(tokens)
        self._check_length(len(ids), 0)
        with self._running([request := Request(ids, scores=(scores := list[float]()))]):
            self._finish(request).completion()
        return scores

    def app(self, name: str, api_key: str | None = None) -> Any:
        """Return the ASGI application of `planish serve`. Clients call the model `name`."""
        if api_key is not None and not api_key:
            raise InputError("the API key is empty")
        self._needed_tokenizer("a server")
        with needing("serve", "Generator.app"):
            from planish.generation.server.app import Server
        return Server(self._engine, self._request_for, name, api_key).app()

    def _request_for(self, prompt: Any, options: Mapping[str, Any], *, is_chat: bool) -> Request:
        return (
            self._chat_request(prompt, options)
            if is_chat
            else self._request(self._encode(prompt), options)
        )

    def _pieces(self, request: Request) -> Iterator[str]:
        with self._running([request]):
            while not request.is_done or request.pieces:
                if request.pieces:
                    yield request.pieces.popleft()
                else:
                    self._engine.step()
        request.completion()

    @contextmanager
    def _running(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            for request in requests:
                self._engine.submit(request)
            yield
        finally:
            for request in requests:
                request.is_cancelled = True

    def _finish(self, request: Request) -> Request:
        while not request.is_done:
            self._engine.step()
        return request

    def _request(
        self, ids: list[int], given: Mapping[str, Any], *, continues: bool = True
    ) -> Request:
        """`continues` says that the completion's text follows the prompt's, spaces and all."""
        options = Options.of(given, self.config)
        self._check_length(len(ids), 1)
        new = self.max_length if options.max_new_tokens is None else options.max_new_tokens
        request = Request(ids, options, limit=min(len(ids) + new, self.max_length))
        if tokenizer := self._needed_tokenizer("a stop string") if options.stop else self.tokenizer:
            plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            decode = partial(tokenizer.decode, **plain)
            request.detokenizer = Detokenizer(decode, ids if continues else (), options.stop)
        if not options.ignore_eos and (ends := self.config.get("eos_token_id")) is not None:
            request.end_tokens = {ends} if isinstance(ends, int) else {*ends}
        request.finish_reason = None if new else "length"
        return request

    def _chat_request(self, messages: Any, options: Mapping[str, Any]) -> Request:
        expected = 'messages must be a list of dicts, each with a "role" and a "content"'
        messages = _listed(messages, expected)
        if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise InputError(expected)
        tokenizer = self._needed_tokenizer("a chat")
        if not tokenizer.chat_template:
            raise ModelError("the model has no chat template, so it can only continue a text")
        try:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(f"the chat template refused the messages: {error}") from None
        return self._request(self._tokenize(text, add_special=False), options, continues=False)

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenize(prompt, add_special=True)
        expected = "a prompt must be a text or a list of token ids"
        try:
            ids = [*map(operator.index, _listed(prompt, expected))]
        except TypeError:
            raise InputError(expected) from None
        return self._in_vocabulary(ids)

    def _tokenize(self, text: str, *, add_special: bool) -> list[int]:
        tokenizer = self._needed_tokenizer("a prompt of text")
        # Tokenising is slow, so a text that cannot possibly fit is refused first.
        if len(text) > self.max_length and len(text) > self.max_length * self._longest_token:
            raise InputError(f"the prompt is longer than the model's {self.max_length} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error.reason}") from None
        ids = tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]
        return self._in_vocabulary(ids)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocabulary:
                raise InputError(f"token {token} is outside the vocabulary of {self._vocabulary}")
        return ids

    def _check_length(self, length: int, spare: int) -> None:
        if not length:
            raise InputError("the prompt is empty")
        if length + spare > self.max_length:
            most = self.max_length - spare
            raise InputError(f"the prompt has {length} tokens, and the limit is {most}")

    def _needed_tokenizer(self, user: str) -> Any:
        if self.tokenizer is None:
            raise InputError(f"{user} needs a tokenizer, and the model has none: give tokenizer=")
        return self.tokenizer


def _listed(items: Any, expected: str) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple | range):
        raise InputError(f"{expected}, not a {type(items).__name__}")
    return [*items]
