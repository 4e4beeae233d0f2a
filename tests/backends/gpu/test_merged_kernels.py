"""Passes that save a launch, or a pass over memory. Three calls step, capture and replay."""

import ml_dtypes
import numpy as np
import pytest
from support.built import Built, assert_close, weight
from support.kernels import dense

from planish.backends.gpu.passes import residuals
from planish.ir import expr
from planish.ir.graph import FirstPiece
from planish.ir.reductions import reductions_in
from planish.ir.scalar import Op
from planish.ops.core import elementwise, ordering, views
from planish.ops.core.linear import matmul
from planish.ops.nn import normalization, paging
from planish.ops.nn.attention import attend, merge_heads, rotate, split_heads


def runner_of(program):
    [runner] = program._variants[0].runners.values()
    return runner


def joined(gpu, function, **shapes):
    """Return how many kernels a model takes, whose result only a matmul reads, and if any joins."""
    source = Built(lambda **x: dense(function(**x), 16), **shapes)
    runner = runner_of(source.check({}, {}, {}, device=gpu, tolerance=1e-4))
    return len(runner.code.launches), any(isinstance(x, FirstPiece) for x in runner.segment.nodes)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_matmuls_write_into_their_concatenation(gpu, axis):
    def pieces(x, y, z):
        return views.concat([dense(each, 20, seed) for seed, each in enumerate((x, y, z))], axis)

    assert joined(gpu, pieces, x=[2, 5, 16], y=[2, 5, 24], z=[2, 5, 8]) == (4, True)


def test_attention_writes_beside_a_matmul(gpu):
    def pieces(x):
        heads = split_heads(x, 2)
        return views.concat([merge_heads(attend(heads, heads, heads).output), dense(x, 48)], 2)

    _, is_in_place = joined(gpu, pieces, x=[1, 20, 32])
    assert is_in_place


@pytest.mark.parametrize(("width", "is_in_place"), [(40, True), (8, False)])
def test_a_piece_that_no_matmul_makes_is_copied_if_it_is_the_smaller(gpu, width, is_in_place):
    found = joined(gpu, lambda x: views.concat([x, dense(x, width)], 1), x=[6, 16])
    assert found == (3, is_in_place)


def test_a_piece_that_is_read_twice_is_stored(gpu):
    assert joined(gpu, lambda x: views.concat([y := dense(x, 8), y], 1), x=[6, 16]) == (3, False)


def test_a_split_that_is_joined_again_is_no_kernel(gpu):
    found = joined(gpu, lambda x: views.concat(views.split(x, 0, [2, 4]), 0), x=[6, 16])
    assert found == (1, False)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_a_gated_residual_goes_to_the_norm_after_a_large_matmul(gpu, monkeypatch, dtype):
    def block(x, gate):
        total = elementwise.apply(Op.add, x, elementwise.apply(Op.mul, gate, dense(x, 32)))
        return total, normalization.layer_norm(total, [2], None, None, 1e-5)[0]

    monkeypatch.setattr(residuals, "_LEAST_DETACHED", 0)
    source = Built(block, x=(dtype, [2, 9, 32]), gate=(dtype, [2, 1, 32]))
    matmul, norm = runner_of(source.check(device=gpu, tolerance=2e-2)).code.launches
    assert "gate" not in [x.name for x in matmul.values]
    assert "gate" in [x.name for x in norm.values]


@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize("donates", [False, True])
def test_the_rotation_of_q_writes_both_caches(gpu, new, donates):
    def step(x, angles, pages, positions, keys, values):
        q, k, v = views.split(split_heads(x, 8), 1, [4, 2, 2])
        q = rotate(q, angles, angles)
        keys = paging.write_pages(keys, rotate(k, angles, angles), pages, positions)
        return q, keys, paging.write_pages(values, v, pages, positions)

    caches = dict.fromkeys(["keys", "values"], ("float32", ["pool", 2, 4, 16]))
    places = {"pages": ("int32", ["rows", 2]), "positions": ("int64", ["rows", "new"])}
    source = Built(step, x=["rows", "new", 128], angles=["rows", "new", 8], **places, **caches)
    program = source.program(gpu)
    for seed in range(3):
        feeds = source.feeds(seed, rows=2, new=new, pool=5)
        feeds |= {"pages": np.int32([[3, 1], [0, 4]]), "positions": np.arange(new) + np.c_[[2, 5]]}
        want = source.expected(feeds)
        feeds = {name: gpu.upload(x) for name, x in feeds.items()}
        results = program.run(feeds, donate=caches if donates else ())
        for got, expected in zip(results.values(), want, strict=True):
            assert_close(gpu.download(got), expected, 1e-5)
    *_, shape = runner_of(program).shapes.values()
    assert sum(bool(choice.steps) for choice in shape.choices) == (1 if donates else 3)


def test_a_write_waits_for_the_kernel_that_reads_the_old_cache(gpu):
    def step(new, pages, positions, cache):
        old = elementwise.apply(Op.neg, cache)
        return old, paging.write_pages(cache, new, pages, positions)

    places = {"pages": ("int32", [2, 1]), "positions": ("int64", [2, 4])}
    source = Built(step, new=[2, 2, 4, 16], **places, cache=[2, 2, 4, 16])
    feeds = source.feeds() | {"pages": np.int32([[1], [0]]), "positions": np.int64([range(4)] * 2)}
    want = source.expected(feeds)
    results = source.program(gpu).run({k: gpu.upload(x) for k, x in feeds.items()}, ["cache"])
    for got, expected in zip(results.values(), want, strict=True):
        assert_close(gpu.download(got), expected, 0)


@pytest.mark.parametrize("first", [0, 1])
def test_every_other_element_is_read_in_pairs(gpu, first):
    def interleaved(x):
        def element(row, column):
            is_wanted = expr.equal((column + first) % 2, 0)
            return expr.branch(is_wanted, x[row, (column - first) // 2 * 2 + 1 - first], 7)

        return x.graph.map(x.shape, x.dtype, element)

    [launch] = runner_of(Built(interleaved, x=[4, 64]).check(device=gpu)).code.launches
    assert "tl.split" in launch.kernel.candidates[0].routines[0].source.text


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_argmax_over_a_vocabulary_is_shared_among_programs(request, device):
    source = Built(lambda x: ordering.arg_extreme(Op.max, x, 1), x=[2, 20001])
    feeds = [source.feeds(seed) for seed in range(2)]
    feeds[1]["x"][0, -1], feeds[1]["x"][1, 9000] = 3, np.nan
    program = source.check(
        *feeds, device="cpu" if device == "cpu" else request.getfixturevalue("gpu")
    )
    if device == "gpu":
        nodes = runner_of(program).segment.nodes
        assert max(x.extent for node in nodes for x in reductions_in(node.body)) == 4096
        assert not any(x.body.loops for node in nodes for x in reductions_in(node.body))


def test_siblings_take_in_biases_that_follow_a_reshape(gpu):
    def projected(x):
        def linear(seed):
            y = views.reshape(
                matmul(views.reshape(x, [40, 32]), weight(x, 32, 32, seed=seed)), x.shape
            )
            return split_heads(elementwise.apply(Op.add, y, weight(x, 32, seed=seed)), 2)

        return attend(linear(1), linear(2), linear(3)).output

    program = Built(projected, x=("float16", [2, 20, 32])).check(device=gpu, tolerance=2e-2)
    projection, attention = runner_of(program).segment.nodes
    assert attention.inputs == (projection.output,)
