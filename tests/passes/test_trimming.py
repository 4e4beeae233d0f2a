import numpy as np
import pytest
from support.built import Built, weight

from planish.errors import ExecutionError
from planish.ir import dims
from planish.ir.reductions import anchor_of
from planish.ir.scalar import Op
from planish.ops.core import elementwise, indexing, linear, reduction, views


def dense(x, seed):
    return linear.matmul(x, weight(x, 16, 16, seed=seed))


def layer(x):
    scores = linear.matmul(dense(x, 1), views.transpose(dense(x, 2), [0, 2, 1]))
    mixed = linear.matmul(reduction.softmax(scores, [-1]), dense(x, 3))
    return reduction.standardize(elementwise.apply(Op.add, x, dense(mixed, 4)), [-1], 1e-5)


def whole_matmuls(built):
    matmuls = [kernel for kernel in built.kernels() if anchor_of(kernel.body) is not None]
    return sum(dims.estimate(kernel.output.size) > 16 * 32 for kernel in matmuls)


@pytest.mark.parametrize("length", ["s", 9])
@pytest.mark.parametrize("token", [0, -1])
def test_one_token_of_a_layer_needs_only_the_keys_and_values_of_all(token, length):
    built = Built(lambda x: views.item_at(layer(x), 1, token), x=["b", length, 16])
    assert whole_matmuls(built) == 2
    built.check({"b": 2, "s": 9}, {"b": 1, "s": 1}, {"b": 0, "s": 3}, tolerance=1e-4)


@pytest.mark.parametrize("length", ["s", 40])
@pytest.mark.parametrize("token", [0, -1])
def test_one_token_of_each_sequence_in_flattened_rows(token, length):
    def pooled(x):
        rows = dense(views.flatten(x, 2), 1)
        return views.item_at(views.reshape(rows, x.shape), 1, token)

    built = Built(pooled, x=["b", length, 16])
    assert length == "s" or whole_matmuls(built) == 0
    built.check({"b": 3, "s": 9}, {"b": 1, "s": 1}, {"b": 0, "s": 3})


@pytest.mark.parametrize(("dropped", "rows"), [(256, 744), (8, 1000)])
def test_many_rows_are_trimmed_even_if_most_stay(dropped, rows):
    def image_tokens(x):
        return views.python_slice(reduction.softmax(dense(x, 1), [-1]), 1, dropped, None, 1)

    built = Built(image_tokens, x=[2, 1000, 16])
    assert built.kernels()[0].output.shape == (2, rows, 16)
    built.check()


def test_a_stride_trims_the_convolution_before_it():
    def strided(x):
        image = linear.conv(x, weight(x, 8, 4, 3, 3), [linear.Window(3, before=1, after=1)] * 2)
        return views.sliced(reduction.softmax(image, [1]), {2: (0, 20, 2), 3: (19, 0, -3)})

    built = Built(strided, x=[1, 4, 20, 20])
    assert max(kernel.output.size for kernel in built.kernels()) == 8 * 10 * 20
    built.check()


@pytest.mark.parametrize(("start", "end"), [(0, 1), (-1, None), (-3, None), (2, 4)])
def test_a_slice_that_may_be_empty_reads_nothing_that_is_not_there(start, end):
    built = Built(lambda x: views.python_slice(dense(x, 1), 1, start, end, 1), x=[2, "s", 16])
    built.check(*({"s": s} for s in (7, 3, 1, 0)))


def test_a_crop_trims_the_convolution_before_it():
    def cropped(x):
        image = linear.conv(x, weight(x, 8, 4, 3, 3), [linear.Window(3, before=1, after=1)] * 2)
        return views.sliced(reduction.softmax(image, [1]), {2: (0, 3, 1), 3: (15, 20, 1)})

    built = Built(cropped, x=[1, 4, 20, 20])
    assert max(kernel.output.size for kernel in built.kernels()) == 8 * 3 * 5
    built.check()


def test_rows_that_differ_keep_the_whole():
    def ends(x):
        y = dense(x, 1)
        return elementwise.apply(Op.sub, views.item_at(y, 1, 0), views.item_at(y, 1, -1))

    Built(ends, x=["b", "s", 16]).check({"b": 2, "s": 5})


def test_a_bad_index_in_a_row_that_is_not_read_is_still_an_error():
    def first(x, ids):
        return views.item_at(dense(indexing.gather(x, ids, 0), 1), 0, 0)

    built = Built(first, x=[4, 16], ids=("int64", [6]))
    with pytest.raises(ExecutionError, match="out of range"):
        built.program().run(built.feeds() | {"ids": np.array([0, 1, 2, 9, 3, 0])})
