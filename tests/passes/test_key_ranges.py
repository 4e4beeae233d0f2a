import operator

import numpy as np
import pytest
from support.built import Built, assert_close
from support.masks import MASKS, awkward_mask, by_positions, masked

from planish.ir import dims
from planish.ir.evaluator import evaluate
from planish.ir.reductions import Attend, Reduce, anchor_of, reductions_in
from planish.ops.core.elementwise import where
from planish.ops.nn import attention
from planish.passes import key_ranges
from planish.passes.attention import recognise_attention
from planish.passes.simplify import simplify
from planish.rewrite.driver import optimise


@pytest.fixture(autouse=True)
def _scan_short_masks(monkeypatch):
    monkeypatch.setattr(key_ranges, "_FEWEST_KEYS_SCANNED", 0)


def derived(source, feeds, tolerance=1e-6):
    """Check the pass against the evaluator. Return the node of attention, and those of scans."""
    steps = [simplify, recognise_attention, key_ranges.derive_key_ranges]
    graph = optimise(source.build()[0], steps)
    assert_close(evaluate(graph, [*feeds.values()])[0], source.expected(feeds)[0], tolerance)
    [node] = [x for x in graph.nodes if isinstance(anchor_of(x.body), Attend)]
    scans = [x for x in graph.nodes if any(isinstance(r, Reduce) for r in reductions_in(x.body))]
    return node, scans


@pytest.mark.parametrize("name", ["causal", "window", "positions", "strict"])
def test_comparisons_of_positions_are_solved(name):
    source = masked(name, "float32", queries=180, keys=200)
    node, scans = derived(source, source.feeds())
    assert node.body.bounds
    assert not scans
    assert node.body.score is node.body.product * 0.25


@pytest.mark.parametrize(("keys", "is_causal"), [(30, True), (40, False)])
def test_a_causal_range_is_recognised(keys, is_causal):
    source = masked("causal", "float32", queries=30, keys=keys)
    node, _ = derived(source, source.feeds())
    assert node.body.is_causal(dims.axes(node.output.shape)[2]) == is_causal


def test_a_computed_bias_is_not_scanned():
    source = masked("alibi", "float32", queries=30, keys=30, heads=(2, 2))
    node, scans = derived(source, source.feeds())
    assert node.body.bounds
    assert not scans


def test_lengths_are_clipped():
    source = masked("lengths", "float32", queries=1, keys=9, batch=5, lengths=("int64", [5]))
    lengths = np.array([-3, 0, 4, 12, np.iinfo(np.int64).max])
    assert not derived(source, source.feeds() | {"lengths": lengths})[1]


@pytest.mark.parametrize("name", ["strict finite", "chunks"])
def test_other_arithmetic_is_scanned(name):
    """With a finite fill, a query that sees no key attends to them all."""
    source = masked(name, "float32", queries=200, keys=200)
    assert len(derived(source, source.feeds())[1]) == 1


@pytest.mark.parametrize("name", ["fed", "causal fed"])
def test_a_fed_mask_is_scanned(name):
    source = masked(name, "float32", queries=250, keys=300, mask=[250, 300])
    feeds = source.feeds() | {"mask": awkward_mask(250, 300, np.float32)}
    assert len(derived(source, feeds)[1]) == 1


def test_a_fill_that_is_a_tensor_is_scanned():
    def function(q, k, v, seen, fill):
        added = where(seen, q.graph.constant(0, q.dtype), fill)
        masks = [attention.stored_mask(added, attention.score_shape(q, k))]
        return attention.attend(q, k, v, masks).output

    shape = [1, 2, 9, 4]
    source = Built(function, q=shape, k=shape, v=shape, seen=("bool", [9, 9]), fill=[])
    feeds = source.feeds() | {"seen": np.tri(9, dtype=bool), "fill": np.array(-np.inf, "f")}
    assert len(derived(source, feeds)[1]) == 1


@pytest.mark.parametrize("dtype", ["bool", "float32"])
def test_one_scan_finds_the_rows_to_be_zeroed_too(dtype):
    def function(q, k, v, mask):
        masks = [attention.stored_mask(mask, attention.score_shape(q, k))]
        return attention.attend(q, k, v, masks, zero_masked_rows=True).output

    shape = [1, 2, 250, 4]
    source = Built(function, q=shape, k=shape, v=shape, mask=(dtype, [250, 250]))
    mask = awkward_mask(250, 250, np.float32)
    feeds = source.feeds() | {"mask": mask == 0 if dtype == "bool" else mask}
    assert len(derived(source, feeds)[1]) == 1


@pytest.mark.parametrize(("dtype", "hides"), [("bfloat16", True), ("float32", False)])
def test_the_fill_that_pytorch_gives_cudnn_hides_keys_in_16_bits(monkeypatch, dtype, hides):
    monkeypatch.setattr(key_ranges, "_FEWEST_KEYS_SCANNED", 512)
    monkeypatch.setitem(MASKS, "cudnn", lambda q, k: [by_positions(q, k, operator.ge, -65504)])
    source = masked("cudnn", dtype, queries=9, keys=9)
    assert bool(derived(source, source.feeds(), 1e-2)[0].body.bounds) == hides


def test_a_moderate_fill_hides_nothing():
    source = masked("fed", "float32", queries=1, keys=2, head=2, mask=[1, 2])
    arrays = {"q": [200, 0], "k": [0, 0, 200, 0], "v": [1, 1, 2, 2], "mask": [0, -10000]}
    shapes = source.feeds()
    derived(source, {k: np.float32(x).reshape(shapes[k].shape) for k, x in arrays.items()})
