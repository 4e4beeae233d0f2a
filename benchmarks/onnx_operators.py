"""Time ONNX operators one by one beside ONNX Runtime, on one thread, and print a Markdown table.

    python benchmarks/onnx_operators.py [NAME ...] [--data nan|inf|subnormal] [--over RATIO]

Each runs at a realistic size and at ten times that, with its parameters fixed and then fed. A
figure is planish's best time over ONNX Runtime's, or with --data over its own on ordinary numbers.
"""

import argparse
import time

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx_operator_cases import FAMILIES

import planish

OPSETS = {"": 21, "ai.onnx.ml": 4, "com.microsoft": 1}
SPECIAL = {"nan": np.nan, "inf": np.inf, "subnormal": 1e-40}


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
    opsets = [helper.make_opsetid(*each) for each in OPSETS.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def session(library, model):
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return library.InferenceSession(model.SerializeToString(), options)


def ratio(*runs, seconds=0.05):
    """Each run is a session and its feeds. They take turns."""
    best, rounds, stop = [np.inf, np.inf], 0, None
    while rounds < 3 or time.thread_time() < stop:
        for side, (opened, feeds) in enumerate(runs):
            start = time.thread_time()
            opened.run(None, feeds)
            best[side] = min(best[side], time.thread_time() - start)
        rounds, stop = rounds + 1, stop or time.thread_time() + seconds
    return best[0] / best[1]


def spoilt(x, value):
    """Every other number is special."""
    if x.dtype.kind != "f" or x.size < 64:
        return x
    return np.where(np.arange(x.size).reshape(x.shape) % 2, x, x.dtype.type(value))


def ratios(cases, fed, data):
    model = model_of(*cases, fed)
    ours, theirs = session(planish, model), session(onnxruntime, model)
    for case in cases:
        feeds = {x.name: np.asarray(case.inputs[int(x.name[1:])]) for x in model.graph.input}
        if data:
            special = {name: spoilt(x, SPECIAL[data]) for name, x in feeds.items()}
            yield ratio((ours, special), (ours, feeds))
        else:
            yield ratio((ours, feeds), (theirs, feeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="operators or families; by default, all")
    parser.add_argument("--data", choices=SPECIAL, help="put such numbers in the inputs")
    parser.add_argument("--over", type=float, default=0, help="print only rows with a larger ratio")
    options = parser.parse_args()
    print("| operator | fixed | 10 times | fed | 10 times |\n|---|--:|--:|--:|--:|")
    for family in FAMILIES:
        for cases in zip(family(1), family(10), strict=True):
            first = cases[0]
            names = {family.__name__, first.label, first.operator.rpartition(".")[2]}
            if options.names and names.isdisjoint(options.names):
                continue
            modes = (False, True) if len(first.inputs) > first.data else (False,)
            try:
                found = [x for fed in modes for x in ratios(cases, fed, options.data)]
            except Exception as error:  # Such as an operator that this ONNX Runtime lacks.
                print(f"| {first.label} | {' '.join(str(error).split())[:120]} | | | |", flush=True)
                continue
            if max(found) > options.over:
                cells = [f"{x:.2f}" for x in found] + [""] * (4 - len(found))
                print(f"| {first.label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
