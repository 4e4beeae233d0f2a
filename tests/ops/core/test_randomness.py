import numpy as np
import pytest
from support.one_node import OneNode
from support.onnx_text import parse

import planish

COUNT = 40_000


def test_uniform_numbers_fill_their_range_evenly():
    [x] = OneNode("RandomUniform", shape=[COUNT], low=-1.0, high=3.0, seed=1.0).run()
    assert x.min() >= -1
    assert x.max() < 3
    np.testing.assert_allclose(np.histogram(x, 10, (-1, 3))[0], COUNT / 10, rtol=0.06)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal_numbers_have_the_right_quantiles(dtype):
    like = np.zeros((2, COUNT // 2), dtype)
    [x] = OneNode("RandomNormalLike", like, mean=2.0, scale=3.0, seed=2.0, free=[1]).run()
    assert (x.dtype, x.shape) == (dtype, like.shape)
    quantiles = np.quantile(x.astype(float), [0.02275, 0.15866, 0.5, 0.84134, 0.97725])
    np.testing.assert_allclose(quantiles, [-4, -1, 2, 5, 8], atol=0.15)


def test_chances():
    chances = np.float32([0, 0.3, 1])
    [x] = OneNode("Bernoulli", np.tile(chances, (COUNT, 1)), seed=3.0).run()
    np.testing.assert_allclose(x.mean(0), chances, rtol=0.03)
    logits = np.float32([[-np.inf, 1000, 1000 + np.log(3), -np.inf]])
    [drawn] = OneNode("Multinomial", logits, sample_size=COUNT, seed=4.0).run()
    np.testing.assert_allclose(np.bincount(drawn[0], minlength=4) / COUNT, [0, 0.25, 0.75, 0], 0.04)


def test_dropout_in_training_keeps_the_mean():
    inputs = np.full(COUNT, 3, np.float32), np.float32(0.25), np.bool_(True)
    y, kept = OneNode("Dropout", *inputs, fed=range(3), outputs=2).run()
    np.testing.assert_allclose(y, kept * 4.0, rtol=1e-6)
    assert abs(kept.mean() - 0.75) < 0.02


@pytest.mark.parametrize("seed", ["", ", seed = 5.0"])
def test_each_trip_differs_and_only_a_seed_makes_calls_agree(seed):
    program = planish.compile(
        parse(f"""
        main (int64 trips) => (float[n, 8] all) {{
            all = Loop(trips, "") <body = trip (int64 i, bool on) => (bool on, float[8] x) {{
                x = RandomUniform <shape = [8] {seed}> ()
            }}>
        }}""")
    )
    first, second = (program.run({"trips": np.array(3)})["all"] for _ in range(2))
    assert len(np.unique(first, axis=0)) == 3
    assert np.array_equal(first, second) == bool(seed)


def test_two_nodes_with_no_seed_are_not_merged():
    model = parse("""
        main () => (float[8] a, float[8] b) {
            a = RandomNormal <shape = [8]> ()
            b = RandomNormal <shape = [8]> ()
        }""")
    assert not np.array_equal(*planish.compile(model).run({}).values())
