"""The back end of `torch.compile`.

Dynamo hands over a graph of PyTorch's Python calls, which is traced to ATen operators at once. It
is compiled in the first call, where an error reaches the user as it is, and leaves nothing behind.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from planish.errors import InputError
from planish.integrations.torch.frozen import can_freeze
from planish.integrations.torch.modules_as_inputs import is_called_by_dynamo, taking_modules
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.partition import compile_parts
from planish.integrations.torch.trace_cache import TraceCache
from planish.integrations.torch.tracing import (
    NeedsGradientsError,
    Run,
    Trace,
    TupleRun,
    directly,
    trace,
)
from planish.jit.collector import collector_paused

_NEEDS_GRADIENTS = "a call that needs gradients; make it under torch.no_grad() or inference_mode()"


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Run:
    """`mode` names settings of Inductor's, and changes nothing here."""
    try:
        settings = Options.of(options)
    except InputError:
        return lambda *_: Options.of(options)
    try:
        _refuse_gradients(graph)
        with collector_paused(), tracing(TracingContext.try_get() or _context_for(example_inputs)):
            return _traced(graph, example_inputs, settings)
    except (RestartAnalysis, SkipFrame):  # Dynamo's own control flow.
        raise
    except NeedsGradientsError:
        return _in_pytorch(graph, settings, _NEEDS_GRADIENTS)
    except Exception as error:
        return _in_pytorch(graph, settings, f"a graph that cannot be traced ({describe(error)})")


def _context_for(example_inputs: Sequence[Any]) -> TracingContext:
    """A graph may be handed over by a caller other than Dynamo."""
    mode = detect_fake_mode(example_inputs) or FakeTensorMode(allow_non_fake_inputs=True)
    return TracingContext(mode)


def _traced(graph: Any, example_inputs: Sequence[Any], options: Options) -> Run:
    entry = TraceCache(graph, example_inputs, options)
    compile_trace = partial(_compiled_lazily, options)
    if (found := entry.get()) is None:
        made = trace(graph, example_inputs, options, compile_trace)
        if not isinstance(made, Trace):
            return made
        entry.put(found := made)
    run = directly(compile_trace(found), found)
    if is_called_by_dynamo(backend, graph) and (quicker := taking_modules(graph, run)):
        return quicker
    return lambda *arguments: run(arguments)


def _refuse_gradients(graph: Any) -> None:
    """AOTAutograd would find out too, but only by tracing the backward pass."""
    outputs = graph.graph.output_node().all_input_nodes
    results = tree_leaves([node.meta.get("example_value") for node in outputs])
    if torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in results):
        raise NeedsGradientsError


def _in_pytorch(graph: Any, options: Options, reason: str) -> Run:
    fall_back_once = cache(partial(options.fall_back, reason))

    def run(*arguments: Any) -> Any:
        fall_back_once()
        return graph(*arguments)

    return run


def _compiled_lazily(options: Options, trace: Trace) -> TupleRun:
    compiled: TupleRun | None = None
    lock = threading.Lock()

    def compile_for(arguments: Sequence[Any]) -> TupleRun:
        nonlocal compiled
        with lock, collector_paused():
            if compiled is None:
                weights = {place: arguments[place] for place in trace.weight_places}
                if options.freeze:
                    weights = {place: x for place, x in weights.items() if can_freeze(x)}
                compiled = compile_parts(trace.module, weights, options)
            return compiled

    return lambda arguments: (compiled or compile_for(arguments))(arguments)
