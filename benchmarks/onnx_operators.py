"""Time ONNX operators one by one beside ONNX Runtime, on one thread, and print a Markdown table.

    python benchmarks/onnx_operators.py [NAME ...] [--special] [--over RATIO]

Each runs at a realistic size and at ten times that, with its parameters fixed and then fed. A
figure is planish's best time over ONNX Runtime's, or with --special over its own on ordinary data.
"""

from functools import partial

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx_operator_cases import FAMILIES
from operator_table import Race, main

import planish

OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
NEWER = {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "TensorScatter": 24}
NEWER |= {"Swish": 24, "CumProd": 26}
RANDOM = ("Random", "Bernoulli", "Multinomial")


def model_of(small, large, fed):
    """An axis on which the two cases differ is dynamic."""
    domain, _, operator = small.operator.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(small.inputs)]
    results = [f"y{i}" for i in range(small.outputs)]
    node = helper.make_node(operator, names, results, domain=domain, **small.attributes)
    graph = helper.make_graph([node], "g", [], map(helper.make_empty_tensor_value_info, results))
    for i, (name, x, other) in enumerate(zip(names, small.inputs, large.inputs, strict=True)):
        if name and (fed or i < small.data or not np.array_equal(x, other)):
            shape = [a if a == b else None for a, b in zip(x.shape, other.shape, strict=True)]
            dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        elif name:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    newer = {"": NEWER[operator]} if operator in NEWER and not domain else {}
    opsets = [helper.make_opsetid(*each) for each in (OPSETS | newer).items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def session(library, model):
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return library.InferenceSession(model.SerializeToString(), options)


def run(opened, names, inputs):
    return opened.run(None, dict(zip(names, inputs, strict=True)))


def races(*cases):
    small = cases[0]
    for fed in (False, True) if len(small.inputs) > small.data else (False,):
        model = model_of(small, cases[-1], fed)
        names = [x.name for x in model.graph.input]
        engines = [partial(run, session(each, model), names) for each in (planish, onnxruntime)]
        for case in cases:
            inputs = [np.asarray(case.inputs[int(name[1:])]) for name in names]
            yield Race(*engines, inputs, case.operator.startswith(RANDOM))


if __name__ == "__main__":
    main(__doc__, ["fixed", "10 times", "fed", "10 times"], FAMILIES, races)
