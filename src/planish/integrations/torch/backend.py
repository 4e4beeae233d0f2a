"""The back end of `torch.compile`.

Dynamo hands over a graph of PyTorch's Python calls. AOTAutograd makes it a functional graph of ATen
operators, and around that replays mutations, aliasing and autocast. The rest happens in the first
call, where an error reaches the user as it is, and leaves nothing behind.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch.utils._pytree import tree_leaves

from planish.errors import InputError
from planish.frontends.torch.decompositions import decompositions
from planish.integrations.torch.frozen import can_freeze
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.partition import compile_parts

_NEEDS_GRADIENTS = "a call that needs gradients; make it under torch.no_grad() or inference_mode()"


class _NeedsGradientsError(Exception):
    pass


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` names settings of Inductor's, and changes nothing here."""
    try:
        settings = Options.of(options)
    except InputError:
        return lambda *_: Options.of(options)
    try:
        _refuse_gradients(graph)
        traced: Callable[..., Any] = aot_autograd(
            fw_compiler=_refuse_training,
            inference_compiler=partial(_Compiled, settings),
            decompositions=decompositions(),
        )(graph, example_inputs)
    except (RestartAnalysis, SkipFrame):  # Dynamo's own control flow.
        raise
    except _NeedsGradientsError:
        return _in_pytorch(graph, settings, _NEEDS_GRADIENTS)
    except Exception as error:
        return _in_pytorch(graph, settings, f"a graph that cannot be traced ({describe(error)})")
    return traced


def _refuse_gradients(graph: Any) -> None:
    """AOTAutograd would find out too, but only by tracing the backward pass."""
    outputs = graph.graph.output_node().all_input_nodes
    results = tree_leaves([node.meta.get("example_value") for node in outputs])
    if torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in results):
        raise _NeedsGradientsError


def _refuse_training(*_: object) -> None:
    raise _NeedsGradientsError


def _in_pytorch(graph: Any, options: Options, reason: str) -> Callable[..., Any]:
    fall_back_once = cache(partial(options.fall_back, reason))

    def run(*arguments: Any) -> Any:
        fall_back_once()
        return graph(*arguments)

    return run


class _Compiled:
    """A functional graph, which its first call compiles."""

    _boxed_call = True
    """Tells AOTAutograd to pass the arguments as one list."""

    def __init__(self, options: Options, graph: Any, _example_inputs: Sequence[Any]) -> None:
        self._graph, self._options = graph, options
        self._frozen = _weight_places(graph) if options.freeze else []
        self._run: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        return (self._run or self._compile(arguments))(*arguments)

    def _compile(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        with self._lock:
            if self._run is None:
                weights = {place: arguments[place] for place in self._frozen}
                weights = {place: x for place, x in weights.items() if can_freeze(x)}
                self._run = compile_parts(self._graph, weights, self._options)
            return self._run


def _weight_places(graph: Any) -> list[int]:
    """Return which arguments of the graph being traced are weights that it does not change."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    changes = [each.mutates_data or each.mutates_metadata for each in metadata.input_info]
    if len(changes) != len(
        graph.graph.find_nodes(op="placeholder")
    ):  # Subclasses were taken apart.
        return []
    return [place for place in metadata.static_input_indices if not changes[place]]
