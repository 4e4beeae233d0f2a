"""A transformers model as a source of graphs. It is traced only if the cache has no Executable."""

from __future__ import annotations

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from planish import progress
from planish.errors import ModelError
from planish.executable.guards import Guards
from planish.executable.signature import Port
from planish.frontends.torch.source import ExportedSource
from planish.frontends.torch.symbolic import traced_source
from planish.frontends.torch.tensors import as_array, dtype_of
from planish.generation.decoders.step import Step, exportable, rescaled_rotations
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Check, Expr, Value, in_range, loads_in
from planish.ir.graph import Graph, Map
from planish.ir.terms import Term, Visit, rewrite
from planish.system.cache import Cache, key_of

_INDICES = (
    Port("tokens", np.dtype(np.int64), ("rows", "new")),
    Port("positions", np.dtype(np.int64), ("rows", "new")),
    Port("pages", np.dtype(np.int32), ("rows", "width")),
    Port("wanted", np.dtype(np.int64), ("wanted",)),
)
_EXAMPLE_SIZES = {"rows": 2, "new": 3, "width": 5, "wanted": 7, "pool": 11}
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_MODULE_FIELDS = {*vars(torch.nn.Module()), "training"}


class TracedSource:
    overridable: tuple[Port, ...] = ()

    def __init__(self, model: Any, *, widens: bool) -> None:
        self._model, self._widens = model, widens
        if not isinstance(model, transformers.GenerationMixin):
            raise ModelError(
                f"{type(model).__name__} does not generate text: it has no language head"
            )
        if model.config.is_encoder_decoder:
            raise ModelError(
                f"{type(model).__name__} has an encoder; planish generates with decoders"
            )
        self._step = Step(model, widens=widens)
        caches = [
            Port(f"caches_{n}", DType[dtype].numpy, ("pool", *shape))
            for n, (dtype, shape) in enumerate(self._layout())
        ]
        self.inputs = (*_INDICES, *caches)
        updated = [Port(f"updated_{n}", x.dtype, x.shape) for n, x in enumerate(caches)]
        self.outputs = (Port("logits", None, None), *updated)

    @property
    def max_length(self) -> int | None:
        """Past their original length, some rotary embeddings would outdate the cached keys."""
        config = self._model.config.get_text_config()
        longest: int | None = getattr(config, "max_position_embeddings", None)
        if rescaled_rotations(self._model):
            return config.rope_parameters.get("original_max_position_embeddings", longest)  # type: ignore[no-any-return]
        return longest

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Those on the CPU are not copied."""
        tensors = {**dict(self._step.named_parameters()), **dict(self._step.named_buffers())}
        return {name: as_array(x.detach()) for name, x in tensors.items()}

    def cache_key(self) -> str | None:
        return self._key

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        graph, guards = self._exported.build(example)
        tokens, _, _, wanted, *_ = graph.inputs
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        return _trusting(graph, tokens, vocabulary, wanted), guards

    @cached_property
    def _key(self) -> str | None:
        """Of the code, the settings and the weights' shapes. A hook could do anything."""
        modules = dict(self._model.named_modules())
        kinds = {base for module in modules.values() for base in type(module).__mro__[:-1]}
        try:
            sources = sorted(
                Path(file).read_text("utf-8") for file in {*map(inspect.getfile, kinds)}
            )
        except (OSError, TypeError):
            return None
        parts = [torch.__version__, transformers.__version__, str(self._widens), *sources]
        for name, module in modules.items():
            own = {k: x for k, x in vars(module).items() if k not in _MODULE_FIELDS}
            is_patched = "forward" in own or any(map(torch.is_tensor, own.values()))
            if is_patched or module._forward_hooks or module._forward_pre_hooks:
                return None
            parts.append(f"{name} {type(module).__qualname__} {_described(own)}")
        for tensors in (self._model.named_parameters, self._model.named_buffers):
            parts += (f"{name} {x.dtype} {x.shape}" for name, x in tensors())
        return key_of(*parts, self._model.config.to_json_string(use_diff=False))

    def _layout(self) -> list[tuple[str, list[int]]]:
        """Return the type of each cache, and the shape of one of its pages."""
        cache, key = Cache("executables"), self._key and key_of(self._key, "caches")
        if key and (stored := cache.get(key)):
            return [*map(tuple, json.loads(stored))]
        progress.report("trying the model")
        with self._refusing():
            layout = [(dtype_of(x.dtype).name, [*x.shape[1:]]) for x in self._tried_caches()]
        if key:
            cache.put(key, json.dumps(layout).encode())
        return layout

    def _tried_caches(self) -> list[Any]:
        """Check in PyTorch that steps over a cache give what the model gives without one."""
        place, vocabulary = self._model.device, self._model.get_input_embeddings().weight.shape[0]
        tokens = (torch.arange(7, device=place)[None] * 37 + 11) % vocabulary
        positions, pages = torch.arange(7, device=place)[None], tokens.new_ones(1, 1)
        last = tokens.new_zeros(1)
        _, *caches = self._step(tokens[:, :6], positions[:, :6], pages, last)
        got = self._step(tokens[:, 6:], positions[:, 6:], pages, last, *caches)[0].float()
        want = self._step.plain(input_ids=tokens, use_cache=False)[:, -1:].float()
        is_wide = self._widens or self._model.dtype.itemsize > 2
        if not caches or (got - want).norm() > want.norm() * (1e-3 if is_wide else 0.1):
            raise ModelError("its state is not just a KV cache and the tokens' positions")
        return [*caches]

    @cached_property
    def _exported(self) -> ExportedSource:
        progress.report("tracing the model")
        with self._refusing(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            place = self._model.device
            return traced_source(self._step, self.inputs, _EXAMPLE_SIZES, place, self.weights)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        name = type(self._model).__name__
        try:
            with exportable(self._model):
                yield
        except MemoryError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ModelError(f"cannot generate with {name}: {reason}") from error


def _trusting(graph: Graph, tokens: Value, vocabulary: int, wanted: Value) -> Graph:
    """Drop the checks that the engine has made, for the host would have to wait for them."""
    trusted = {wanted}

    def holds(ok: Expr) -> bool:
        match loads_in(ok):
            case [load] if load.value is tokens:
                return ok is in_range([load], [vocabulary])
            case loads:
                return bool(loads) and trusted.issuperset(load.value for load in loads)

    def rule(term: Term, visit: Visit) -> Any:
        return visit(term.result) if isinstance(term, Check) and holds(term.ok) else None

    nodes = []
    for node in graph.nodes:
        if isinstance(node, Map) and not {tokens, *trusted}.isdisjoint(node.inputs):
            if trusted.issuperset(node.inputs):
                trusted.add(node.output)
            node = replace(node, body=rewrite(node.body, rule))
        nodes.append(node)
    return graph.with_nodes(nodes)


def _described(x: Any) -> str:
    """Spell out plain settings, and name the rest."""
    if isinstance(x, Mapping):
        return str(sorted((str(key), _described(item)) for key, item in x.items()))
    if isinstance(x, list | tuple | set):
        return str((sorted if isinstance(x, set) else list)(map(_described, x)))
    return repr(x) if isinstance(x, _PLAIN) else getattr(x, "__qualname__", type(x).__qualname__)
