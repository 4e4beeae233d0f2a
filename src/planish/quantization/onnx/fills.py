"""Finds the tensors that a large constant, such as a mask's fill of -1e9, can reach.

Calibration data may never select such a constant, so the ranges seen on it do not bound them.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, numpy_helper

from planish.data.values import widened
from planish.ir.dtypes import Array
from planish.quantization.onnx.draft import Draft, nodes_in, operator_of, subgraphs

_BOUNDED = {
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape"),
    *("Sigmoid", "Softmax", "Tanh"),
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
}
"""Operators whose results do not grow with their first input."""


def reached_by_fills(draft: Draft, limit: float) -> set[str]:
    nodes = list(nodes_in(draft.model.graph))
    reached = {name for name, array in draft.weights.items() if _exceeds(array, limit)}
    reached |= {x for node in nodes if _holds_fill(node, limit) for x in node.output}
    count = 0
    while count != (count := len(reached)):  # A loop's results come round to its inputs.
        for node in nodes:
            bodies = subgraphs(node)
            sources = [*node.input, *(x.name for body in bodies for x in body.output)]
            if operator_of(node) not in _BOUNDED and not reached.isdisjoint(sources):
                reached.update(node.output, (x.name for body in bodies for x in body.input))
    return reached - {""}


def _holds_fill(node: NodeProto, limit: float) -> bool:
    """Constant, ConstantOfShape and the old Pad have theirs in an attribute."""
    return any(
        _exceeds(numpy_helper.to_array(x.t) if x.HasField("t") else np.r_[x.f, x.floats], limit)
        for x in node.attribute
        if x.name.startswith("value")
    )


def _exceeds(array: Array, limit: float) -> bool:
    array = widened(array)
    is_float = array.dtype.kind == "f"
    return is_float and bool(max(array.max(initial=0), -array.min(initial=0)) > limit)
