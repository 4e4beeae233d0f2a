"""Models of one node, whose operands are given as arrays."""

import numpy as np
from support.onnx_models import attributes, make_model
from support.peer import check_against_onnxruntime

import planish


class OneNode:
    """`inputs` are arrays, or None for one left out. Those at the positions `fed` are the model's
    inputs, with the axes `free` symbolic; the others are weights.
    """

    def __init__(self, name, *inputs, fed=(0,), free=(), outputs=1, **settings):
        opset = 21 if "." in name else settings.pop("opset", 21)  # Else it is an attribute.
        arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
        self.feeds = {f"x{i}": arrays.pop(f"x{i}") for i in fed if f"x{i}" in arrays}
        operands = ", ".join('""' if x is None else f"x{i}" for i, x in enumerate(inputs))
        results = ", ".join(f"y{i}" for i in range(outputs))
        node = f"{results} = {name} {attributes(**settings)} ({operands})"
        self.model = make_model(node, self.feeds, opset, fixed=self.feeds, **arrays)
        for port in self.model.graph.input:
            for axis, size in enumerate(port.type.tensor_type.shape.dim):
                if axis in free:
                    size.Clear()

    def run(self):
        return list(planish.compile(self.model).run(self.feeds).values())

    def check(self, tolerance=1e-4, atol=1e-5):
        """The call may contradict a guess about a free axis, and so compile again."""
        check_against_onnxruntime(
            self.model, self.feeds, variants=2, tolerance=tolerance, atol=atol
        )
