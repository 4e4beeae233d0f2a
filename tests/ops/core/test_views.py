import itertools

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import INT64_MAX, INT64_MIN, agree, attributes, make_model, run, shaped
from support.onnx_text import evaluated, read

import planish
from planish import PlanishError

POSITIONS = [INT64_MIN, -9, -2, -1, 0, 1, 3, 9, 2**31 - 1, INT64_MAX]


def sliced(x, start, end, step):
    """Unlike Python, ONNX starts at the first element when a backward slice starts before it."""
    return x[max(start, -len(x)) : end : step] if len(x) else x


@pytest.mark.parametrize("step", [1, 2, -1, -3, INT64_MAX])
def test_slices_by_constants(step):
    bounds = list(itertools.product(POSITIONS, repeat=2))
    nodes = " ".join(f"y{k} = Slice(x, a{k}, b{k}, axes, steps)" for k in range(len(bounds)))
    constants = {
        f"{n}{k}": [at] for k, pair in enumerate(bounds) for n, at in zip("ab", pair, strict=True)
    }
    source = read(make_model(nodes, {"x": noise(1)}, axes=[-1], steps=[step], **constants))
    for x in map(noise, [0, 1, 2, 5]):
        assert_same(evaluated(source, x=x), [sliced(x, *pair, step) for pair in bounds], 0)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_by_fed_positions_compile_once(step):
    feeds = {"x": noise(1), "a": [0], "b": [0]}
    model = make_model(
        "y = Slice(x, a, b, axes, steps)", feeds, fixed=["a", "b"], axes=[0], steps=[step]
    )
    program = planish.compile(model)
    for x, start, end in itertools.product(map(noise, [0, 1, 5]), POSITIONS, POSITIONS):
        got = program.run({"x": x, "a": np.array([start]), "b": np.array([end])})
        assert_same(got.values(), [sliced(x, start, end, step)], 0)
    assert len(program._variants) == 1


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = Slice<starts=[1, -3], ends=[1000, -1], axes=[0, 2]>(x)", 9),
        ("u = Unsqueeze<axes=[0, 4]>(x) y = Squeeze<axes=[4]>(u)", 9),
        ("a, b = Split<axis=1>(x)", 11),
        ("a, b, c = Split<axis=-2, split=[1, 0, 3]>(x)", 11),
        ("a, b = Split<axis=2, num_outputs=2>(x)", 18),
        ("a = Flatten<axis=0>(x) b = Flatten<axis=3>(x) c = Flatten<axis=-1>(x)", 13),
        ("t = Transpose(x) y = Concat<axis=-1>(t, t, t)", 11),
        ("a = Shape<start=-2>(x) b = Shape<start=2, end=1>(x) c = Size(x)", 21),
        ("y = Pad<pads=[0, 1, -1, 2, 0, 1], value=1.5>(x)", 7),
        ("y, mask = Dropout(x)", 13),
        ("a = Trilu(x) b = Trilu<upper=0>(x)", 14),
        ("m = Flatten(x) y = EyeLike<k=-1, dtype=7>(m)", 9),
    ],
)
def test_views_of_any_size(nodes, opset):
    agree(nodes, *shaped((2, 4, 5), (1, 4, 2), (7, 4, 9)), opset=opset)


@pytest.mark.parametrize("shape", [[0, -1], [-1, 0, 2], [0, 0, 0], [-1], [2, -1, 1]])
def test_reshape_copies_zeros_and_infers(shape):
    runs = shaped((2, 3, 4), (1, 1, 2), (5, 2, 6))
    agree("y = Reshape(x, shape)", *runs, shape=shape)
    agree("y = Reshape(x, shape)", *({"shape": shape, **feeds} for feeds in runs))


@pytest.mark.parametrize("shape", [[-1, -1], [5, -1], [7], [-2, -3], [0, 0, 0]])
@pytest.mark.parametrize("fed", [False, True])
def test_a_reshape_that_cannot_be_is_an_error(shape, fed):
    feeds, constants = ({"shape": shape}, {}) if fed else ({}, {"shape": shape})
    with pytest.raises(PlanishError, match=r"cannot reshape|is not a shape"):
        run("y = Reshape(x, shape)", {"x": noise(2, 3), **feeds}, **constants)


def test_empty_tensors_move():
    agree("y = Reshape<allowzero=1>(x, shape)", *shaped((0, 3)), shape=[3, 0])
    agree("y = Reshape(x, shape)", *shaped((2, 3, 4), (0, 3, 4)), shape=[-1, 12])
    runs = [{"a": noise(m, 2), "b": noise(n, 2)} for m, n in [(2, 3), (0, 3), (2, 0), (0, 0)]]
    agree("y = Concat<axis=0>(a, b, a)", *runs)
    agree("y = Tile(x, n)", *({"x": noise(2, 3), "n": n} for n in ([2, 3], [1, 0], [1, 1])))
    agree("y = Expand(x, n)", *({"x": noise(3, 1), "n": n} for n in ([2, 1, 4], [0, 3, 1])))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_may_be_wider_than_the_data(mode):
    for shape, (before, after) in itertools.product([(2, 1), (3, 4)], [(1, 0), (9, 6)]):
        x = noise(*shape)
        nodes = f'y = Pad<mode="{mode}">(x, pads, "", axes)'
        wanted = [np.pad(x, [(0, 0), (before, after)], mode)]
        assert_same(run(nodes, {"x": x}, pads=[before, after], axes=[-1]), wanted, 0)
        assert_same(run(nodes, {"x": x, "pads": [before, after]}, axes=[-1]), wanted, 0)


