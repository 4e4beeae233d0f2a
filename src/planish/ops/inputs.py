"""Declares a graph's inputs from a model's ports, and infers the ports of its outputs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.errors import InputError, ModelError
from planish.executable.guards import NeedsExampleError
from planish.executable.signature import Port, fits, is_named, own_name
from planish.ir.dims import Dim, Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import Value
from planish.ir.forms import Boxed, Form, shapes_in
from planish.ir.graph import Graph
from planish.ops.builder import Builder, Tensor


def pin_shapes(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> tuple[Port, ...]:
    """Return the ports with the shapes that the user asked for."""
    pinned = {port.name: port for port in ports}
    for given, shape in shapes.items():
        name = own_name(given, ports)
        if name not in pinned:
            raise InputError(f"shapes names {name!r}, but the inputs are {list(pinned)}")
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise InputError(f"the shape of {name!r} must be integers, not {shape!r}") from None
        if min(sizes, default=0) < 0 or not fits(sizes, pinned[name]):
            expected = list(pinned[name].shape or ())
            raise InputError(f"input {name!r} has shape {expected}, so it cannot be {list(sizes)}")
        pinned[name] = replace(pinned[name], shape=sizes)
    return tuple(pinned.values())


def declare_inputs(
    graph: Builder, ports: Sequence[Port], example: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """Dimensions of one name share a symbol, unless the example shows that they differ."""
    symbols: dict[object, Symbol] = {}

    def size(port: Port, axis: int, declared: int | str | None) -> Dim:
        if isinstance(declared, int):
            return declared
        actual = None if example is None else example[port.name].shape[axis]
        key = (declared, actual) if is_named(declared) else (port.name, axis, actual)
        return symbols.setdefault(key, Symbol(f"s{len(symbols)}", False))

    tensors = {}
    for port in ports:
        if port.dtype is None:
            raise ModelError(f"input {port.name!r} has no element type")
        dtype, shape = DType.of(port.dtype), port.shape
        if shape is None and example is None:
            raise NeedsExampleError
        if port.containers:
            tensors[port.name] = graph.boxed_input(port.name, _form_inside(port, dtype, example))
            continue
        if shape is None and example is not None:
            shape = (None,) * len(example[port.name].shape)
        sizes = [size(port, axis, declared) for axis, declared in enumerate(shape or ())]
        tensors[port.name] = graph.input(port.name, dtype, sizes)
    return tensors


def _form_inside(port: Port, dtype: DType, example: Mapping[str, Any] | None) -> Form:
    """The shapes declared for a container's tensors are often wrong, so the example's rank wins."""
    content = None if example is None else example[port.name]
    form = Form(dtype, (), port.containers)
    if port.shape is not None:
        declared = form.with_shapes([tuple(n if isinstance(n, int) else None for n in port.shape)])
        if declared.admits(content):
            return declared
    return form.with_shapes((None,) * len(shape) for shape in shapes_in(content))


def describe_outputs(
    outputs: Sequence[Port], graph: Graph, inputs: Sequence[Port]
) -> tuple[Port, ...]:
    """Fill in, from the likeliest graph, what the model does not say of its outputs."""
    names = {
        dim: declared
        for port, value in zip(inputs, graph.inputs, strict=True)
        for declared, dim in zip(port.shape or (), value.shape, strict=False)
    }

    def describe(port: Port, value: Value) -> Port:
        if isinstance(value, Boxed):
            return replace(port, dtype=value.dtype.numpy, containers=value.form.containers)
        shape = port.shape
        if shape is None or len(shape) != len(value.shape):
            shape = (None,) * len(value.shape)
        sizes = (
            dim
            if isinstance(dim, int)
            else declared
            if isinstance(declared, str)
            else names.get(dim)
            for declared, dim in zip(shape, value.shape, strict=True)
        )
        return replace(port, dtype=value.dtype.numpy, shape=tuple(sizes))

    return tuple(map(describe, outputs, graph.outputs))
