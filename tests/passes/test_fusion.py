import numpy as np
import pytest
from fuzz import graphs
from support.attention import attention
from support.built import Built, weight
from support.passes import optimise

from planish.data.feeds.graphs import all_nodes
from planish.errors import ExecutionError
from planish.frontends import read
from planish.ir import dims
from planish.ir.dtypes import DType
from planish.ir.graph import Segment
from planish.ir.reductions import Dot, anchor_of
from planish.ir.scalar import Op
from planish.ops.core import elementwise, indexing, linear, reduction, views
from planish.ops.nn import activations

PADDED = [linear.Window(3, before=1, after=1)] * 2


def dense(x, width):
    matmul = linear.matmul(x, weight(x, x.shape[-1], width))
    return elementwise.apply(Op.add, matmul, weight(x, width))


def test_bias_activation_and_residual_join_the_matmul_across_reshapes():
    def block(x):
        hidden = views.reshape(dense(views.reshape(x, [-1, 32]), 64), [*x.shape[:2], 64])
        return elementwise.apply(
            Op.add, x, dense(activations.activate(activations.gelu, hidden), 32)
        )

    kernels = Built(block, x=["b", "s", 32]).kernels()
    assert [type(anchor_of(kernel.body)) for kernel in kernels] == [Dot, Dot]


def test_each_of_two_added_matmuls_keeps_its_own_scale():
    def scaled(x):
        return elementwise.apply(Op.mul, linear.matmul(x, weight(x, 32, 64)), weight(x, 64))

    def block(x, y):
        return elementwise.apply(Op.add, scaled(x), scaled(y))

    kernels = Built(block, x=["b", 32], y=["b", 32]).kernels()
    assert [sum(len(value.shape) == 1 for value in k.inputs) for k in kernels] == [1, 1]


@pytest.mark.parametrize(
    "rowwise",
    [lambda x: reduction.softmax(x, [-1]), lambda x: reduction.standardize(x, [-1], 1e-5)],
)
def test_a_row_operation_is_one_kernel(rowwise):
    assert len(Built(rowwise, x=["b", "s", 768]).kernels()) == 1


def test_a_matmul_with_two_users_is_computed_once():
    def both(x):
        shared = dense(x, 16)
        return elementwise.apply(Op.exp, shared), elementwise.apply(Op.tanh, shared)

    kernels = Built(both, x=["b", 16]).kernels()
    assert sum(anchor_of(kernel.body) is not None for kernel in kernels) == 1


def test_convolutions_meet_channels_last_with_no_copy():
    def two(x):
        return linear.conv(
            linear.conv(x, weight(x, 24, 8, 3, 3), PADDED), weight(x, 8, 24, 3, 3), PADDED
        )

    first, _ = Built(two, x=["b", 8, 10, 12]).kernels()
    assert [size for size in first.output.shape[1:] if size != 1] == [10, 12, 24]


def test_attention_reads_a_bias_along_its_keys():
    def biased(x, distances):
        bias = indexing.gather(weight(x, 32, 6), distances, 0)
        return attention(x, x, x, views.transpose(bias, [2, 0, 1]))

    source = Built(biased, x=[1, 20, 6, 16], distances=("uint8", [20, 20]))
    lookup, _ = source.kernels()
    assert lookup.output.shape == (20, 6, 20)
    source.check(source.feeds() | {"distances": np.arange(400).reshape(20, 20).astype("u1") % 32})


def test_attention_reads_keys_that_were_narrowed_before():
    def narrowed(q, k):
        return attention(q, elementwise.cast(k, DType.float16), q)

    *_, attending = Built(narrowed, q=("float16", [1, 200, 2, 16]), k=[1, 200, 2, 16]).kernels()
    assert {value.dtype for value in attending.inputs} == {DType.float16}


def test_a_very_long_chain_is_cut_into_kernels():
    def chain(x):
        for _ in range(1500):
            x = elementwise.pointwise(lambda a: a * 0.5 + 1, x)
        return x

    source = Built(chain, x=["n"])
    assert 10 < len(source.kernels()) < 100
    source.check({"n": 5})


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_values_that_are_alive_together_never_share_memory(seed):
    model, _, _ = graphs.random_model(seed, steps=20)
    nodes = all_nodes(optimise(read(model, None, None).build(None)[0]))
    for segment in (node for node in nodes if isinstance(node, Segment)):
        sizes = {symbol: 17 + 2 * number for number, symbol in enumerate(segment.symbols)}
        spans = {}
        for value, offset in segment.offsets.items():
            start = dims.evaluate(offset, sizes)
            spans[value] = range(
                start, start + dims.evaluate(value.size, sizes) * value.dtype.itemsize
            )
            assert spans[value].stop <= dims.evaluate(segment.arena_bytes, sizes)
        for number, node in enumerate(segment.nodes):
            made = {earlier.output for earlier in segment.nodes[:number]}
            alive = made & {v for later in segment.nodes[number:] for v in later.inputs}
            written = spans.get(node.output, range(0))
            for other in (spans[value] for value in alive - {node.output} if value in spans):
                assert max(written.start, other.start) >= min(written.stop, other.stop)


def test_the_weights_that_each_token_picks_are_not_copied():
    def experts(x, chosen):
        return linear.matmul(x, indexing.gather(weight(x, 4, 40, 24), chosen, 0))

    source = Built(experts, x=["n", 1, 40], chosen=("int64", ["n"]))
    assert len(source.kernels()) == 1
    feeds = source.feeds(n=3)
    program = source.check(feeds | {"chosen": np.array([3, 0, -2])})
    with pytest.raises(ExecutionError, match="index out of range"):
        program.run(feeds | {"chosen": np.array([3, 4, 0])})
