"""Brings the ways in which exporters spell a layer down to a few."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto

from planish.frontends.onnx.tensors import dtype_of
from planish.ir.dtypes import Array, DType
from planish.tools.quantization.draft import Draft, Nodes, attribute_of, nodes_in, operator_of

FLOATS = [dtype.numpy for dtype in (DType.float32, DType.float16, DType.bfloat16)]
"""The types that QuantizeLinear takes."""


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


def fold_batch_norms(draft: Draft) -> Draft:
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
