import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

PARAMETERS = {"s": noise(4), "b": noise(5)[:4], "m": noise(6)[:4], "v": abs(noise(7)[:4])}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = LayerNormalization<axis=1, epsilon=0.0>(x, one)",
        "y = InstanceNormalization<epsilon=0.0>(x, one, zero)",
        "y = GroupNormalization<num_groups=1, epsilon=0.0>(x, one, zero)",
        "y = MeanVarianceNormalization<axes=[2]>(x)",
        "y, m, v = BatchNormalization<training_mode=1, epsilon=0.0>(x, one, zero, zero, one)",
    ],
)
def test_a_large_mean_does_not_swallow_the_variance(nodes):
    steps = np.float32([[[-3, -1, 0, 4]]])
    y, *_ = run(nodes, {"x": steps + 500000}, one=[1.0], zero=[0.0])
    assert_same([y], [steps / steps.std()])


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = BatchNormalization<epsilon=0.1>(x, s, b, m, v)", 9),
        ("y, p, q = BatchNormalization<training_mode=1, momentum=0.75>(x, s, b, m, v)", 15),
        ("y = InstanceNormalization(x, s, b)", 7),
        ("y = GroupNormalization<num_groups=2>(x, s, b)", 21),
        ("y, p, q = LayerNormalization<axis=-1>(x, s, b)", 17),
        ("y = RMSNormalization<axis=-1>(x, s)", 23),
        ("y = LpNormalization<axis=1, p=1>(x)", 7),
        ("y = LRN<size=3, alpha=0.5>(x)", 7),
    ],
)
def test_normalisations_of_any_size(nodes, opset):
    runs = shaped((2, 4, 3, 4), (1, 4, 1, 4), (3, 4, 11, 4))
    agree(nodes, *runs, opset=opset, tolerance=1e-4, **PARAMETERS)


def test_old_parameters_for_each_element_or_group():
    x, each = (
        noise(2, 4, 3),
        {name: np.outer(p, np.float32([1, 2, 3])) for name, p in PARAMETERS.items()},
    )
    agree("y = BatchNormalization<spatial=0>(x, s, b, m, v)", {"x": x}, opset=7, **each)
    node = "y = GroupNormalization<num_groups=2>(x, s, b)"
    by_channel = run(node, {"x": x}, 21, s=[2.0, 2.0, 3.0, 3.0], b=[1.0, 1.0, 0.0, 0.0])
    assert_same(run(node, {"x": x}, 18, s=[2.0, 3.0], b=[1.0, 0.0]), by_channel)


def test_outputs_that_are_left_out_do_not_mean_training():
    node, feeds = "y{} = BatchNormalization(x, s, b, m, v)", {"x": noise(2, 4, 3)}
    got = run(node.format(', "", "", "", ""'), feeds, 9, **PARAMETERS)
    assert_same(got, run(node.format(""), feeds, 9, **PARAMETERS), 0)


def test_float16_squares_do_not_overflow():
    x = np.float16([[3000, -4000], [0, 0]])
    got = run(
        "a = LpNormalization(x) b = RMSNormalization(x, s)", {"x": x}, 23, s=np.float16([1, 1])
    )
    unit = np.array([[0.6, -0.8], [0, 0]])
    assert_same(got, [np.float16(unit), np.float16(unit * np.sqrt(2))], 1e-3)
