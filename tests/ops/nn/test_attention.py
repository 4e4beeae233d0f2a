import numpy as np
import pytest
from support.arrays import noise
from support.one_node import OneNode
from support.onnx_text import read

from planish import PlanishError
from planish.ir.graph import Map
from planish.ir.reductions import Attend
from planish.passes.attention import recognise_attention
from planish.passes.simplify import simplify

QUERY, KEY, VALUE = noise(2, 4, 5, 8), noise(2, 2, 7, 8), noise(2, 2, 7, 6)
SEEN = noise(2, 1, 5, 7) > -0.5
LENGTHS = np.int64([7, 3])


def attention(*inputs, **settings):
    return OneNode("Attention", *inputs, fed=range(7), free=[0, 2], opset=25, **settings)


def expected(seen):
    key, value = (np.repeat(x, 2, axis=1) for x in (KEY, VALUE))
    weights = np.exp(QUERY @ key.swapaxes(2, 3) / np.sqrt(8)) * seen
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ value


def test_a_row_that_sees_nothing_is_zero_but_a_nan_query_stays_nan():
    seen, query = SEEN.copy(), QUERY.copy()
    seen[0, 0, 1], query[1, 2, 3, 0] = False, np.nan
    want = expected(seen)
    want[1, 2, 3] = np.nan
    np.testing.assert_allclose(attention(query, KEY, VALUE, seen).run()[0], want, atol=1e-5)


def test_a_window_follows_each_items_length():
    distance = (LENGTHS[:, None, None, None] - 5 + np.arange(5)[:, None]) - np.arange(7)
    node = attention(QUERY, KEY, VALUE, None, None, None, LENGTHS, is_causal=1, left_window_size=2)
    want = expected((distance >= 0) & (distance <= 2))
    np.testing.assert_allclose(node.run()[0], want, atol=1e-5)


def test_with_no_keys_the_result_is_zero():
    [got] = attention(QUERY, KEY[:, :, :0], VALUE[:, :, :0]).run()
    np.testing.assert_array_equal(got, np.zeros((2, 4, 5, 6)))


def test_float16_scores_do_not_overflow():
    query, value = np.full((1, 1, 2, 16), 200, np.float16), noise(1, 1, 2, 4, dtype=np.float16)
    [got] = attention(query, query, value).run()
    np.testing.assert_allclose(got[0, 0, 0], value[0, 0].mean(0), atol=1e-3)


def test_heads_that_cannot_be_shared_are_an_error():
    with pytest.raises(PlanishError, match="3 heads cannot share 2"):
        attention(QUERY[:, :3], KEY, VALUE).run()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ([], {"is_causal": 1, "softcap": 3.0}),
        ([SEEN], {}),
        ([None, KEY, VALUE], {"left_window_size": 3}),
        ([None, None, None, LENGTHS], {"is_causal": 1}),
    ],
)
def test_it_becomes_one_fused_attention(inputs, settings, dtype):
    given = [QUERY, KEY, VALUE, *inputs]
    given = [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in given]
    node = attention(*given, **settings)
    graph, _ = read(node.model).build(node.feeds)
    nodes = recognise_attention(simplify(graph)).nodes
    assert sum(isinstance(n, Map) and isinstance(n.body, Attend) for n in nodes) == 1


def test_a_position_past_the_rotary_table_is_an_error():
    inputs = noise(1, 2, 3, 4), noise(5, 2), noise(5, 2), np.int64([[0, 1, 5]])
    with pytest.raises(PlanishError, match="out of range"):
        OneNode("RotaryEmbedding", *inputs, fed=[0, 3], opset=23).run()
