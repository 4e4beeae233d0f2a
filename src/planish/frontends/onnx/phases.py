"""Finds the nodes that compute the phase of a spectrum.

ONNX has no atan2, so exporters write `Atan(Div(imaginary, real))`, which is NaN for an empty bin
where the original model gave 0. Rounding alone decides whether a bin of a level frame is exactly
empty, so such a model would work on one engine and give NaN on the next.
"""

from __future__ import annotations

from planish.frontends.onnx.model import Graph, Node
from planish.ir import expr
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.core.elementwise import pointwise

_TRANSFORMS = {"STFT", "DFT", "Conv", "MatMul"}
"""A transform may also be exported as a convolution or a matmul with a table of sines."""
_SIGN_AND_LAYOUT = {
    *("Cast", "Flatten", "Gather", "Identity", "Neg", "Reshape"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def phases_in(graph: Graph) -> dict[Node, tuple[str, str]]:
    """Return each such Atan, with the names of its imaginary and real parts."""
    angles = [node for node in graph.nodes if node.full_operator == "Atan" and node.inputs]
    if not angles:
        return {}
    producers = {name: node for node in graph.nodes if node.inputs for name in node.outputs if name}

    def origin(name: str, through: set[str]) -> Node | None:
        while (node := producers.get(name)) and node.full_operator in through:
            name = node.inputs[0]
        return node

    def is_spectrum(name: str) -> bool:
        node = origin(name, _SIGN_AND_LAYOUT)
        return node is not None and node.full_operator in _TRANSFORMS

    slopes = {angle: origin(angle.inputs[0], {"Cast"}) for angle in angles}
    return {
        angle: (slope.inputs[0], slope.inputs[-1])
        for angle, slope in slopes.items()
        if slope and slope.full_operator == "Div" and all(map(is_spectrum, slope.inputs))
    }


def zero_for_empty_bins(angle: Tensor, imaginary: Tensor, real: Tensor) -> Tensor:
    def element(phase: Expr, y: Expr, x: Expr) -> Expr:
        return expr.select(expr.equal(y, 0) & expr.equal(x, 0), 0, phase)

    result = pointwise(element, angle, imaginary, real, dtype=angle.dtype)
    result.value.name = angle.value.name
    return result
