"""Each com.microsoft operator on its own, beside ONNX Runtime's."""

import math

import ml_dtypes
import numpy as np
import pytest
from support.arrays import codes, noise
from support.one_node import OneNode

from planish import PlanishError

f32, i32, u8 = np.float32, np.int32, np.uint8


def microsoft(name, *inputs, **settings):
    return OneNode(f"com.microsoft.{name}", *inputs, **settings)


def case(name, *inputs, **settings):
    return pytest.param(name, inputs, settings, id=name)


X, SKIP, ROW = noise(2, 5, 16), noise(2, 5, 16, seed=1), noise(16)
SCALE, SHIFT = noise(16, seed=1), noise(16, seed=2)
IDS = (codes(u8, 2, 5) % 9).astype(i32)
FLAGS = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
PROJECTION = noise(16, 48) / 4, noise(48)
KEYS, VALUES, HEADS = noise(2, 3, 16), noise(2, 3, 24), noise(2, 4, 3, 4)
COS, SIN = np.cos(noise(20, 8)), np.sin(noise(20, 8))
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702}
WEIGHT, COLUMN_SCALES = codes(np.int8, 16, 48) // 2, abs(noise(48)) / 100


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        case("Gelu", X),
        case("BiasGelu", X, ROW),
        case("FastGelu", X, ROW),
        case("QuickGelu", X, alpha=1.5),
        case("FusedMatMul", X, SKIP, transB=1, alpha=0.25),
        case("FusedMatMul", noise(4, 2, 3), noise(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
        case("FusedGemm", X[0], SKIP[0], noise(5), transB=1, activation="Tanh"),
        case("FusedGemm", X[0], noise(16, 3), activation="LeakyRelu", activation_alpha=0.3),
        case(
            "FusedConv",
            *(noise(1, 2, 5, 5), noise(3, 2, 3, 3), noise(3), noise(1, 3, 3, 3)),
            activation="Clip",
            activation_params=[-1.0, 2.0],
        ),
        case("SkipLayerNormalization", X, SKIP[0], SCALE, SHIFT, ROW, outputs=4),
        case("SkipSimplifiedLayerNormalization", X, SKIP, SCALE, ROW, outputs=4),
        case(
            "EmbedLayerNormalization",
            *(IDS, IDS % 2, noise(9, 16), noise(7, 16), noise(2, 16), SCALE, SHIFT, FLAGS),
            outputs=3,
        ),
        case(
            "EmbedLayerNormalization",
            *(IDS, None, noise(9, 16), noise(9, 16, seed=1), None, SCALE, SHIFT, None, IDS[:1]),
            outputs=2,
        ),
        case("Attention", X, *PROJECTION, i32([5, 2]), num_heads=4),
        case("Attention", X, *PROJECTION, i32([5, 4, 1, 2]), num_heads=4, scale=0.3),
        case("Attention", X, *PROJECTION, FLAGS, None, noise(1, 4, 5, 5), num_heads=4),
        case("Attention", X, *PROJECTION, FLAGS * 0, num_heads=2, mask_filter_value=-3.0),
        case("Attention", X, *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
        case(
            "Attention",
            *(X, *PROJECTION, (noise(2, 5, 8) > -1).astype(i32), noise(2, 2, 4, 3, 4)),
            num_heads=4,
            unidirectional=1,
            outputs=2,
        ),
        case(
            "QAttention",
            *(
                codes(u8, 2, 5, 16),
                WEIGHT,
                noise(48),
                f32(0.01),
                COLUMN_SCALES,
                i32([5, 2]),
                u8(99),
            ),
            num_heads=4,
        ),
        case("MultiHeadAttention", X, KEYS, VALUES, noise(56), i32([3, 1]), num_heads=4),
        case("MultiHeadAttention", X, HEADS, HEADS[::-1], noise(48), FLAGS[:, 1:4], num_heads=4),
        case(
            "MultiHeadAttention",
            *(X, SKIP, SKIP[::-1], None, None, noise(2, 1, 5, 8), HEADS, HEADS[::-1]),
            num_heads=4,
            unidirectional=1,
            outputs=3,
        ),
        case("RotaryEmbedding", X, IDS.astype(np.int64), COS[:, :2], SIN[:, :2], interleaved=1),
        case(
            "RotaryEmbedding",
            *(noise(2, 3, 5, 16), np.int64([4]), COS[:, :4], SIN[:, :4]),
            rotary_embedding_dim=8,
            num_heads=3,
        ),
        *(
            case(
                "MoE",
                *(X, noise(10, 4), noise(4, 32, 16) / 4, noise(4, 32), noise(4, 16, inner) / 4),
                noise(4, 16),
                k=2,
                **settings,
            )
            for inner, settings in [
                (32, {"activation_type": "gelu"}),
                (32, {"activation_type": "silu", "normalize_routing_weights": 1}),
                (16, SWIGLU | {"swiglu_limit": 1.0, "activation_beta": 1.0}),
            ]
        ),
        *(
            case(
                "QMoE",
                *(noise(3, 32), noise(3, 4)),
                *(codes(u8, 4, 64, 16), abs(noise(4, 64, *blocks)) / 30, noise(4, 64)),
                *(codes(u8, 4, 32, 16), abs(noise(4, 32, *blocks)) / 30, *[None] * 4),
                *(codes(u8, 4, rows, 1) for rows in (64, 32) if blocks),
                k=2,
                normalize_routing_weights=1,
                **SWIGLU,
                **({"block_size": 16} if blocks else {}),
            )
            for blocks in [(), (2,)]
        ),
        case("DynamicQuantizeMatMul", X, WEIGHT, COLUMN_SCALES, None, noise(48)),
        case(
            "MatMulIntegerToFloat",
            *(
                codes(u8, 2, 5, 16),
                WEIGHT,
                f32([0.1]),
                COLUMN_SCALES,
                u8([7]),
                WEIGHT[0],
                noise(48),
            ),
        ),
        case(
            "QGemm",
            *(
                codes(u8, 5, 16),
                f32(0.1),
                u8(7),
                WEIGHT.T,
                COLUMN_SCALES,
                WEIGHT[0],
                i32(range(48)),
            ),
            transB=1,
            alpha=0.5,
        ),
        *(
            case(
                "MatMulNBits",
                *(noise(2, 3, 40), codes(u8, 6, 3, 2 * bits), noise(6, 3) / 2**bits, zeros),
                *(None, noise(6)),
                K=40,
                N=6,
                bits=bits,
                block_size=16,
            )
            for bits, zeros in [
                (2, codes(u8, 6, 1)),
                (4, None),
                (4, codes(u8, 6, 2)),
                (4, noise(6, 3)),
                (8, codes(u8, 6, 3)),
            ]
        ),
        case(
            "MatMulNBits",
            *(noise(3, 32), codes(u8, 6, 2, 8), noise(6, 2), None, i32(range(32)) % 2),
            K=32,
            N=6,
            block_size=16,
        ),
        *(
            case(
                "MatMulBnb4",
                *(noise(3, 7), codes(u8, 18), noise(3)),
                K=7,
                N=5,
                block_size=16,
                quant_type=kind,
            )
            for kind in (0, 1)
        ),
        case(
            "GatherBlockQuantized",
            *(codes(u8, 9, 24), IDS - 3, noise(9, 3), codes(u8, 9, 2)),
            block_size=16,
            fed=[1],
        ),
        *(
            case(
                "GatherBlockQuantized",
                *((codes(np.int8, 20, 33) >> 4).astype(ml_dtypes.int4), IDS * 5, noise(20, 3)),
                block_size=16,
                gather_axis=axis,
                fed=[1],
            )
            for axis in (0, 1)
        ),
    ],
)
def test_float_results(name, inputs, settings):
    microsoft(name, *inputs, free=[0, 1], **settings).check(atol=1e-4)


A = codes(u8, 2, 4, 5, 6), f32(0.03), u8(120)
B = codes(u8, 5, 1), f32(0.02), u8(7)
RESULT = f32(0.05), u8(90)


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        case("QLinearAdd", *A, *B, *RESULT),
        case("QLinearMul", *A, *B, *RESULT),
        case("QLinearSigmoid", *A, f32(1 / 256), u8(0)),
        case("QLinearLeakyRelu", *A, *RESULT, alpha=0.2),
        case("QLinearSoftmax", *A, f32(1 / 256), u8(0), axis=2, opset=13),
        case("QLinearConcat", *RESULT, *A, A[0][:, :1], *B[1:], axis=1, fed=[2]),
        case("QLinearWhere", noise(6) > 0, *A, *B, *RESULT, fed=[1]),
        case("QLinearGlobalAveragePool", *A, *RESULT, channels_last=1),
        case("QLinearAveragePool", *A, *RESULT, kernel_shape=[3, 2], pads=[1, 1, 0, 0]),
        case(
            "QLinearConv", *A, codes(u8, 3, 6, 2, 2), f32(1e-3), u8(128), *RESULT, channels_last=1
        ),
        case("QGemm", A[0][0, 0], *A[1:], *B, None, *RESULT, transA=1),
    ],
)
def test_codes_differ_by_at_most_a_rounding(name, inputs, settings):
    microsoft(name, *inputs, **settings).check(atol=1)


