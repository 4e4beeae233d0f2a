import numpy as np
import pytest
from support.onnx_text import parse, read

import planish
from planish.data.feeds.generation import make_inputs
from planish.errors import InputError

TEXT_MODEL = """g (int64[b, s] a, int64[b, s] m, int64[b, s] t) => (float[b, s, 1] y) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    shape = Shape(a)
    length = Gather(shape, one)
    places = Range(zero, length, one)
    w = Gather(words, a)
    k = Gather(types, t)
    p = Gather(positions, places)
    sum = Sum(w, k, p)
    axes = Constant <value_ints = [2]> ()
    column = Unsqueeze(m, axes)
    keep = Cast <to = 1> (column)
    y = Mul(sum, keep)
}"""


def made(text, asked=(), seed=0, **shapes):
    """Make up inputs for a model with weights of these shapes, and prove that it runs on them."""
    model = parse(text, **{name: np.ones(shape, "f") for name, shape in shapes.items()})
    feeds = make_inputs(read(model), dict(asked), 2, seed)
    results = planish.compile(model).run(feeds)
    assert all(np.isfinite(x).all() for x in results.values())
    return feeds


def text_inputs(asked=(), seed=0, longest=512):
    return made(TEXT_MODEL, asked, seed, words=(1000, 1), types=(2, 1), positions=(longest, 1))


def test_ids_span_the_vocabulary_and_masks_are_real():
    feeds = text_inputs()
    assert feeds["a"].shape == (2, 128)
    assert 0 <= feeds["a"].min() < 100 and 900 < feeds["a"].max() < 1000
    assert set(feeds["t"].flat) == {0, 1}
    whole, padded = feeds["m"].tolist()
    assert whole == [1] * 128
    assert padded == sorted(padded, reverse=True) and set(padded) == {0, 1}


def test_dimensions_called_by_a_question_mark_are_not_one():
    text = 'g (float["?", 3, "?", "?"] x) => (float[a, b, c, d] y) { y = Neg(x) }'
    assert made(text)["x"].shape == (2, 3, 224, 224)
    assert made(text, {"x": (1, 3, 5, 7)})["x"].shape == (1, 3, 5, 7)


def test_the_seed_decides():
    first, again, other = (text_inputs(seed=seed)["a"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_a_sequence_fits_the_table_of_positions():
    assert text_inputs(longest=20)["a"].shape == (2, 16)


@pytest.mark.parametrize("asked", [{"a": (3, 5)}, {"b": (3,), "s": (5,)}])
def test_a_shape_that_is_asked_for_holds_for_all_inputs(asked):
    assert {x.shape for x in text_inputs(asked).values()} == {(3, 5)}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"z": (1,)}, r"names 'z'.*\['a', 'm', 't'\].*\['b', 's'\]"),
        ({"a": (1, 2, 3)}, r"cannot be \[1, 2, 3\]"),
        ({"a": (1, 2), "s": (3,)}, "'s' both 2 and 3"),
        ({"s": (600,)}, "cannot make up valid inputs.*out of range"),
    ],
)
def test_a_shape_that_cannot_be_is_an_error(asked, message):
    with pytest.raises(InputError, match=message):
        text_inputs(asked)


def test_sizes_are_found_that_the_weights_require():
    text = """g (float[n, c, h, w] x) => (float[n, 2] y) {
        z = Conv(x, kernel)
        flat = Flatten(z)
        y = MatMul(flat, matrix)
    }"""
    feeds = made(text, kernel=(4, 5, 3, 3), matrix=(4 * 26 * 26, 2))
    assert feeds["x"].shape == (2, 5, 28, 28)


def test_an_index_that_is_shifted_stays_in_range():
    text = """g (int64[500] i) => (float[500] y) {
        shift = Constant <value_int = 7> ()
        j = Add(i, shift)
        y = Gather(table, j)
    }"""
    assert made(text, table=(20,))["i"].max() > 0


def test_a_decoders_mask_covers_the_past_and_the_present():
    text = """g (float[b, past_length] p, float[b, length] x, float[b, total_length] mask)
        => (float[b, ?] y) { all = Concat <axis = 1> (p, x) y = Mul(all, mask) }"""
    assert made(text)["mask"].shape == (2, 256)


def test_logarithms_and_divisions_get_what_they_can_take():
    text = """g (float[99] x, int32[99] i) => (float[99] y, int32[99] j) {
        y = Log(x)
        j = Div(i, i)
    }"""
    assert made(text)["x"].min() > 0


def test_lengths_measure_their_data_and_rates_and_factors_are_usual():
    feeds = made("""g (float[b, 80, t] mel, int64[b] mel_lengths, int64 sr, float[1] speed) => (y) {
        y = Div(mel, speed)
    }""")
    assert feeds["mel_lengths"][0] == feeds["mel"].shape[2] > feeds["mel_lengths"][1] > 0
    assert (feeds["sr"], feeds["speed"]) == (16_000, 1)


def test_what_scales_noise_is_zero_so_that_engines_can_agree():
    feeds = made("""g (float[n] x, float[2] scales) => (y) <int64 first = {0}, int64 last = {1}> {
        noise = RandomNormalLike(x)
        level = Gather(scales, first)  gain = Gather(scales, last)
        scaled = Mul(noise, level)  sum = Add(x, scaled)  y = Mul(sum, gain)
    }""")
    assert feeds["scales"].tolist() == [0, 1]


def test_sizes_suit_the_branch_that_is_taken():
    text = """g (float[b, n] audio, int64 sr) => (y) <int64 wide = {16000}, int64[1] one = {1}> {
        is_wide = Equal(sr, wide)
        frames = Unsqueeze(audio, one)
        y = If(is_wide) <
            then_branch = a () => (p) { p = Conv(frames, w) },
            else_branch = b () => (q) { q = Neg(frames) }
        >
    }"""
    assert made(text, w=(1, 1, 256))["audio"].shape == (2, 512)
