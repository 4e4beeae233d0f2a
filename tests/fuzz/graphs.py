"""One random ONNX model, against ONNX Runtime and the evaluator."""

import random

import numpy as np
from fuzz.growing import MOST_ELEMENTS, SIZES, Grower
from fuzz.guards import GuardedDevice
from fuzz.moves import ALONG_ROWS, LAYERS, MOVES, TYPES
from support.built import beside_guard_pages
from support.peer import peer

from planish import PlanishError
from planish.data.feeds.graphs import inputs_for
from planish.executable.cpu.target import host_target, named_target
from planish.frontends import read
from planish.ir.evaluator import evaluate
from planish.jit.compiler import compile_source
from planish.tools.engines.widening import widen

LEVELS = ["native", "native", "x86-64-v3", "x86-64"]
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, -0.0]
EITHER_ZERO = ("Max", "Min", "Relu", "Clip", "Reduce", "CumSum", "MatMul", "Scatter", "If", "Loop")
"""How the names begin of exact operators whose zeros may have either sign: NumPy does not say which
is the greater, and a sum may start from 0 or from its first term."""


def _anything(seed):
    """Like the next three, return a grower, and its inputs' type (None for any) and shape."""
    g = Grower(seed, MOVES, SIZES)
    rank = g.rng.randint(1, 4)
    return g, None, [g.rng.choice(["a", "b", *g.rng.sample(SIZES, 4)]) for _ in range(rank)]


def _image(seed):
    g = Grower(seed, MOVES, SIZES)
    return g, None, [g.rng.choice([1, 2]), g.rng.choice(SIZES), g.rng.choice(["a", 9, 14]), "b"]


def _layers(seed):
    """A network's layers at its round sizes, which the tuned schedules are for."""
    g = Grower(seed, LAYERS, [32, 64, 96, 128, 160])
    pick = g.rng.choice
    tokens = [pick([1, 2]), pick([1, "b", 40]), pick(g.sizes)], [pick([64, 77]), pick(g.sizes)]
    image = [1, pick([32, 64]), pick([6, 8, "b"]), pick([7, 8, 12])]
    return g, pick(["float16", "float32"]), pick([*tokens, image])


def _rows(seed):
    """Long ones, which are reduced, scanned and sorted in several steps."""
    g = Grower(seed, [*MOVES, *ALONG_ROWS * 4], SIZES)
    return g, None, g.rng.sample([g.rng.choice([1, 3]), g.rng.choice([520, 1031, 4099])], 2)


def random_model(seed, steps=None, pattern=None):
    """Return a model, the feeds of some calls, and its outputs as they were grown.

    `pattern` is a move to make among the random ones, where it suits.
    """
    start = random.Random(f"start {seed}").choice(
        [_anything] * 4 + [_image, _image, _layers, _layers, _rows]
    )
    g, dtype, shape = start(seed)
    while np.prod([size if isinstance(size, int) else 34 for size in shape]) > MOST_ELEMENTS // 2:
        shape.remove(max(shape, key=lambda size: size if isinstance(size, int) else 34))
    g.tensors += [g.input(dtype or g.rng.choice(TYPES), shape) for _ in range(2)]
    if pattern:
        g.grow(g.rng.randint(0, 1))
        g.make(pattern)
        steps = g.rng.randint(0, steps)
    last = g.grow(g.rng.randint(2, 7) if steps is None else steps)
    inner = g.rng.sample(g.tensors[2:], min(len(g.tensors) - 2, g.rng.randint(0, 2)))
    outputs = list(dict.fromkeys([last, *inner]))
    return *g.finish(outputs), outputs


def check(seed, device=None):
    """The default device is a CPU with guard pages."""
    model, calls, outputs = random_model(seed)
    source = read(model, None, None)
    program, session = compile_source(source, device or _guarded_cpu(seed)), peer(model)

    def run(feeds):
        return list(program.run({k: beside_guard_pages(x) for k, x in feeds.items()}).values())

    for feeds in calls:
        got = run(feeds)
        compare(got, evaluated(widen(source.build(feeds)[0])[0], feeds), outputs, "the evaluator")
        compare(got, session.run(None, feeds), outputs, "ONNX Runtime")
        assert [x.dtype for x in got] == [x.dtype for x in outputs]
    # This repeats the first call's shapes, so a GPU replays it as a graph.
    _check_special_values(run, source, with_special_values(calls[0], seed), outputs)


def _guarded_cpu(seed):
    target = named_target(LEVELS[seed % len(LEVELS)])
    return GuardedDevice(2, target if target.runs_here else host_target())


def evaluated(graph, feeds):
    return evaluate(graph, inputs_for(graph, feeds))


def compare(got, wanted, outputs, oracle):
    for a, b, output in zip(got, wanted, outputs, strict=True):
        _require(_agree(a, b, output), a, b, f"{output}, against {oracle}")


def with_special_values(feeds, seed):
    """Most often there are few, so that reductions leave something finite to compare."""
    rng, result = random.Random(seed), {name: x.copy() for name, x in feeds.items()}
    kinds, share = rng.sample(SPECIAL_VALUES, rng.choice([1, 2, 4])), rng.choice([0, 0, 0.02, 0.5])
    for x in (x for x in result.values() if x.dtype.kind == "f" and x.size):
        for _ in range(rng.randint(0, 3) + int(share * x.size)):
            x.flat[rng.randrange(x.size)] = rng.choice(kinds)
    return result


def _check_special_values(run, source, feeds, outputs):
    """ONNX Runtime loses NaN in too many operators to be an oracle here."""
    graph, _ = source.build(feeds)
    try:
        rounded, exact = evaluated(graph, feeds), evaluated(widen(graph)[0], feeds)
    except PlanishError:
        return  # They changed a size that depends on data, which no longer fits.
    for a, b, c, output in zip(run(feeds), exact, rounded, outputs, strict=True):
        # Where rounding decides, as in infinity times what may underflow, any answer stands.
        is_right = _agree(a, b, output) | ~_agree(c, b, output)
        if a.dtype.kind == "f" and not output.error and not _may_lose_signs(output):
            is_right &= (b != 0) | (np.signbit(a) == np.signbit(b))
        _require(is_right, a, b, f"{output}, with special values")


def _may_lose_signs(output):
    return any(operator.startswith(EITHER_ZERO) for operator in output.operators)


def _agree(got, wanted, output):
    assert got.shape == wanted.shape, f"{output}: {got.shape} is not {wanted.shape}"
    if got.dtype.kind != "f":
        return got == wanted
    got, wanted = got.astype(float), wanted.astype(float)
    peak = abs(wanted[np.isfinite(wanted)]).max(initial=max(1, output.peak))
    return np.isclose(got, wanted, 0, 4 * output.error * peak, equal_nan=True)


def _require(is_right, got, wanted, where):
    wrong = np.flatnonzero(~is_right)
    assert not wrong.size, (
        f"{wrong.size} of {got.size} differ, first {got.flat[wrong[0]]} "
        f"for {wanted.flat[wrong[0]]} at {wrong[0]}, in {where}"
    )
