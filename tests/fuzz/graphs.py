"""One random ONNX model, against ONNX Runtime and the evaluator."""

import numpy as np
from fuzz.growing import MOST_ELEMENTS, SIZES, Grower
from fuzz.guards import GuardedDevice
from fuzz.moves import MOVES, TYPES
from support.peer import peer

from planish.backends.cpu.target import host_target, named_target
from planish.compiler import compile_source
from planish.frontends import read
from planish.ir.evaluator import evaluate
from planish.tools.engines.widening import widen
from planish.tools.graphs import inputs_for

LEVELS = ["native", "native", "x86-64-v3", "x86-64"]


def random_model(seed):
    """Return a model, the feeds of some calls, and its outputs as they were grown."""
    g = Grower(seed, MOVES)
    shape = [g.rng.choice(["a", "b", *g.rng.sample(SIZES, 4)]) for _ in range(g.rng.randint(1, 4))]
    if g.rng.random() < 0.3:
        shape = [g.rng.choice([1, 2]), g.rng.choice(SIZES), g.rng.choice(["a", 9, 14]), "b"]
    while np.prod([size if isinstance(size, int) else 34 for size in shape]) > MOST_ELEMENTS // 2:
        shape.remove(max(shape, key=lambda size: size if isinstance(size, int) else 34))
    g.tensors += [g.input(g.rng.choice(TYPES), shape) for _ in range(2)]
    last = g.grow(g.rng.randint(2, 7))
    inner = g.rng.sample(g.tensors[2:], min(len(g.tensors) - 2, g.rng.randint(0, 2)))
    outputs = list(dict.fromkeys([last, *inner]))
    return *g.finish(outputs), outputs


def check(seed):
    model, calls, outputs = random_model(seed)
    target = named_target(LEVELS[seed % len(LEVELS)])
    source = read(model, None, None)
    program = compile_source(
        source, GuardedDevice(2, target if target.runs_here else host_target())
    )
    session = peer(model)
    for feeds in calls:
        got = list(program.run(feeds).values())
        graph, _ = widen(source.build(feeds)[0])
        _compare(got, evaluate(graph, inputs_for(graph, feeds)), outputs, "the evaluator")
        _compare(got, session.run(None, feeds), outputs, "ONNX Runtime")
        assert [x.dtype for x in got] == [x.dtype for x in outputs]


def _compare(got, wanted, outputs, oracle):
    for a, b, output in zip(got, wanted, outputs, strict=True):
        where = f"{output.name}, against {oracle}"
        assert a.shape == b.shape, f"{where}: {a.shape} is not {b.shape}"
        if output.error:
            bound = 4 * output.error * max(1, output.peak)
            np.testing.assert_allclose(a.astype(float), b.astype(float), 0, bound, err_msg=where)
        else:
            np.testing.assert_array_equal(a, b, err_msg=where)
