"""Finds the layers of an ONNX model that can be quantised."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto

from planish.ir.dtypes import Array
from planish.quantization.onnx.draft import Draft, attribute_of, graphs_in, nodes_in, operator_of
from planish.quantization.onnx.folding import WEIGHTED, constants_of, recurrent_weights

_MOVES = {"Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
"""Their outputs are some of the elements of their first inputs."""
_MIXES = {"Add", "AveragePool", "Concat", "GlobalAveragePool"}
_CLAMPS = {"Clip", "Relu"}

_GLANCE = 256
_LEAST_TABLE = 1 << 14
_LEAST_MASK = 1e4
"""A table with such a value is a mask, not an embedding."""


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    """For a matrix of a recurrent layer, the Identity that hands it over."""
    weight: Array
    """Empty for a pool, sum or view that links quantised layers; it still gives their type."""
    bias: Array | None = None
    """Set only if the bias is constant, and is simply added to each channel."""
    scope: int = 0
    """The number of its graph."""
    owner: str = ""
    """The output of the first layer that has the same weights."""
    repeats: int = 0
    """How many earlier layers have the same weights."""
    is_tied: bool = False
    """Whether its weights are those of an embedding."""
    clamp: NodeProto | None = None
    """A Relu or a Clip that follows."""
    gives_codes: bool = False
    """Whether its output is quantised too."""

    @property
    def operator(self) -> str:
        return operator_of(self.node)

    @property
    def name(self) -> str:
        return str(self.node.name or self.node.output[0])

    @property
    def inputs(self) -> list[str]:
        """The inputs that are activations."""
        if self.has_weight and self.operator not in WEIGHTED:
            return []
        return list(self.node.input if self.operator in _MIXES else self.node.input[:1])

    @property
    def output(self) -> str:
        return str((self.clamp or self.node).output[0])

    @property
    def rounded(self) -> list[str]:
        """The activations that calibration gives ranges."""
        return [*self.inputs, *[self.output] * self.gives_codes]

    @property
    def has_weight(self) -> bool:
        return self.weight.size > 0

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.weight.dtype)

    @property
    def only_moves(self) -> bool:
        return self.operator in _MOVES

    @property
    def is_matmul(self) -> bool:
        return self.operator in ("MatMul", "Gemm")

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matmul with one matrix of weights, and not a stack of them."""
        return self.is_matmul and self.weight.ndim == 2

    @property
    def is_transposed(self) -> bool:
        """Whether its input has the channels first."""
        return bool(attribute_of(self.node, "transA", 0))

    @property
    def channel_axis(self) -> int:
        """The axis of the weights along which the outputs, or a table's rows, lie."""
        if self.operator == "Gemm":
            return 0 if attribute_of(self.node, "transB", 0) else 1
        axes = {"MatMul": self.weight.ndim - 1, "ConvTranspose": 1, "Identity": 1}
        return axes.get(self.operator, 0)

    @property
    def rows(self) -> Array:
        """The weights, channels first."""
        return np.moveaxis(self.weight, self.channel_axis, 0)

    @cached_property
    def peak(self) -> float:
        """The largest magnitude of a weight."""
        return float(np.maximum(self.weight.max(), -self.weight.min()))


def weighted_layers(draft: Draft) -> list[Layer]:
    constants, recurrent = constants_of(draft), recurrent_weights(draft)
    layers = [
        replace(layer, scope=scope)
        for scope, graph in enumerate(graphs_in(draft.model.graph))
        for node in graph.node
        if (layer := _layer(node, constants, recurrent)) and np.isfinite(layer.peak)
    ]
    layers = [x for x in layers if x.operator != "Gather" or x.peak < _LEAST_MASK]
    alike: dict[bytes, list[Layer]] = {}
    for layer in layers:
        alike.setdefault(layer.rows.flat[:_GLANCE].tobytes(), []).append(layer)
    return [_with_sharing(layer, alike[layer.rows.flat[:_GLANCE].tobytes()]) for layer in layers]


def _layer(node: NodeProto, constants: dict[str, Array], recurrent: set[str]) -> Layer | None:
    operator = operator_of(node)
    if operator == "Identity" and node.output[0] in recurrent and node.input[0] in constants:
        return Layer(node, constants[node.input[0]])
    if operator == "Gather" and (table := constants.get(node.input[0])) is not None:
        is_table = table.ndim == 2 and table.size >= _LEAST_TABLE
        return Layer(node, table) if is_table and attribute_of(node, "axis", 0) == 0 else None
    if operator not in WEIGHTED or node.input[0] in constants:
        return None
    weight = constants.get(node.input[1])
    if weight is None or weight.ndim < 2 or not weight.size:
        return None
    layer = Layer(node, weight)
    bias = constants.get("".join(node.input[2:]))
    is_plain = attribute_of(node, "alpha", 1) == attribute_of(node, "beta", 1) == 1
    if bias is not None and is_plain and bias.shape == (weight.shape[layer.channel_axis],):
        return replace(layer, bias=bias) if np.isfinite(bias).all() else None
    return layer


def _with_sharing(layer: Layer, alike: list[Layer]) -> Layer:
    """Some exporters write shared weights twice, so sharing is found by comparing values."""
    same = [other for other in alike if other is layer or np.array_equal(other.rows, layer.rows)]
    is_tied = layer.is_matmul and any(other.operator == "Gather" for other in same)
    return replace(layer, owner=same[0].output, repeats=same.index(layer), is_tied=is_tied)


def with_links(draft: Draft, layers: list[Layer]) -> list[Layer]:
    """Add the pools, sums and views through which a convolution's codes reach another layer.

    Engines run a convolution on integers only if its output is quantised as well as its input.
    """
    users = draft.sole_users()
    weighted = {layer.node.output[0]: layer for layer in layers}
    results = {output.name for graph in graphs_in(draft.model.graph) for output in graph.output}
    coded: dict[str, np.dtype[Any]] = {}
    chain = []
    for node in nodes_in(draft.model.graph):
        layer = weighted.get("".join(node.output[:1])) or _link(node, coded)
        if layer and (layer.operator == "Conv" or not layer.has_weight):
            user = users.get(node.output[0])
            if user and operator_of(user) in _CLAMPS and user.input[0] == node.output[0]:
                layer = replace(layer, clamp=user)
            layer = replace(layer, gives_codes=layer.output not in results)
            coded |= dict.fromkeys(layer.rounded, layer.dtype)
        chain += [layer] if layer else []
    wanted: set[str] = set()
    kept = []
    for layer in reversed(chain):
        if layer.has_weight or layer.output in wanted:
            wanted.update(layer.inputs)
            kept.append(layer)
    return kept[::-1]


def _link(node: NodeProto, coded: dict[str, np.dtype[Any]]) -> Layer | None:
    if operator_of(node) not in _MOVES | _MIXES or any(node.output[1:]):
        return None
    link = Layer(node, np.empty(0, coded.get(node.input[0])))
    return link if all(name in coded for name in link.inputs) else None
