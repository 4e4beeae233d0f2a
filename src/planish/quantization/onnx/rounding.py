"""Rounds arrays of weights, by compiling and running the maps that `quantize=` uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from planish.executable.guards import Guards
from planish.executable.signature import Port
from planish.ir.dims import Symbol
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Value
from planish.ir.graph import Graph
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.jit.program import Program
from planish.quantization.ir import rounding
from planish.rewrite.rewriter import Rewriter


def storable(scale: Array, dtype: np.dtype[Any]) -> Array:
    """Round scales to the type of the weights, but not so far that dividing by one overflows."""
    return np.asarray(np.maximum(scale, rounding.least_scale(DType.of(dtype))), dtype)


def per_channel(
    weight: Array, axis: int, dtype: DType, scale_type: np.dtype[Any], least: Array | float = 0
) -> tuple[Array, Array]:
    """Return symmetric values, and a scale of at least `least` for each index of `axis`."""
    is_last, count = axis == weight.ndim - 1, weight.shape[axis]
    moved = weight if is_last else np.moveaxis(weight, axis, 0)
    matrix = moved.reshape((-1, count) if is_last else (count, -1))
    bounds = np.full(count, least, np.float32).reshape((1, -1) if is_last else (-1, 1))
    types = DType.of(weight.dtype), dtype, DType.of(scale_type)
    codes, scale = _run(_per_channel(*types, int(not is_last)), matrix, bounds)
    codes = codes.reshape(moved.shape)
    return codes if is_last else np.moveaxis(codes, 0, axis), scale.reshape(-1)


def in_blocks(weight: Array, size: int, dtype: DType, energy: Array | None) -> list[Array]:
    """Return DequantizeLinear's operands, for blocks of `size` rows in each column of matrices.

    `energy`, if known, is the sum of squares of the input that each row multiplies.
    """
    *batch, rows, columns = weight.shape
    is_known = energy is not None and energy.any()
    relative = energy / energy.mean() + 0.01 if energy is not None and is_known else np.ones(rows)
    program = _in_blocks(DType.of(weight.dtype), dtype, min(size, rows))
    results = _run(program, weight.reshape(-1, rows, columns), relative.astype(np.float32))
    return [x.reshape(*batch, -1, columns) for x in results]


def _run(program: Program, weight: Array, extra: Array) -> list[Array]:
    return [*program.run({"weight": weight, "extra": extra}).values()]


@lru_cache(maxsize=8)
def _per_channel(given: DType, dtype: DType, scale_type: DType, axis: int) -> Program:
    rows, columns = Symbol("rows", False), Symbol("columns", False)
    weight = Value(given, (rows, columns), "weight")
    least = Value(DType.float32, (rows, 1) if axis else (1, columns), "extra")
    return _compiled(
        weight, least, lambda to: rounding.per_channel(to, weight, axis, dtype, scale_type, least)
    )


@lru_cache(maxsize=8)
def _in_blocks(given: DType, dtype: DType, size: int) -> Program:
    shape = tuple(Symbol(name, False) for name in ("batch", "rows", "columns"))
    weight, energy = Value(given, shape, "weight"), Value(DType.float32, shape[1:2], "extra")
    return _compiled(
        weight, energy, lambda to: rounding.in_blocks(to, weight, 1, size, dtype, given, energy)
    )


def _compiled(weight: Value, extra: Value, add: Callable[[Rewriter], rounding.Rounded]) -> Program:
    rewriter = Rewriter(Graph((weight, extra), (), ()))
    rounded = add(rewriter)
    outputs = tuple(x for x in (rounded.codes, rounded.scale, rounded.zero) if x is not None)
    graph = replace(rewriter.graph, nodes=tuple(rewriter.nodes), outputs=outputs)
    inputs = tuple(Port(x.name, x.dtype.numpy, (None,) * len(x.shape)) for x in graph.inputs)
    ports = tuple(Port(str(place), x.dtype.numpy, None) for place, x in enumerate(outputs))
    return compile_source(_Fixed(graph, inputs, ports), open_device("cpu", None))


@dataclass(frozen=True)
class _Fixed:
    """A source with one graph."""

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...] = ()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        return self.graph, Guards()
