"""Runs an ONNX decoder whose KV cache is its inputs and outputs, as exporters write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.generation.request import Request
from planish.generation.scheduler import Batch
from planish.ir.dtypes import Array
from planish.jit.program import Program

_PAST, _PRESENT = "past_key_values", "present"
_KNOWN = {"input_ids", "attention_mask", "position_ids", "use_cache_branch"}


class OnnxDecoder:
    """The graph takes one dense cache, so each request has its own, and runs by itself."""

    shares_prefixes, most_pages = False, 0

    def __init__(self, program: Program, max_length: int | None, head_size: int | None) -> None:
        self._program, self.max_length = program, max_length
        self._types = {port.name: port.dtype for port in program.inputs}
        outputs = {port.name: port for port in program.outputs}
        pasts = [port for port in program.inputs if port.name.startswith(_PAST)]
        self._presents = {port.name: port.name.replace(_PAST, _PRESENT) for port in pasts}
        for name in self._types.keys() - self._presents.keys() - _KNOWN:
            raise ModelError(f"cannot generate with this model: it has an unknown input, {name!r}")
        if not pasts or "input_ids" not in self._types:
            raise ModelError(f"a decoder must have the inputs input_ids and {_PAST}.*")
        for name in {"logits", *self._presents.values()} - outputs.keys():
            raise ModelError(f"cannot generate with this model: it has no output {name!r}")
        empty = {port.name: _empty_cache(port, head_size) for port in pasts}
        self.token_bytes = sum(x.shape[1] * x.shape[3] * x.itemsize for x in empty.values())
        # They are on the device, so that the results stay there.
        self._empty = {name: program._device.upload(x) for name, x in empty.items()}
        self._caches: dict[Request, dict[str, Any]] = {}
        vocabulary = (outputs["logits"].shape or [None])[-1]
        if not isinstance(vocabulary, int):
            vocabulary = self.run(Batch([trial := Request([0])], 1), every_position=False).shape[-1]
            self.release(trial)
        self.vocabulary: int = vocabulary

    def run(self, batch: Batch, *, every_position: bool) -> Any:
        rows = [self._logits(request, batch.tokens) for request in batch.requests]
        if every_position:
            if rows[0].shape[1] != batch.tokens:
                raise ModelError("the model gives logits for its last position only")
            return rows[0]
        last = [logits[:, -1:] for logits in rows]
        if len(last) == 1:
            return last[0]
        return np.concatenate([self._program._device.download(x) for x in last])

    def _logits(self, request: Request, count: int) -> Any:
        start, caches = request.computed, self._caches.get(request, self._empty)
        known = {
            "input_ids": [request.tokens[start : start + count]],
            "attention_mask": np.ones((1, start + count)),
            "position_ids": np.arange(start, start + count)[None],
            "use_cache_branch": [start > 0],
        }
        feeds = {k: np.asarray(x, self._types[k]) for k, x in known.items() if k in self._types}
        results = self._program.run(feeds | caches, donate=caches)
        self._caches[request] = {past: results[present] for past, present in self._presents.items()}
        return results["logits"]

    def fetch(self, drawn: Any, batch: Batch, *, runs_ahead: bool) -> Array:
        return self._program._device.download(drawn)

    def release(self, request: Request) -> None:
        self._caches.pop(request, None)

    def clear(self, pages: Sequence[int]) -> None:
        """No memory is shared."""


def _empty_cache(port: Port, head_size: int | None) -> Any:
    _, heads, _, features = port.shape if port.shape and len(port.shape) == 4 else [None] * 4
    features = features if isinstance(features, int) else head_size
    if not (isinstance(heads, int) and features):
        raise ModelError(
            f"input {port.name!r} is not a KV cache of [batch, heads, tokens, features]"
        )
    return np.zeros((1, heads, 0, features), port.dtype)
