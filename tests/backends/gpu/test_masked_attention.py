"""Flash attention that skips masked blocks, and flash-decoding."""

import numpy as np
import pytest
from support.built import assert_close
from support.masks import awkward_mask, masked

from planish.backends.gpu.schedules import attention
from planish.passes import key_ranges

TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 4e-2}


@pytest.fixture(autouse=True)
def _treat_short_ranges_as_long(monkeypatch):
    monkeypatch.setattr(key_ranges, "_FEWEST_KEYS_SCANNED", 0)
    monkeypatch.setattr(attention, "_FEWEST_KEYS_SPLIT", 256)


@pytest.mark.parametrize(
    ("name", "dtype", "head"),
    [
        ("causal", "float16", 64),
        ("causal", "float32", 64),
        ("window", "bfloat16", 80),
        ("alibi", "float16", 16),
        ("positions", "bfloat16", 128),
        ("strict", "float32", 8),
        ("strict finite", "bfloat16", 32),
        ("chunks", "float16", 96),
    ],
)
def test_masks_of_positions(gpu, name, dtype, head):
    source = masked(name, dtype, queries=530, keys=530, head=head)
    source.check(device=gpu, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize(("name", "dtype"), [("fed", "float16"), ("causal fed", "bfloat16")])
def test_fed_masks(check_every_candidate, name, dtype):
    source = masked(name, dtype, queries=200, keys=530, heads=(2, 1), mask=(dtype, [200, 530]))
    feeds = source.feeds() | {"mask": awkward_mask(200, 530, np.dtype(dtype))}
    assert check_every_candidate(source, feeds, tolerance=TOLERANCES[dtype]) > 1


@pytest.mark.parametrize("name", ["causal", "chunks"])
def test_a_decoder_of_any_size(gpu, name):
    source = masked(name, queries="q", keys="k", heads=(6, 2))
    sizes = [(1, 700), (1, 5), (3, 300), (70, 330), (0, 4), (2, 0)]
    source.check(*({"q": q, "k": k} for q, k in sizes), device=gpu, tolerance=4e-3)


@pytest.mark.parametrize(("dtype", "head"), [("bfloat16", 64), ("float16", 80), ("float32", 64)])
def test_decoding_reads_a_cache_only_up_to_its_length(gpu, dtype, head):
    shapes = {"queries": 1, "keys": 600, "heads": (4, 1), "head": head, "batch": 2}
    source = masked("lengths", dtype, lengths=("int64", [2]), **shapes)
    program = source.program(gpu)
    for lengths in ([1, 600], [333, 0], [128, 77]):
        feeds = source.feeds() | {"lengths": np.array(lengths)}
        [want] = source.expected(feeds)
        for item, length in enumerate(lengths):
            feeds["k"][item, :, length:] = feeds["v"][item, :, length:] = np.nan
        assert_close(program.run(feeds)["y0"], want, TOLERANCES[dtype])


def test_a_fed_mask_skips_the_blocks_that_it_hides(gpu):
    source = masked("fed", queries=130, keys=600, mask=("bool", [1, 600]))
    feeds = source.feeds() | {"mask": (abs(np.arange(600) - 300) < 140)[None]}
    [want] = source.expected(feeds)
    feeds["v"][:, :, :128] = feeds["v"][:, :, 512:] = np.nan
    assert_close(source.program(gpu).run(feeds)["y0"], want, TOLERANCES["float16"])


@pytest.mark.parametrize(
    ("name", "dtype", "length", "batch"),
    [
        ("window", "bfloat16", 320, 2),
        ("causal", "float16", 300, 1),
        ("strict finite", "float16", 320, 1),
        ("causal fed", "float16", 320, 1),
    ],
)
def test_one_loop_that_branches_at_the_edges(gpu, monkeypatch, name, dtype, length, batch):
    def last_only(job, anchor):
        chosen = candidates(job, anchor)[-1]
        texts.append(chosen.routines[0].source.text)
        return [chosen]

    candidates, texts = attention.candidates, []
    monkeypatch.setattr(attention, "candidates", last_only)
    monkeypatch.setattr(attention, "_split", lambda *_, **__: [])
    monkeypatch.setattr(attention, "_FEWEST_KEYS_BY_TMA", 0)
    monkeypatch.setattr(attention, "_TMA", attention._TMA[:1])
    fed = {"mask": (dtype, [length, length])} if "fed" in name else {}
    sizes = {"queries": length, "keys": length, "heads": (2, 1), "head": 64, "batch": batch}
    source = masked(name, dtype, **sizes, **fed)
    feeds = source.feeds() | {key: awkward_mask(length, length, np.dtype(dtype)) for key in fed}
    source.check(feeds, device=gpu, tolerance=TOLERANCES[dtype])
    assert [text.count("    if ") for text in texts] == [1]


@pytest.mark.parametrize("size", [1, 300, 20_000])
def test_huge_scores_do_not_overflow_their_weights(gpu, size):
    source = masked("causal", "float16", queries=70, keys=70, head=80)
    feeds = source.feeds()
    feeds["q"], feeds["k"] = feeds["q"] * size, feeds["k"] * size
    [got] = source.program(gpu).run(feeds).values()
    q, k, v = (feeds[name].astype(float) for name in "qkv")
    scores = np.where(np.tri(70, dtype=bool), q @ k.swapaxes(2, 3) / 80**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = weights / weights.sum(-1, keepdims=True) @ v
    assert np.isfinite(got).all()
    assert np.mean(abs(got - want) < 1e-2) > 0.99  # Rounding may break a tie.