def hiding(count, bias):
    return np.tile(np.where(np.arange(4) < count, f32(bias), f32(0)), (2, 1, 4, 1))


@pytest.mark.parametrize(
    ("new", "past", "lengths", "settings"),
    [
        (5, None, [5, 5], {}),
        (5, 0, [5, 5], {"do_rotary": 1, "softcap": 2.0}),
        (1, 6, [7, 4], {"do_rotary": 1, "rotary_interleaved": 1}),
        (1, 12, [7, 4], {"local_window_size": 3}),
        (3, 4, [7], {"do_rotary": 1, "local_window_size": 2, "packed": True}),
        (3, 4, [7], {"smooth_softmax": 1, "scale": 0.1}),
        (4, 0, [4, 4], {"sinks": noise(4), "bias": noise(2, 1, 4, 4)}),
        (4, 0, [4], {"causal": 0}),
        (3, 0, [3], {"do_rotary": 1, "positions": np.int64([[4, 9, 2]])}),
        (4, 0, [4, 4], {"bias": hiding(2, -np.inf)}),
        (4, 0, [4, 4], {"bias": hiding(2, np.finfo(f32).min)}),
        (1, 3, [4, 4], {"do_rotary": 1, "positions": np.int64([[9], [2]])}),
    ],
)
def test_grouped_queries_with_a_cache(new, past, lengths, settings):
    settings, batch = dict(settings), len(lengths)
    parts = [noise(batch, new, 64), noise(batch, new, 32), noise(batch, new, 32, seed=1)]
    if settings.pop("packed", False):
        parts = [np.concatenate(parts, 2), None, None]
    caches = [None if past is None else noise(batch, 2, past, 16, seed=seed) for seed in (0, 1)]
    tables = (COS, SIN) if "do_rotary" in settings else (None, None)
    extras = [settings.pop(name, None) for name in ("positions", "bias", "sinks")]
    inputs = *parts, *caches, i32(lengths) - 1, i32(max(lengths)), *tables, *extras
    heads = {"num_heads": 4, "kv_num_heads": 2}
    node = microsoft("GroupQueryAttention", *inputs, fed=range(7), outputs=3, **heads, **settings)
    node.check()


