import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

REDUCTIONS = ["Sum", "Prod", "Min", "Max", "Mean", "SumSquare", "L1", "L2", "LogSumExp"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_axes_as_an_attribute_and_as_an_input(name):
    runs = shaped((3, 4, 5), (1, 1, 1), (2, 19, 3))
    agree(f"a = Reduce{name}<axes=[0, -1], keepdims=0>(x) b = Reduce{name}(x)", *runs, opset=11)
    agree(f"y = Reduce{name}(x, axes)", *runs, axes=[1])


def test_reductions_of_nothing_and_of_a_scalar():
    nodes = " ".join(f"{name} = Reduce{name}<keepdims=0>(x)" for name in REDUCTIONS)
    empty = [0.0, 1.0, np.inf, -np.inf, 0.0, 0.0, 0.0, 0.0, -np.inf]
    assert_same(run(nodes, {"x": noise(2, 0)}), empty, 0)
    assert_same(run(nodes, {"x": -1.5}), [-1.5] * 5 + [2.25, 1.5, 1.5, -1.5])


def test_no_axes_may_mean_no_reduction():
    got = run("y = ReduceSumSquare<noop_with_empty_axes=1>(x)", {"x": [-2.0, 3.0]})
    assert_same(got, [[4.0, 9.0]])


def test_sums_do_not_overflow_on_the_way_to_a_result():
    halves = np.full(300, 4000, np.float16)
    got = run("a = ReduceMean(x) b = ReduceLogSum(x) c = ReduceLogSumExp(x)", {"x": halves})
    assert_same(got, [np.float16([y]) for y in (4000, np.log(1.2e6), 4000 + np.log(300))], 1e-3)
    integers = np.int32([2**30, 2**30, 2**30, 2**30 - 4])
    assert_same(run("y = ReduceMean(x)", {"x": integers}), [np.int32([2**30 - 1])])


def test_a_mean_of_integers_is_exact_and_truncates():
    rows = [[2**62, 2**62, 2**62 + 5], [-(2**63)] * 3, [9, -1, -1], [-9, 1, 1], [-1, -1, 1]]
    got = run("y = ReduceMean<keepdims=0>(x, axes)", {"x": rows}, axes=[1])
    assert_same(got, [[2**62 + 1, -(2**63), 2, -2, 0]])


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1e30), (np.float64, 1e290)])
def test_norms_of_values_whose_squares_overflow_or_vanish(dtype, unit):
    units = np.array([[[unit], [1 / unit], [1]]])
    nodes = "a = ReduceL2(x, axes) b = LpNormalization(x) c = GlobalLpPool(x)"
    lengths, shares = dtype(units * 5), dtype([[[0.6, -0.8]] * 3])
    got = run(nodes, {"x": dtype(units * [3, -4])}, axes=[2])
    assert_same(got, [lengths, shares, lengths], 1e-6, atol=0)
    largest = np.finfo(dtype).max
    got = run("y = LpNormalization<p=1>(x)", {"x": dtype([largest, -largest])})
    assert_same(got, [dtype([0.5, -0.5])])


def test_log_sum_exp_of_infinities():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, 2], [900, 900]])
    got = run("y = ReduceLogSumExp<keepdims=0>(x, axes)", {"x": x}, axes=[1])
    assert_same(got, [[-np.inf, np.inf, np.nan, 2, 900 + np.log(2)]])


@pytest.mark.parametrize("opset", [7, 11, 13])
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
def test_the_softmax_family_flattens_before_opset_13(name, opset):
    runs = [{"x": noise(*shape) * 300} for shape in [(2, 3, 4), (1, 1, 1), (2, 0, 3)]]
    agree(f"a = {name}(x) b = {name}<axis=0>(x)", *runs, opset=opset)


def test_log_softmax_keeps_a_tiny_log_probability():
    [y] = run("y = LogSoftmax(x)", {"x": [0.0, -40.0, -np.inf]})
    np.testing.assert_allclose(y, [-np.exp(-40), -40, -np.inf], rtol=1e-5)


@pytest.mark.parametrize("given", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"])
def test_cumulative_sums(given):
    agree(f"y = CumSum{given}(x, axis)", *shaped((3, 5, 2), (2, 1, 1), (2, 0, 3)), axis=-2)


@pytest.mark.parametrize("length", [1, 16, 17, 300, 9000])
def test_cumulative_log_sum_exp_over_a_wide_range(length):
    x = noise(length, 2) + np.linspace(-3000, 3000, length, dtype=np.float32)[:, None] * [1, -1]
    wanted = np.float32(np.logaddexp.accumulate(x))
    assert_same(run("y = LogCumSumExp(x)", {"x": np.float32(x)}, 29), [wanted])
