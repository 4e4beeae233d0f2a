from functools import partial

import numpy as np
import pytest
from support.attention import attention, attention_weights
from support.built import Built

from planish.ir.dtypes import DType
from planish.ir.reductions import Attend, Zeroed, anchor_of
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, reduction, views
from planish.ops.nn.attention import attend, score_shape, stored_mask

HEADS = ["b", "s", 2, 16]


def attends(source):
    return [a for node in source.kernels() if isinstance(a := anchor_of(node.body), Attend)]


@pytest.mark.parametrize("zeroed", Zeroed)
def test_attention_with_its_mask_is_one_kernel(zeroed):
    spelled = partial(attention, zeroed=zeroed)
    source = Built(spelled, q=HEADS, k=HEADS, v=HEADS, mask=["b", 1, 1, "s"])
    assert len(source.kernels()) == 1
    assert [each.zeroed for each in attends(source)] == [zeroed]


@pytest.mark.parametrize("half", [DType.float16, DType.bfloat16])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_widened_attention_is_narrow_if_its_result_is(half, is_rounded):
    def widened(**operands):
        q, k, v = (elementwise.cast(x, DType.float32) for x in operands.values())
        result = attention(
            elementwise.pointwise(lambda x: x * 0.3, q), k, v, zeroed=Zeroed.masked_row
        )
        return elementwise.cast(result, half) if is_rounded else result

    source = Built(widened, **dict.fromkeys("qkv", (half.numpy, HEADS)))
    [found] = attends(source)
    assert found.precision is found.product.precision is (half if is_rounded else DType.float32)
    source.check({"b": 2, "s": 37}, tolerance=1e-2 if is_rounded else 1e-5)


def test_attention_with_channels_first():
    def transposed(q, k, v):
        scores = linear.matmul(views.transpose(k, [0, 2, 1]), q)
        return linear.matmul(v, reduction.softmax(scores, [1]))

    source = Built(transposed, q=["b", 8, "s"], k=["b", 8, "t"], v=["b", 24, "t"])
    assert len(source.kernels()) == len(attends(source)) == 1
    source.check({"b": 2, "s": 37, "t": 70}, {"b": 1, "s": 1, "t": 3})


def test_weights_that_are_also_an_output_stay_right():
    def both(q, k, v):
        weights = attention_weights(q, k)
        return weights, linear.matmul(weights, views.transpose(v, [0, 2, 1, 3]))

    Built(both, q=HEADS, k=HEADS, v=HEADS).check({"b": 2, "s": 21})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda scores: reduction.softmax(scores, [-2]),
        lambda scores: views.flip(reduction.softmax(scores, [-1]), 0),
        lambda scores: reduction.softmax(scores, [-2, -1]),
    ],
)
def test_what_only_looks_like_attention_keeps_its_meaning(spoil):
    def almost(x):
        return linear.matmul(spoil(linear.matmul(x, views.transpose(x, [0, 2, 1]))), x)

    Built(almost, x=["b", "s", 8]).check({"b": 3, "s": 19})


def test_a_softmax_over_more_keys_than_are_used_is_not_attention():
    def fewer(x):
        weights = reduction.softmax(linear.matmul(x, views.transpose(x, [1, 0])), [-1])
        return linear.matmul(views.sliced(weights, {1: (0, 7, 1)}), views.sliced(x, {0: (0, 7, 1)}))

    source = Built(fewer, x=[20, 8])
    assert not attends(source)
    source.check()


@pytest.mark.parametrize("sliced_first", [False, True])
def test_attention_to_values_of_one_element(sliced_first):
    def narrow(x):
        weights = reduction.softmax(linear.matmul(x, views.transpose(x, [1, 0])), [-1])
        if sliced_first:
            return linear.matmul(weights, views.sliced(x, {1: (2, 3, 1)}))
        return views.sliced(linear.matmul(weights, x), {1: (2, 3, 1)})

    Built(narrow, x=["s", 8]).check({"s": 21})


def test_attention_of_which_a_symbolic_count_of_columns_is_kept():
    def some(x, like):
        weights = reduction.softmax(linear.matmul(x, views.transpose(x, [1, 0])), [-1])
        return views.sliced(linear.matmul(weights, x), {1: (0, like.shape[0], 1)})

    Built(some, x=[21, 64], like=["n"]).check({"n": 50}, {"n": 3})


def test_attention_whose_scores_turn_out_the_same_for_the_whole_batch():
    def shared(x, v):
        q = elementwise.apply(Op.neg, elementwise.broadcast_to(x, v.shape))
        scores = linear.matmul(q, views.transpose(q, [0, 2, 1]))
        return linear.matmul(reduction.softmax(scores, [-1]), v)

    Built(shared, x=[9, 8], v=["b", 9, 8]).check({"b": 3}, {"b": 40})


def test_layers_that_share_a_mask_find_its_fully_masked_rows_once():
    def layers(x, seen):
        for _ in range(3):
            mask = stored_mask(seen, score_shape(x, x))
            x = attend(x, x, x, [mask], zero_masked_rows=True).output
        return x

    source = Built(layers, x=[1, 2, 9, 8], seen=("bool", [1, 1, 1, 9]))
    assert len(source.kernels()) == 4
    source.check(source.feeds() | {"seen": np.zeros((1, 1, 1, 9), bool)}, source.feeds())