@pytest.mark.parametrize(("queries", "capacity"), [(1, 5), (3, 8)])
def test_a_layer_with_no_new_keys_shares_a_cache(queries, capacity):
    caches = [noise(1, 1, capacity, 16, seed=seed) for seed in (0, 1)]
    inputs = noise(1, queries, 32), *[noise(1, 0, 16)] * 2, *caches, i32([4]), i32(5), COS, SIN
    settings = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "free": [1]}
    microsoft("GroupQueryAttention", *inputs, fed=range(7), outputs=3, **settings).check()


@pytest.mark.parametrize("queries", [1, 2])
def test_the_last_unidirectional_query_sees_every_key(queries):
    inputs = X[:, :queries], SKIP, SKIP[::-1]
    microsoft("MultiHeadAttention", *inputs, num_heads=4, unidirectional=1).check()


def test_a_unidirectional_query_that_sees_only_padding_gives_zeros():
    inputs = *[X[:, :4]] * 3, None, None, hiding(2, -np.inf)
    [got] = microsoft("MultiHeadAttention", *inputs, num_heads=4, unidirectional=1).run()
    assert not got[:, :2].any()
    np.testing.assert_allclose(got[:, 2], X[:, 2], atol=1e-6)


def test_a_length_past_the_cache_is_an_error():
    inputs = *[noise(1, 1, 8)] * 3, *[noise(1, 1, 2, 8)] * 2, i32([7]), i32(8)
    node = microsoft("GroupQueryAttention", *inputs, fed=range(7), num_heads=1, kv_num_heads=1)
    with pytest.raises(PlanishError, match="out of range"):
        node.run()


