import numpy as np
import pytest
from support.built import Built, weight
from support.kernels import between_layers, windows

from planish.backends.cpu.codegen import objects
from planish.ir.scalar import Op
from planish.ops.core import linear, views
from planish.ops.nn import pooling


@pytest.mark.parametrize(("depth", "width"), [(1, 5), (3, 17), (64, 48), (769, 65), (2500, 130)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_every_count_of_rows_with_one_compile(depth, width, dtype):
    source = Built(lambda x: linear.matmul(x, weight(x, depth, width)), x=(dtype, ["m", depth]))
    source.check(*({"m": m} for m in [*range(10), 131, 1100]), tolerance=1e-3)


def test_fed_operands_of_any_size_compile_once(monkeypatch):
    source = Built(lambda a, b: linear.matmul(a, b), a=["g", "m", "k"], b=["g", "k", "n"])
    program = source.program()
    monkeypatch.setattr(objects, "compile_all", None)
    for g, m, k, n in [
        (1, 1, 1, 1),
        (2, 7, 0, 5),
        (3, 13, 1700, 33),
        (1, 64, 64, 0),
        (2, 5, 31, 97),
    ]:
        feeds = source.feeds(g=g, m=m, k=k, n=n)
        np.testing.assert_array_equal(program.run(feeds)["y0"], feeds["a"] @ feeds["b"])


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "window"),
    [
        (3, 20, 1, windows(7, stride=2, pad=3)),
        (24, 40, 1, windows(3, dilation=2, pad=2)),
        (900, 17, 1, windows(3, stride=2, pad=1)),
        (9, 8, 1, windows(11, pad=5)),
        (20, 1, 1, windows(3, pad=1)),
        (48, 36, 3, windows(3, pad=1)),
        (40, 40, 40, windows(3, pad=1)),
        (19, 19, 19, windows(7, stride=2, pad=3)),
        (16, 32, 16, windows(3, pad=1)),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions(channels, filters, groups, window, channels_last):
    def layer(x):
        size = window[0].size
        return linear.conv(x, weight(x, filters, channels // groups, size, size), window, groups)

    if channels_last:
        source = Built(between_layers(layer), x=["b", "h", "w", channels])
    else:
        source = Built(layer, x=["b", channels, "h", "w"])
    source.check({"b": 2, "h": 9, "w": 21}, {"b": 1, "h": 1, "w": 3}, {"b": 0, "h": 5, "w": 5})


@pytest.mark.parametrize("op", [Op.max, Op.add])
def test_pools_keep_nan_and_ignore_padding(op):
    layer = between_layers(lambda x: pooling.pool(op, x, windows(3, stride=2, pad=1)))
    source = Built(layer, x=[1, 9, 23, 20])
    feeds = source.feeds()
    feeds["x"][0, 4, 22, 17] = np.nan
    source.check(feeds)


@pytest.mark.parametrize(
    ("channels", "window", "dtype"),
    [
        (32, windows(3, dilation=4, pad=4), "float32"),
        (16, windows(3, stride=2, dilation=3, pad=2), "float32"),
        (16, windows(2, stride=3, pad=1), "float16"),
        (4200, windows(3, pad=1), "float32"),
    ],
)
def test_depthwise_padding_is_zeros_at_any_step_and_depth(channels, window, dtype):
    def layer(x):
        size = window[0].size
        return linear.conv(x, weight(x, channels, 1, size, size), window, channels)

    Built(between_layers(layer), x=(dtype, [2, 5, 27, channels])).check(tolerance=1e-3)


def test_layers_that_differ_only_in_size_share_code():
    def network(x):
        for seed, width in enumerate([64, 128, 320, 192, 64]):
            x = linear.conv(x, weight(x, width, x.shape[1], 1, 1, seed=seed), windows(1))
            x = linear.conv(x, weight(x, width, 1, 3, 3, seed=seed), windows(3, pad=1), width)
        return x

    program = Built(between_layers(network), x=["b", 6, 13, 24]).check({"b": 2}, {"b": 0})
    [code] = (x for segment, x in program._variants[0].code.items() if not segment.prepares)
    assert len(code.launches) == 10
    assert len({launch.kernel for launch in code.launches}) <= 3


def test_convolutions_of_one_shape_keep_their_own_weights():
    def twins(x, fed):
        filters = [weight(x, 32, 32, 3, 3, seed=1), weight(x, 32, 32, 3, 3, seed=2), fed]
        return [linear.conv(x, each, windows(3, pad=1)) for each in filters]

    source = Built(twins, x=[1, 32, 16, 16], fed=[32, 32, 3, 3])
    program, feeds = source.program(), source.feeds()
    for seed in range(3):
        feeds["fed"][...] = source.feeds(seed)["fed"]
        for got, want in zip(program.run(feeds).values(), source.expected(feeds), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3)


def test_long_depthwise_window_along_one_axis():
    def layer(x):
        window = linear.Window(31, 1, 1, 15, 15)
        y = linear.conv(views.transpose(x, [0, 2, 1]), weight(x, 40, 1, 31), [window], 40)
        return views.transpose(y, [0, 2, 1])

    Built(layer, x=["b", "n", 40]).check({"b": 2, "n": 45}, {"b": 1, "n": 3})
