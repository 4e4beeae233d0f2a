"""The com.microsoft operators of model builders and converters, beside ONNX Runtime's."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.arrays import assert_same, noise
from support.one_node import OneNode
from support.onnx_text import parse
from support.peer import check_against_onnxruntime, peer

import planish

i32 = np.int32
COS, SIN = np.cos(noise(64, 8)), np.sin(noise(64, 8))
POSITIONS = np.arange(30).reshape(3, 2, 5)
X, TAPS = noise(2, 5, 16), noise(16, 1, 3)


def microsoft(name, *inputs, **settings):
    return OneNode(f"com.microsoft.{name}", *inputs, **settings)


def case(name, *inputs, **settings):
    return pytest.param(name, inputs, settings, id=name)


def tokens(*shape):
    return [noise(*shape, seed=seed) / 3 for seed in range(3)]


def linear(steps, query_heads, key_heads, decays, rates, state, **settings):
    """There are four heads of values. Keys have 8 features, and values 6."""
    query, key = tokens(2, steps, query_heads * 8)[0], tokens(2, steps, key_heads * 8)[1]
    decay = -abs(noise(2, steps, decays)) if decays else None
    rate = abs(noise(2, steps, rates)) / 3 if rates else None
    inputs = query, key, noise(2, steps, 24), state, decay, rate
    heads = {"q_num_heads": query_heads, "kv_num_heads": 4}
    return case("LinearAttention", *inputs, outputs=2, fed=range(6), **heads, **settings)


@pytest.mark.parametrize(
    ("name", "inputs", "settings"),
    [
        case("Trilu", X, np.int64(1), upper=0),
        case("Inverse", noise(2, 5, 5)),
        case("UnfoldTensor", X, size=3, dim=1, step=2),
        case("CDist", X[0], noise(7, 16, seed=1), metric="euclidean"),
        case("CDist", np.float64(X[0]), np.float64(X[1])),
        case("MurmurHash3", i32([0, -3, 7]), seed=42),
        case("MurmurHash3", np.float64([0, -3, 7]), positive=0, seed=-1),
        case("MurmurHash3", np.array(["", "abc", "déjà vu"], object), positive=0),
        case("GatedAdd", X, X[::-1], noise(2, 5, 1)),
        case("GatedRMSNorm", X, noise(4), X[::-1]),
        case("GatedRMSNorm", X, noise(16), X[::-1], activation="sigmoid", epsilon=0.1),
        case("LinearAttentionGate", X, noise(16), noise(16, seed=1), X[::-1], outputs=2),
        case(
            "MRotaryEmbedding",
            X,
            POSITIONS,
            COS,
            SIN,
            mrope_section=[2, 3, 3],
            scale=0.5,
            num_heads=1,
        ),
        case(
            "MRotaryEmbedding",
            *(noise(2, 3, 5, 20), POSITIONS, COS, SIN),
            mrope_section=[5, 2, 1],
            mrope_layout=1,
            interleaved=1,
            num_heads=3,
            rotary_embedding_dim=16,
        ),
        case("CausalConvWithState", X.mT, TAPS, noise(16), activation="silu", outputs=2),
        case(
            "CausalConvWithState",
            *(X.reshape(2, 5, 4, 4), TAPS, None, noise(2, 4, 4, 4)),
            channels_last=1,
            dilation=2,
            outputs=2,
        ),
        case(
            "VarlenCausalConvWithState",
            *(noise(9, 16), TAPS, i32([0, 1, 7, 9]), noise(16), noise(3, 16, 4), i32([2, 9, 1])),
            activation="silu",
            dilation=2,
            state_update_capacity=3,
            outputs=3,
            fed=[0, 2, 4],
        ),
        linear(5, 4, 4, 4, 4, noise(2, 4, 8, 6)),
        linear(1, 8, 4, 32, 1, noise(2, 4, 8, 6), scale=0.5, free=[1]),
        linear(5, 2, 2, 4, 0, None, update_rule="gated"),
        linear(5, 4, 4, 0, 4, None, update_rule="delta"),
        case(
            "GatedDeltaNet",
            *(*tokens(9, 2, 8)[:2], noise(9, 4, 6), i32([0, 1, 7, 9]), noise(9, 4), noise(9, 4)),
            *(noise(3, 4, 6, 8), noise(4), noise(4, seed=1)),
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
            outputs=2,
            fed=range(7),
        ),
        case(
            "GatedDeltaNet",
            *(noise(2, 3, 56) / 3, None, None, None, noise(2, 3, 4, 8), abs(noise(2, 3, 4)) / 3),
            *(noise(2, 4, 6, 8), noise(4), noise(32)),
            gate_activation="kda",
            outputs=2,
        ),
        case(
            "GatedDeltaNet",
            *(*tokens(6, 2, 8), None, None, None, noise(2, 2, 8, 8)),
            update_rule="linear",
        ),
        case(
            "GatedDeltaNet",
            *(noise(1, 1, 1, 8) / 2000, noise(1, 1, 1, 8) / 2000, noise(1, 1, 1, 8)),
            update_rule="linear",
            qk_l2_norm=1,
        ),
    ],
)
def test_results(name, inputs, settings):
    microsoft(name, *inputs, **settings).check(atol=1e-4)


@pytest.mark.parametrize("steps", [2, 5])
def test_a_window_of_states_holds_those_of_shorter_runs(steps):
    """ONNX Runtime keeps such a window on a GPU alone."""
    state, history, (query, key, value) = noise(3, 2, 2, 8, 8), noise(3, 2, 16, 2), tokens(2, 5, 16)

    def states(count, kept, **window):
        heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
        inputs = query[:, :count], key[:, :count], value[:, :count], state[kept]
        attention = microsoft("LinearAttention", *inputs, outputs=2, **heads, **window)
        inputs = X[:, :count].mT, TAPS, None, history[kept]
        conv = microsoft("CausalConvWithState", *inputs, outputs=2, **window)
        return attention.run()[1], conv.run()[1]

    windows = states(steps, slice(None), state_window=3)
    for slot, count in enumerate(range(steps - 2, steps + 1)):
        wanted = states(count, -1) if count else [0 * x[slot] for x in windows]
        assert_same([x[slot] for x in windows], wanted, 1e-5)


def test_offsets_that_do_not_cover_the_tokens_are_an_error():
    inputs = noise(9, 16), TAPS, i32([0, 7, 5, 9]), None, noise(3, 16, 2)
    with pytest.raises(planish.PlanishError, match="offsets must rise from 0 to 9"):
        microsoft("VarlenCausalConvWithState", *inputs, fed=[0, 2]).run()


def test_a_sliding_cache():
    def node(new, total, caches):
        inputs = noise(1, new, 32, seed=total), *tokens(1, new, 16)[:2], *caches
        inputs += i32([total - 1]), i32(total), COS, SIN, None, noise(1, 1, new, total)
        settings = {"local_window_size": 3, "sliding_window_cache": 1, "do_rotary": 1}
        settings |= {"num_heads": 2, "kv_num_heads": 1, "fed": [*range(7), 10], "free": [1, 2, 3]}
        return microsoft("GroupQueryAttention", *inputs, outputs=3, **settings)

    ours = theirs = [np.zeros((1, 1, 5, 16), np.float32)] * 2
    program, total = planish.compile(node(1, 1, ours).model), 0
    for new in (4, 1, 1, 1, 7, 2, 1):
        total += new
        got, *ours = program.run(node(new, total, ours).feeds).values()
        step = node(new, total, theirs)
        want, *theirs = peer(step.model).run(None, step.feeds)
        assert_same([got, ours[0][:, :, :3]], [want, theirs[0][:, :, :3]], 1e-4)


@pytest.mark.parametrize(("new", "lengths"), [(40, [40, 40]), (1, [50, 50])])
def test_sparse_attention(new, lengths):
    rows = i32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = i32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    inputs = noise(2, new, 64), *tokens(2, new, 32)[:2], *tokens(2, 2, 64, 16)[:2], rows, columns
    inputs += i32(max(lengths)), i32(lengths), COS, SIN
    settings = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    node = microsoft("SparseAttention", *inputs, fed=[0, 1, 2, 3, 4, 7, 8], outputs=3, **settings)
    got, keys, _ = node.run()
    # ONNX Runtime insists on writing the caches in place.
    session = peer(node.model)
    values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for k, x in node.feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    want, wanted_keys, _ = binding.copy_outputs_to_cpu()
    used = min(lengths)
    assert_same([got, keys[:, :, :used]], [want, wanted_keys[:, :, :used]], 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": "[a-z]+", "mincharnum": 3, "mark": 1},
        {"tokenexp": r"a|ab|\b\w\w+\b|é", "mincharnum": 2},
        {"tokenexp": "."},
        {"separators": [""], "mark": 1},
        {"separators": [" ", r"\.|, ?"], "mincharnum": 2},
        {"separators": ["b*"]},
        {"separators": [" ", "[.]", r"\?", ","], "mincharnum": 2},
    ],
)
def test_tokenizer(settings):
    model = parse("g (string[n, m] x) => (string[n, m, k] y) { y = com.microsoft.Tokenizer(x) }")
    for name, value in ({"mark": 0, "mincharnum": 1, "pad_value": "#"} | settings).items():
        model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    texts = np.array([["ab a, déjà vu.  Twice_2", ""], ["x", " abba.b,c "]], object)
    check_against_onnxruntime(model, {"x": texts}, {"x": texts[:1, 1:]})


def test_a_nul_does_not_end_a_text():
    tokenizer = 'Tokenizer<mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "[a-z]+">'
    model = parse(f"g (string[n] x) => (y) {{ y = com.microsoft.{tokenizer}(x) }}")
    tokens = planish.compile(model).run({"x": np.array(["a\0b", "c"], object)})["y"]
    assert tokens.tolist() == [["a", "b"], ["c", "#"]]


def test_a_whole_search_is_left_to_onnxruntime():
    model = parse("g (int32[1, n] x) => (int32[1, m] y) { y = com.microsoft.BeamSearch(x) }")
    with pytest.raises(planish.PlanishError, match=r"BeamSearch .*execution provider"):
        planish.compile(model)
