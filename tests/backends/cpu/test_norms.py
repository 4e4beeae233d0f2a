"""Every normalisation, in every layout, copes with a mean that dwarfs the spread."""

import numpy as np
import pytest
from support.built import Built, weight

from planish.ir.scalar import Op
from planish.ops.core import linear, reduction, views
from planish.ops.nn import normalization
from planish.runtime.cpu.loader import load


def large_mean(*shape):
    return np.float32(80000 + np.random.default_rng(0).integers(0, 8, shape))


def standardized(x, axes):
    centered = np.float64(x) - np.float64(x).mean(axes, keepdims=True)
    return centered / np.sqrt((centered**2).mean(axes, keepdims=True) + 1e-5)


def run(function, x, shape):
    return Built(function, x=shape).program().run({"x": x})["y0"]


def layer_norm(x):
    return normalization.layer_norm(x, [-1], None, None, 1e-5)[0]


def test_four_large_neighbours():
    result = run(layer_norm, np.float32([80000, 80001, 80002, 80003]), [4])
    np.testing.assert_allclose(result, [-1.3416355, -0.4472118, 0.4472118, 1.3416355], atol=1e-4)


def test_batch_norm_with_a_large_mean():
    def norm(x):
        given = (x.graph.weight(np.float32([value])) for value in (1, 0, 80001.5, 1.25))
        return normalization.batch_norm(x, *given, 1e-5)

    result = run(norm, np.float32([[[80000, 80001, 80002, 80003]]]), [1, 1, 4])
    np.testing.assert_allclose(
        result.flat, [-1.3416355, -0.4472118, 0.4472118, 1.3416355], atol=1e-4
    )


@pytest.mark.parametrize("shape", [(3, 63), (5, 768), (2, 300_007)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_layer_norm(shape, symbolic):
    x = large_mean(*shape)
    result = run(layer_norm, x, ["b", "n"] if symbolic else list(shape))
    np.testing.assert_allclose(result, standardized(x, -1), atol=1e-2)


@pytest.mark.parametrize("groups", [1, 4, 20, 40])
@pytest.mark.parametrize("sides", [(31, 70), ("h", "w")])
def test_group_norm_on_channels_last_data(groups, sides):
    def norm(x):
        y = normalization.group_norm(views.transpose(x, [0, 3, 1, 2]), groups, None, None, 1e-5)
        return views.transpose(y, [0, 2, 3, 1])

    x = large_mean(2, 31, 70, 40)
    expected = standardized(x.reshape(2, -1, groups, 40 // groups), (1, 3)).reshape(x.shape)
    np.testing.assert_allclose(run(norm, x, ["b", *sides, 40]), expected, atol=1e-2)


@pytest.mark.parametrize("op", [Op.add, Op.max])
@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_long_reductions_in_two_steps(op, axes):
    source = Built(lambda x: reduction.reduce(op, x, axes), x=["n", 3])
    source.check({"n": 50_021}, {"n": 1}, {"n": 0})


@pytest.mark.parametrize("side", [5, 48])
def test_a_norm_of_a_whole_flattened_image_reads_along_memory(side):
    def norm(x):
        flat = views.reshape(views.transpose(x, [0, 3, 1, 2]), [x.shape[0], -1])
        image = views.reshape(layer_norm(flat), [x.shape[0], 40, side, side])
        return views.transpose(image, [0, 2, 3, 1])

    program = Built(norm, x=["b", side, side, 40]).check({"b": 2})
    [segment] = program._variants[0].graph.nodes
    assert "//" not in "".join(str(load.index) for node in segment.nodes for load in node.loads)


@pytest.mark.parametrize(
    ("norm", "stride"),
    [
        (lambda x: normalization.group_norm(x, 1, None, None, 1e-5), 8),
        (lambda x: linear.add_bias(x, weight(x, 256)), 320),
    ],
    ids=["statistics", "shift"],
)
def test_one_long_sound_is_shared_among_threads(norm, stride):
    def layer(x):
        frames = views.transpose(views.sliced(x, {1: (0, x.shape[1], stride)}), [0, 2, 1])
        return views.transpose(norm(frames), [0, 2, 1])

    variant = Built(layer, x=["b", "n", 256]).check({"b": 2, "n": 1700})._variants[0]
    [segment] = variant.graph.nodes
    code, frame = variant.code[segment], np.int64([8, 1, 1 << 22])
    values = np.zeros(code.value_count, np.int64)
    load(code.image).function(code.entry, 2)(frame.ctypes.data, values.ctypes.data)
    assert values[code.launches[-1].tasks.number] >= 8
