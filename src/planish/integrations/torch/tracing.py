"""Turns a graph of Dynamo's into a functional graph of ATen operators, with AOTAutograd.

AOTAutograd wraps that graph in code that replays aliasing, takes tensor subclasses apart and
more. Most graphs need none of that, and are called directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._guards import TracingContext

from planish.frontends.torch.comfy_kitchen import float8_decompositions
from planish.frontends.torch.corrections import correct_calls
from planish.frontends.torch.decompositions import decompositions
from planish.frontends.torch.packed_matmuls import packed_matmuls
from planish.integrations.torch.options import Options

Run = Callable[..., Any]
TupleRun = Callable[[Sequence[Any]], Any]
"""It takes its hundreds of arguments as one, which no wrapper has to copy."""

_MARKERS = ("mark_dynamo_propagated_dynamic_indices", "maybe_mark_dynamic_helper")
"""What releases of PyTorch call the function that marks a result's axes as dynamic."""


class NeedsGradientsError(Exception):
    pass


@dataclass(frozen=True)
class Trace:
    module: Any
    """FX's. It ends with a `copy_` to each input that the model changes."""
    weight_places: Sequence[int]
    """Which arguments are parameters and buffers that the model does not change."""
    dynamic_axes: Sequence[tuple[int, Sequence[int]]]
    """For each result that has some: its place, and the axes whose sizes vary."""


def trace(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Options,
    compile_trace: Callable[[Trace], TupleRun],
) -> Trace | Run:
    """Return a trace that can be called directly, or else a compiled one in its wrappers."""
    made: list[tuple[Trace, Any]] = []

    def compiler(module: Any, _example_inputs: Sequence[Any]) -> Run:
        traced = TracingContext.get().fw_metadata
        dynamic = enumerate(each.dynamic_dims for each in traced.output_info)
        axes = [(place, sorted(axes)) for place, axes in dynamic if axes]
        made.append((Trace(module, _weight_places(module, traced), axes), traced))
        return _Boxed(compile_trace(made[-1][0]))

    correct_calls(graph)
    table = decompositions() | float8_decompositions()
    for target in () if options.reads_packed_weights else packed_matmuls():
        del table[target]
    context = TracingContext.get()
    # Dynamo leaves tensors where a function takes sizes, and so their values are read.
    context.fake_mode.allow_scalar_outputs = True
    wrapped: Run = aot_autograd(
        fw_compiler=_refuse_training,
        inference_compiler=compiler,
        decompositions=table,
        keep_inference_input_mutations=True,
    )(graph, example_inputs)
    count = len(held_weights()) + len(example_inputs)
    return made[0][0] if len(made) == 1 and _needs_no_wrappers(*made[0], count) else wrapped


def held_weights() -> Sequence[Any]:
    """Dynamo passes no weights if it was told to hold them, as Inductor's `freezing` does."""
    return TracingContext.get().params_flat or []


def directly(run: TupleRun, trace: Trace) -> TupleRun:
    """Return a compiled trace as a function of Dynamo's arguments, in the wrappers it needs."""
    if held := held_weights():
        run = partial(_after_weights, run, held)
    mark = next(filter(None, map(vars(runtime_wrappers).get, _MARKERS)), None)
    if trace.dynamic_axes and mark:
        run = _marking_dynamic(run, mark, [(at, {*axes}) for at, axes in trace.dynamic_axes])
    if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        run = partial(_without_gradients_or_autocast, run)
    return run


def _after_weights(run: TupleRun, weights: Sequence[Any], arguments: Sequence[Any]) -> Any:
    return run((*weights, *arguments))


def _marking_dynamic(run: TupleRun, mark: Run, dynamic: Sequence[tuple[int, set[int]]]) -> TupleRun:
    """The marks save the graph that takes these results from being compiled twice."""

    def marked(arguments: Sequence[Any]) -> Any:
        results = run(arguments)
        for place, axes in dynamic:
            mark(results[place], axes)
        return results

    return marked


def _without_gradients_or_autocast(run: TupleRun, arguments: Sequence[Any]) -> Any:
    with torch.no_grad(), torch._C._DisableAutocast():
        return run(arguments)


class _Boxed:
    _boxed_call = True
    """Tells AOTAutograd to pass the arguments as one list."""

    def __init__(self, run: TupleRun) -> None:
        self._run = run

    def __call__(self, arguments: list[Any]) -> Any:
        return self._run(tuple(arguments))


def _refuse_training(*_: object) -> None:
    raise NeedsGradientsError


def _argument_count(module: Any) -> int:
    return len(module.graph.find_nodes(op="placeholder"))


def _weight_places(module: Any, traced: Any) -> list[int]:
    changes = [each.mutates_data or each.mutates_metadata for each in traced.input_info]
    if len(changes) != _argument_count(module):  # Subclasses were taken apart.
        changes = [any(changes)] * _argument_count(module)
    return [place for place in traced.static_input_indices if not changes[place]]


def _needs_no_wrappers(trace: Trace, traced: Any, argument_count: int) -> bool:
    kinds = [*traced.subclass_inp_meta, *traced.subclass_fw_graph_out_meta]
    return (
        argument_count == _argument_count(trace.module)
        and all(isinstance(kind, PlainTensorMeta) for kind in kinds)
        and traced.num_forward == traced.num_outputs_non_aliased
        and traced.grad_enabled_mutation is None
        and not traced.tokens
    )
