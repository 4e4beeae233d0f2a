"""Traces a module with symbolic sizes, straight to the operators that planish reads.

`torch.export` and `run_decompositions` give the same graph, but go over the model three times.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, SymExprPrinter
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.frontends.torch.decompositions import decompositions
from planish.frontends.torch.export_guards import assert_lines
from planish.frontends.torch.exported import Exported
from planish.frontends.torch.source import ExportedSource
from planish.frontends.torch.tensors import as_array, as_reals, declared_shape
from planish.ir.dtypes import Array

_CHANGES_ITSELF = "it changes its own buffers as it runs"


def traced_source(
    module: Any,
    ports: Sequence[Port],
    examples: Mapping[Any, int],
    device: Any,
    weights: Mapping[str, Array],
) -> ExportedSource:
    """The module takes a tensor for each port, and returns a tuple of them.

    `examples` has a value for each named size. `weights` has its parameters and buffers.
    """
    sizes = ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    symbols = {name: _symbol(sizes, name, example) for name, example in examples.items()}
    own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    held = [mode.from_tensor(own[name].detach(), static_shapes=True) for name in weights]

    def call(*tensors: Any) -> Any:
        given = dict(zip(weights, tensors[len(ports) :], strict=True))
        with _NonStrictTorchFunctionHandler():
            results = torch.func.functional_call(module, given, tensors[: len(ports)])
        if not all(map(operator.is_, given.values(), tensors[len(ports) :])):
            raise ModelError(_CHANGES_ITSELF)
        return results

    with mode, enable_python_dispatcher(), _as_if_exporting(module):
        fed = [_example(port, symbols, device) for port in ports]
        traced = _functional(call, [*fed, *held])
    for name, symbol in symbols.items():
        if not symbol.node.expr.is_symbol:
            raise ModelError(f"its code fixes the size {name!r}")
    if sizes.deferred_runtime_asserts:
        insert_deferred_runtime_asserts(traced, sizes, "model", export=True)
    return _source(traced, ports, weights, sizes)


def _symbol(sizes: Any, name: str, example: int) -> Any:
    symbol = sizes.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
    return sizes.create_symintnode(symbol, hint=example)


def _example(port: Port, symbols: Mapping[Any, Any], device: Any) -> Any:
    assert port.dtype is not None
    shape = [symbols.get(size, size) for size in port.shape or ()]
    return torch.empty(shape, dtype=getattr(torch, port.dtype.name), device=device)


@contextmanager
def _as_if_exporting(module: Any) -> Iterator[None]:
    """Models ask PyTorch whether they are being traced, and some keep what they have computed."""
    attributes = [(vars(each), {**vars(each)}) for each in module.modules()]
    try:
        with patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True):
            yield
    finally:
        for current, original in attributes:
            for name in current.keys() - original.keys():
                del current[name]
            current.update(original)


def _functional(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Only a model that works in place takes a second pass."""
    for _ in range(2):
        traced = make_fx(function, decompositions(), _error_on_data_dependent_ops=False)(*inputs)
        schemas = (getattr(node.target, "_schema", None) for node in traced.graph.nodes)
        if not any(schema and schema.is_mutable for schema in schemas):
            traced.graph.eliminate_dead_code()
            return traced
        function = torch.func.functionalize(traced)
    raise ModelError(_CHANGES_ITSELF)


def _source(
    traced: Any, ports: Sequence[Port], weights: Mapping[str, Array], sizes: Any
) -> ExportedSource:
    graph = traced.graph
    given = graph.find_nodes(op="placeholder")
    fed, held = given[: len(ports)], zip(given[len(ports) :], weights, strict=True)
    for node, port in zip(fed, ports, strict=True):
        node._rename(port.name)
    _assert_guards(graph, fed, sizes)
    names = {node.name: name for node, name in held if node.users}
    literals = {
        node.name: as_array(as_reals(getattr(traced, node.target).detach().clone()))
        for node in graph.find_nodes(op="get_attr")
    }
    exported = Exported(
        graph,
        weights={node: weights[name] for node, name in names.items()} | literals,
        inputs={node.name: declared_shape(node.meta["val"]) for node in fed},
        outputs={f"result_{at}": node.name for at, node in enumerate(graph.output_node().args[0])},
        ranges={},
        updates={},
    )
    return ExportedSource(exported, {}, names)


def _assert_guards(graph: Any, fed: Sequence[Any], sizes: Any) -> None:
    """The trace has taken the branches that suit the example's sizes."""
    spelled = {
        size.node._expr: type(size.node._expr)(f"L[{node.name!r}].size()[{axis}]", integer=True)
        for node in fed
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    }
    lines = [SymExprPrinter().doprint(guard.expr.xreplace(spelled)) for guard in sizes.guards]
    assert_lines(graph, lines, {node.name: node for node in fed})