def test_an_unsupported_setting_is_named():
    with pytest.raises(PlanishError, match="do_rotary 1 is not supported"):
        microsoft("Attention", X, *PROJECTION, num_heads=4, do_rotary=1).run()


def test_simplified_layer_norm():
    OneNode("SimplifiedLayerNormalization", X, SCALE, epsilon=0.1).check()


def test_a_float16_sum_may_overflow_on_its_way_into_a_norm():
    x = np.float16([[[40000, -40000, 40000, -40000]]])
    [got] = microsoft("SkipLayerNormalization", x, x, np.ones(4, np.float16)).run()
    assert got.ravel().tolist() == [1, -1, 1, -1]


# ONNX Runtime has these on a GPU alone.


def test_packed_heads():
    parts = [x.reshape(2, 5, 4, 4) for x in (X, SKIP, SKIP[::-1])]
    [want] = microsoft("MultiHeadAttention", X, SKIP, SKIP[::-1], num_heads=4).run()
    for inputs in ([np.stack(parts, 3)], [X, np.stack(parts[1:], 3)]):
        [got] = microsoft("MultiHeadAttention", *inputs, num_heads=4).run()
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_group_norm_of_a_sum_with_channels_last():
    x, skip = noise(2, 3, 3, 16), noise(2, 16)
    inputs = x, SCALE, SHIFT, skip, ROW
    got, total = microsoft("SkipGroupNorm", *inputs, groups=4, activation=1, outputs=2).run()
    np.testing.assert_allclose(total, x + skip[:, None, None] + ROW, atol=1e-6)
    groups = total.reshape(2, 9, 4, 4)
    standard = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    want = standard.reshape(x.shape) * SCALE + SHIFT
    np.testing.assert_allclose(got, want / (1 + np.exp(-want)), atol=1e-4)


def test_split_gelu_gates_the_first_half_by_the_second():
    values, gate = np.split(X + ROW, 2, -1)
    [got] = microsoft("BiasSplitGelu", X, ROW).run()
    np.testing.assert_allclose(
        got, values * gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2, atol=1e-5
    )


def test_convolution_with_channels_last():
    x, weight = noise(1, 3, 5, 6), noise(4, 3, 2, 3)
    [want] = OneNode("Conv", x, weight).run()
    [got] = microsoft("NhwcConv", x.transpose(0, 2, 3, 1), weight.transpose(0, 2, 3, 1)).run()
    np.testing.assert_allclose(got, want.transpose(0, 2, 3, 1), atol=1e-5)
