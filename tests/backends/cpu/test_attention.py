from functools import partial
from itertools import cycle

import numpy as np
import pytest
from support.attention import attention
from support.built import Built, assert_close
from support.masks import MASKS, awkward_mask, masked

from planish.backends.cpu import schedules
from planish.ir import expr
from planish.ir.reductions import Zeroed
from planish.jit.devices import open_device
from planish.ops.core import linear, reduction, views
from planish.ops.core.scatter import scatter
from planish.ops.nn.attention import attend

LOWEST = np.finfo(np.float32).min


def check_on_any_threads(source, feeds, want):
    results = [source.program(open_device("cpu", n)).run(feeds)["y0"] for n in (1, 2, 5, 13)]
    assert_close(results[0], want, 1e-5)
    np.testing.assert_array_equal(results[1:], results[:-1])


def masked_attention(depth=16, width=16, zeroed=Zeroed.none):
    return Built(
        partial(attention, zeroed=zeroed),
        q=["b", "m", 2, depth],
        k=["b", "n", 2, depth],
        v=["b", "n", 2, width],
        mask=["b", 1, "m", "n"],
    )


@pytest.mark.parametrize(("depth", "width"), [(8, 8), (64, 64), (5, 43), (200, 3)])
def test_awkward_lengths(depth, width):
    lengths = [(1, 1), (7, 65), (33, 8), (300, 197), (5, 0), (0, 5), (1, 1100), (4, 17), (2, 0)]
    masked_attention(depth, width).check(*({"b": 2, "m": m, "n": n} for m, n in lengths))


@pytest.mark.parametrize("fill", [LOWEST, -1e4, -np.inf])
@pytest.mark.parametrize("zeroed", Zeroed)
def test_masks_give_what_the_graph_gives(fill, zeroed):
    source = masked_attention(zeroed=zeroed)
    feeds = source.feeds(b=3, m=200, n=200)
    feeds["mask"][0, 0] = np.triu(np.full((200, 200), fill), 1)
    feeds["mask"][1, 0, :, :150] = fill
    feeds["mask"][1, 0, 17] = feeds["mask"][2] = fill
    source.check(feeds, tolerance=1e-3 if fill == -1e4 else 1e-5)


@pytest.mark.parametrize(
    ("name", "poison"), [("k", np.nan), ("v", np.nan), ("v", np.inf), ("q", np.nan)]
)
def test_a_nan_under_a_mask_still_shows(name, poison):
    source = masked_attention()
    feeds = source.feeds(b=2, m=200, n=200)
    feeds["mask"][..., 64:] = LOWEST
    feeds[name][1, 150, 1, 3] = poison
    assert np.isnan(source.expected(feeds)[0]).any()
    source.check(feeds)


@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_a_score_that_outweighs_its_mask_counts(scale):
    def function(q, k, v):
        dots = linear.matmul(q, views.transpose(k, [1, 0]))

        def score(i, j):
            return dots[i, j] * scale + expr.select(
                expr.at_most(j, i), expr.const(0, q.dtype), -4096
            )

        return linear.matmul(reduction.softmax(q.graph.map(dots.shape, q.dtype, score), [-1]), v)

    source = Built(function, q=["n", 16], k=["n", 16], v=["n", 16])
    assert len(source.kernels()) == 1
    feeds = source.feeds(n=200)
    feeds["k"][150] *= 8192
    source.check(feeds)


def test_weights_that_count_as_zero_still_meet_an_infinite_value():
    source = masked_attention(zeroed=Zeroed.every_nan)
    feeds = source.feeds(b=1, m=5, n=9)
    feeds["mask"][0, 0, 2] = -np.inf
    feeds["v"][0, 4, 1, 3] = np.inf
    assert np.isnan(source.expected(feeds)[0][0, 1, 2, 3])
    source.check(feeds)


def test_large_scores_do_not_overflow():
    source = masked_attention()
    feeds = source.feeds(b=1, m=40, n=300)
    feeds["q"] *= 4096
    source.check(feeds)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
@pytest.mark.parametrize("zeroed", Zeroed)
def test_a_few_queries_with_masks_and_poison(fill, zeroed):
    source = masked_attention(zeroed=zeroed)
    feeds = source.feeds(b=6, m=2, n=700)
    feeds["mask"][0, 0, 0] = feeds["mask"][1:, ..., :600] = feeds["mask"][5] = fill
    feeds["q"][1] *= 4096
    feeds["k"][2, 9, 1, 3] = feeds["v"][3, 9, 1, 3] = np.nan
    feeds["v"][4:, 9, 1, 3] = np.inf
    source.check(feeds)


