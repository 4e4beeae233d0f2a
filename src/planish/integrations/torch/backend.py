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
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from planish.errors import InputError
from planish.frontends.torch.corrections import correct_calls
from planish.frontends.torch.decompositions import decompositions
from planish.integrations.torch.frozen import can_freeze
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.partition import compile_parts
from planish.jit.collector import collector_paused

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
        correct_calls(graph)
        with collector_paused(), tracing(TracingContext.try_get() or _context_for(example_inputs)):
            return _traced(graph, example_inputs, settings)
    except (RestartAnalysis, SkipFrame):  # Dynamo's own control flow.
        raise
    except _NeedsGradientsError:
        return _in_pytorch(graph, settings, _NEEDS_GRADIENTS)
    except Exception as error:
        return _in_pytorch(graph, settings, f"a graph that cannot be traced ({describe(error)})")


def _context_for(example_inputs: Sequence[Any]) -> TracingContext:
    """A graph may be handed over by a caller other than Dynamo."""
    mode = detect_fake_mode(example_inputs) or FakeTensorMode(allow_non_fake_inputs=True)
    return TracingContext(mode)


def _traced(graph: Any, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    made: list[_Compiled] = []

    def compiler(functional: Any, _example_inputs: Sequence[Any]) -> _Compiled:
        made.append(_Compiled(functional, options))
        return made[-1]

    # Dynamo leaves tensors where a function takes sizes, and so their values are read.
    TracingContext.get().fake_mode.allow_scalar_outputs = True
    wrapped: Callable[..., Any] = aot_autograd(
        fw_compiler=_refuse_training, inference_compiler=compiler, decompositions=decompositions()
    )(graph, example_inputs)
    # Dynamo passes no weights if it was told to hold them, as Inductor's `freezing` does.
    held = TracingContext.get().params_flat or []
    if len(made) == 1 and made[0].stands_for([*held, *example_inputs]):
        return partial(made[0].call, *held)
    return wrapped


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

    def __init__(self, graph: Any, options: Options) -> None:
        self._graph, self._options = graph, options
        self._traced = TracingContext.get().fw_metadata
        self._argument_count = len(graph.graph.find_nodes(op="placeholder"))
        self._weight_places = self._unchanged_weights()
        self._run: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        return self.call(*arguments)

    def call(self, *arguments: Any) -> Any:
        return (self._run or self._compile(arguments))(*arguments)

    def stands_for(self, arguments: Sequence[Any]) -> bool:
        """Tell whether AOTAutograd's wrappers would only pass arguments in and results out."""
        traced = self._traced
        kinds = [*traced.subclass_inp_meta, *traced.subclass_fw_graph_out_meta]
        return (
            len(arguments) == self._argument_count
            and all(isinstance(kind, PlainTensorMeta) for kind in kinds)
            and traced.num_forward == traced.num_outputs_non_aliased
            and traced.grad_enabled_mutation is None
            and not (traced.tokens or traced.dynamic_outputs)
            and not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
        )

    def _unchanged_weights(self) -> list[int]:
        changes = [each.mutates_data or each.mutates_metadata for each in self._traced.input_info]
        if len(changes) != self._argument_count:  # Subclasses were taken apart.
            changes = [any(changes)] * self._argument_count
        return [place for place in self._traced.static_input_indices if not changes[place]]

    def _compile(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        with self._lock, collector_paused():
            if self._run is None:
                weights = {place: arguments[place] for place in self._weight_places}
                if self._options.freeze:
                    weights = {place: x for place, x in weights.items() if can_freeze(x)}
                self._run = compile_parts(self._graph, weights, self._options)
            return self._run
