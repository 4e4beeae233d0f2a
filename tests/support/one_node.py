"""Models of one node, run by planish and, for comparison, by ONNX Runtime."""

import numpy as np
from onnx import helper, numpy_helper
from support.onnx_models import peer

import planish


class OneNode:
    """`inputs` are arrays, or None for one left out. Those at the positions `fed` are the model's
    inputs, with the axes `free` symbolic; the others are weights.
    """

    def __init__(self, name, *inputs, fed=(0,), free=(), outputs=1, **attributes):
        domain, _, operator = name.rpartition(".")
        opset = 21 if domain else attributes.pop("opset", 21)
        arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
        self.feeds = {f"x{i}": arrays.pop(f"x{i}") for i in fed if f"x{i}" in arrays}
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        results = [f"y{i}" for i in range(outputs)]
        ports = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [None if axis in free else size for axis, size in enumerate(x.shape)],
            )
            for name, x in self.feeds.items()
        ]
        graph = helper.make_graph(
            [helper.make_node(operator, names, results, domain=domain, **attributes)],
            "main",
            ports,
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in arrays.items()],
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self):
        return list(planish.compile(self.model).run(self.feeds).values())

    def check(self, **tolerance):
        assert_matches_peer(self.model.SerializeToString(), self.feeds, **tolerance)


def assert_matches_peer(model, *calls, rtol=1e-4, atol=1e-5):
    program, session = planish.compile(model), peer(model)
    for feeds in calls:
        for got, want in zip(program.run(feeds).values(), session.run(None, feeds), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)