def test_an_empty_axis_has_no_edge_to_repeat():
    with pytest.raises(PlanishError, match="empty axis 0"):
        run('y = Pad<mode="edge">(x, pads)', {"x": noise(0)}, pads=[1, 1])


def test_center_crop_pad():
    agree("y = CenterCropPad(x, size)", *shaped((4, 9), (7, 2), (8, 5), (1, 1)), size=[5, 4])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space(mode):
    given = attributes(blocksize=2, mode=mode)
    agree(f"y = DepthToSpace{given}(x)", *shaped((2, 8, 3, 2), (1, 4, 1, 5)), opset=13)
    x = noise(2, 3, 4, 6)
    assert_same(run(f"d = SpaceToDepth{given}(x) y = DepthToSpace{given}(d)", {"x": x}, 28), [x], 0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_ranges_of_fed_bounds_compile_once(dtype):
    bounds = [(0, 5, 1), (7, -3, -4), (3, 3, 1), (5, 1, 2), (-2, 9, 3)]
    agree(
        "y = Range(a, b, c)", *(dict(zip("abc", map(dtype, each), strict=True)) for each in bounds)
    )


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_range_that_never_ends_is_an_error(dtype):
    with pytest.raises(PlanishError, match="range"):
        run("y = Range(a, b, c)", {"a": dtype(0), "b": dtype(4), "c": dtype(0)})


def test_one_hot_counts_from_the_end_only_since_opset_11():
    feeds, constants = {"i": [1, -1, 3]}, {"depth": 3.0, "values": [2, 5]}
    node = "y = OneHot<axis=0>(i, depth, values)"
    assert_same(run(node, feeds, 9, **constants), [[[2, 2, 2], [5, 2, 2], [2, 2, 2]]])
    assert_same(run(node, feeds, 11, **constants), [[[2, 2, 2], [5, 2, 2], [2, 5, 2]]])


def test_a_split_of_a_symbolic_size_into_hundreds_of_parts():
    names = ", ".join(f"y{n}" for n in range(500))
    model = make_model(f"{names} = Split<num_outputs=500>(x)", {"x": [0]})
    program = planish.compile(model, outputs=["y7", "y499"])
    assert_same(program.run({"x": np.arange(1000)}).values(), [[14, 15], [998, 999]])


def test_a_concatenation_of_hundreds_of_symbolic_sizes():
    feeds = {f"x{number}": noise(number % 3, seed=number) for number in range(600)}
    got = run(f"y = Concat<axis=0>({', '.join(feeds)})", feeds)
    assert_same(got, [np.concatenate([*feeds.values()])], 0)


@pytest.mark.parametrize(
    ("shape", "last", "wanted"),
    [
        ((3, 2), -1, (3, 2)),
        ((3, 2), 2, (3, 2)),
        ((3, 0), -1, (3, 0)),
        ((3, 0), 0, (3, 0)),
        ((3, 0), 5, (0, 5)),  # The copy would not fit.
    ],
)
def test_a_zero_that_data_decides_copies_its_axis(shape, last, wanted):
    nodes = """found = NonZero(flags) count = Shape<start=1>(found)
        shape = Concat<axis=0>(count, last) y = Reshape(x, shape)"""
    x = noise(*shape)
    assert_same(run(nodes, {"x": x, "flags": [0, 0]}, last=[last]), [x.reshape(wanted)], 0)


def test_an_empty_batch_flattens_alike_whether_fixed_or_symbolic():
    feeds = {"x": noise(0, 3, 4)}
    for fixed in ((), ["x"]):
        model = make_model("y = Reshape(x, shape)", feeds, fixed=fixed, shape=[0, -1])
        assert planish.compile(model).run(feeds)["y"].shape == (0, 12)


def test_squeezing_the_sizes_that_data_decides():
    nodes = """found = NonZero(x) places = Squeeze(found) y = Gather(x, places)
        kept = Gather(words, found) z = Squeeze(kept)"""
    runs = [{"x": np.float32(np.arange(50) < count)} for count in (2, 1, 0)]
    agree(nodes, *runs, words=np.array([*"ab"], object))


def test_a_computed_zero_copies_its_axis_too():
    nodes = "last = Shape<start=2>(x) shape = Concat<axis=0>(rest, last) y = Reshape(x, shape)"
    agree(nodes, *shaped((4, 3, 2), (4, 3, 0)), rest=[-1])


@pytest.mark.parametrize(
    "bounds", [(-(2**62) - 5, 2**62 + 7, 2**62), (INT64_MAX, INT64_MIN, INT64_MIN), (3, 3, 1)]
)
def test_a_fed_range_may_span_more_than_an_int64(bounds):
    got = run("y = Range(a, b, c)", dict(zip("abc", bounds, strict=True)))
    assert_same(got, [np.int64(range(*bounds))])
