"""Folds constant work on weights, and batch normalisation, into the layers before quantising."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto

from planish.frontends.onnx.tensors import dtype_of
from planish.ir.dtypes import Array, DType
from planish.quantization.onnx.draft import (
    Draft,
    Nodes,
    attribute_of,
    nodes_in,
    operator_of,
    refill,
)
from planish.quantization.onnx.running import compile_draft
from planish.runtime.device import Device

FLOATS = [dtype.numpy for dtype in (DType.float32, DType.float16, DType.bfloat16)]
"""The types that QuantizeLinear takes."""

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_RECURRENT = ("GRU", "LSTM", "RNN")

_FOLDED = {
    *("Cast", "Concat", "Constant", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Slice"),
    *("Split", "Squeeze", "Transpose", "Unsqueeze"),
    *("Add", "Div", "Mul", "Pow", "ReduceL2", "ReduceSum", "Sqrt", "Sub"),
}
"""What exporters leave between a parameter and its layer, as for LSTMs and weight normalisation."""


def normalised(draft: Draft, device: Device) -> Draft:
    draft = _fold_batch_norms(_fold_work_on_weights(draft, device))
    return _separate_recurrent_weights(draft)


def constants_of(draft: Draft) -> dict[str, Array]:
    """The floating-point weights, also under the names of their copies, casts and transposes."""
    found = {name: array for name, array in draft.weights.items() if array.dtype in FLOATS}
    for node in nodes_in(draft.model.graph):
        if node.input and (array := found.get(node.input[0])) is not None:
            match operator_of(node):
                case "Identity":
                    found[node.output[0]] = array
                case "Transpose":
                    found[node.output[0]] = array.transpose(attribute_of(node, "perm", None))
                case "Cast" if (to := dtype_of(attribute_of(node, "to", 0)).numpy) in FLOATS:
                    found[node.output[0]] = array.astype(to, copy=False)
    return found


def _fold_work_on_weights(draft: Draft, device: Device) -> Draft:
    """Codes of 8 bits or fewer count as no weights, so what is quantised already stays so."""
    fixed = {name for name, array in draft.weights.items() if array.itemsize > 1} | {""}
    work = []
    for node in nodes_in(draft.model.graph):
        if operator_of(node) in _FOLDED and fixed.issuperset(node.input):
            fixed.update(node.output)
            work.append(node)
    made = fixed - draft.weights.keys() - constants_of(draft).keys() - {""}
    operands = (x for node in nodes_in(draft.model.graph) for x in _parameters_of(node))
    if not (wanted := [name for name in dict.fromkeys(operands) if name in made]):
        return draft
    probe = draft.edited(lambda graph: ())
    refill(probe.model.graph.input, ())
    refill(probe.model.graph.node, work)
    refill(probe.model.graph.output, (ValueInfoProto(name=name) for name in wanted))
    results = compile_draft(probe, device).run({})
    names = {name: draft.constant(array, name) for name, array in results.items()}

    def edit(graph: GraphProto) -> Iterator[NodeProto]:
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            yield node

    return draft.edited(edit).pruned()


def _parameters_of(node: NodeProto) -> list[str]:
    """Return a layer's weights and bias or, for a recurrent layer, its two matrices."""
    return list(node.input[1:3]) if operator_of(node) in (*WEIGHTED, *_RECURRENT) else []


def _separate_recurrent_weights(draft: Draft) -> Draft:
    """Give each matrix an Identity of its own, which can then be replaced like any layer."""
    constants = constants_of(draft)

    def edit(graph: GraphProto) -> Iterator[NodeProto]:
        for node in graph.node:
            for place, role in enumerate("WR" * (operator_of(node) in _RECURRENT), 1):
                if node.input[place] in constants:
                    name = f"{node.name or next(filter(None, node.output))}/{role}"
                    nodes = Nodes(draft, name)
                    node.input[place] = nodes.add("Identity", node.input[place], name=name)
                    yield from nodes
            yield node

    return draft.edited(edit)


def recurrent_weights(draft: Draft) -> set[str]:
    nodes = (node for node in nodes_in(draft.model.graph) if operator_of(node) in _RECURRENT)
    return {name for node in nodes for name in _parameters_of(node)}


def _fold_batch_norms(draft: Draft) -> Draft:
    constants, users = constants_of(draft), draft.sole_users()

    def edit(graph: GraphProto) -> Iterator[NodeProto]:
        convs = {node.output[0]: node for node in graph.node if operator_of(node) == "Conv"}
        for node in graph.node:
            is_norm = operator_of(node) == "BatchNormalization" and not any(node.output[1:])
            conv = convs.get(node.input[0]) if is_norm and node.input[0] in users else None
            names = [*filter(None, conv.input[1:]), *node.input[1:]] if conv else []
            is_fixed = all(name in constants for name in names)
            if conv and is_fixed and not attribute_of(node, "training_mode", 0):
                yield from _folded(draft, conv, node, [constants[name] for name in names])
            else:
                yield node

    return draft.edited(edit).pruned()


def _folded(draft: Draft, conv: NodeProto, norm: NodeProto, arrays: list[Array]) -> Nodes:
    weight, *bias, gain, shift, mean, variance = (x.astype(np.float64) for x in arrays)
    gain /= np.sqrt(variance + attribute_of(norm, "epsilon", 1e-5))
    folded = (weight.T * gain).T, (sum(bias) - mean) * gain + shift
    nodes = Nodes(draft, norm.output[0])
    nodes.repeat(conv, conv.input[0], *(x.astype(arrays[0].dtype) for x in folded))
    return nodes.ending_in(norm.output[0])