@pytest.mark.parametrize("width", [1, 16])
def test_one_fixed_query_is_one_kernel(width):
    source = Built(attention, q=[1, 1, 2, 16], k=[1, "n", 2, 16], v=[1, "n", 2, width])
    assert len(source.kernels()) == 1
    source.check({"n": 37})


def cached_attention(name, **others):
    """Six heads share two of a cache, whose first slot each call writes."""

    def function(q, k, v, new, **fed):
        k, v = (scatter(x, new, lambda *index: [*map(expr.position, index)]) for x in (k, v))
        return attend(q, k, v, MASKS[name](q, k, **fed)).output, k, v

    cache = ["b", 2, "n", 24]
    return Built(function, q=["b", 6, "m", 24], k=cache, v=cache, new=["b", 2, 1, 24], **others)


@pytest.mark.parametrize("name", ["window", "alibi", "strict", "strict finite"])
def test_a_cache_under_each_kind_of_mask(name):
    lengths = [(1, 1), (3, 300), (170, 170), (40, 400)]
    cached_attention(name).check(*({"b": 2, "m": m, "n": n} for m, n in lengths))


@pytest.mark.parametrize("queries", [6, 70])
def test_a_cache_under_a_fed_mask(queries):
    source = cached_attention("fed", mask=["m", "n"])
    feeds = source.feeds(b=1, m=queries, n=600) | {"mask": awkward_mask(queries, 600, np.float32)}
    few = feeds | {"q": feeds["q"][:, :, :4], "mask": feeds["mask"][:4]}
    source.check(feeds, few)


@pytest.mark.parametrize("queries", [1, 40])
def test_the_unused_slots_of_a_cache_are_not_read(queries):
    source = cached_attention("lengths", lengths=("int64", ["b"]))
    feeds = source.feeds(b=3, m=queries, n=500) | {"lengths": np.array([1, 129, 320])}
    want = source.expected(feeds)[0]
    feeds["k"][:, :, 320:] = feeds["v"][:, :, 320:] = np.nan
    check_on_any_threads(source, feeds, want)


@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize("zeroed", Zeroed)
def test_keys_in_parts_with_masks_and_poison(queries, zeroed):
    source = masked_attention(zeroed=zeroed)
    feeds = source.feeds(b=3, m=queries, n=1100)
    mask = feeds["mask"][:, 0]
    mask[0, 0], mask[1, :, :600], mask[1, :, 700:], mask[2] = -np.inf, -np.inf, LOWEST, LOWEST
    feeds["q"][1, :, 0] *= 4096
    feeds["v"][1, 9, 1, 3], feeds["v"][2, 900, 1, 5], feeds["k"][2, 500, 0, 0] = (
        np.inf,
        np.inf,
        np.nan,
    )
    check_on_any_threads(source, feeds, source.expected(feeds)[0])


@pytest.mark.parametrize("queries", [1, 4, 9])
def test_a_cache_in_parts_of_which_few_are_in_range(queries):
    source = cached_attention("fed", mask=["m", "n"])
    feeds = source.feeds(b=2, m=queries, n=2100)
    for row, (first, stop) in zip(
        feeds["mask"], cycle([(700, 1500), (0, 0), (2090, 2100), (0, 9)])
    ):
        row[:first] = row[stop:] = -np.inf
    check_on_any_threads(source, feeds, source.expected(feeds)[0])


@pytest.mark.parametrize("heads", [2, 8])
def test_the_widest_heads_in_parts(device, heads):
    source = masked("causal", "float32", queries=1, keys=600, heads=(heads, 1), head=512)
    source.check(device=device)


@pytest.mark.parametrize(
    ("heads", "keys", "threads", "is_split"),
    [
        ((1, 1), 4096, 2, True),
        ((32, 1), 4096, 2, True),
        ((32, 8), 4096, 64, True),
        ((32, 8), 4096, 8, False),
        ((32, 8), 400, 64, False),
        ((1, 1), 4096, 1, False),
    ],
)
def test_threads_share_keys_only_if_they_are_many_and_heads_few(
    monkeypatch, heads, keys, threads, is_split
):
    works, usual = [], schedules.alternatives

    def recorded(*arguments):
        made = usual(*arguments)
        works[:] = [x.work for x in made]
        return made

    monkeypatch.setattr(schedules, "alternatives", recorded)
    masked("causal", "float32", queries=1, keys=keys, heads=heads).check()
    tasks = [x.partition(int, threads).tasks for x in works]
    assert tasks[0] >= min(threads, 2)
    assert any(tasks[1:]) == is_split
