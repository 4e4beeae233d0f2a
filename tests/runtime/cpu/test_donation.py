"""A donated cache changes in place; nothing else that the caller holds ever changes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.caches import BOTH, CONCAT, GROUPED
from support.onnx_text import parse
from support.peer import peer

import planish


@pytest.fixture(scope="module")
def concat():
    return planish.compile(parse(CONCAT))


@pytest.fixture(scope="module")
def grouped():
    return planish.compile(parse(GROUPED))


def start(length=3):
    return {"x": noise(2, 2, 1, 20), "k": noise(2, 2, length, 20), "v": -noise(2, 2, length, 20)}


def following(results, x):
    return {"x": x, "k": results["k_out"], "v": results["v_out"]}


def lengths(*each):
    return {"last": np.int32(each) - 1, "total": np.array(max(each), np.int32)}


def copied(arrays):
    return {name: x.copy() for name, x in arrays.items()}


@pytest.mark.parametrize("saved", [False, True])
def test_a_cache_grows_in_place(concat, saved, tmp_path):
    if saved:
        concat.save(tmp_path / "step.planish")
    program = planish.load(tmp_path / "step.planish") if saved else concat
    session, feeds, moves, held = peer(parse(CONCAT)), start(0), 0, []
    for step, count in enumerate([7, *[1] * 5, 200, 1, 300, 2, 1]):
        feeds["x"] = noise(2, 2, count, 20) + np.float32(step / 9)
        wanted = session.run(None, copied(feeds))
        results = program.run(feeds, donate=BOTH)
        moves += not np.shares_memory(results["k_out"], feeds["k"])
        held.append((results, wanted))
        feeds = following(results, None)
    assert moves == 2
    for results, wanted in held:
        assert_same(results.values(), wanted)


def test_two_continuations_of_one_cache_keep_apart(concat):
    root = concat.run(start(), donate=BOTH)
    steps = [following(root, noise(2, 2, 1, 20) * np.float32(n)) for n in range(8)]
    wanted = [concat.run(feeds) for feeds in steps]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda feeds: concat.run(feeds, donate=BOTH), steps))
    assert sum(np.shares_memory(x["k_out"], root["k_out"]) for x in found) == 1
    for results, right in zip(found, wanted, strict=True):
        assert_same(results.values(), right.values(), 0)


def test_one_cache_of_two_grows_in_place(concat):
    first = concat.run(start(), donate=["k"])
    feeds = following(first, noise(2, 2, 3, 20))
    second = concat.run(feeds, donate=["k"])
    assert [np.shares_memory(second[f"{name}_out"], feeds[name]) for name in BOTH] == [True, False]
    assert_same(second.values(), concat.run(feeds).values(), 0)


def test_caches_that_change_places_are_copied(concat):
    first = concat.run(start(), donate=BOTH)
    feeds = {"x": noise(2, 2, 1, 20), "k": first["v_out"], "v": first["k_out"]}
    assert_same(concat.run(feeds, donate=BOTH).values(), concat.run(feeds).values(), 0)


def test_a_cache_that_is_cut_back_leaves_the_longer_one_alone(concat):
    longer = concat.run(start(), donate=BOTH)
    before = copied(longer)
    feeds = {"x": noise(2, 2, 2, 20), **{n: longer[f"{n}_out"][:, :, :2] for n in BOTH}}
    assert_same(concat.run(feeds, donate=BOTH).values(), concat.run(feeds).values(), 0)
    assert_same(longer.values(), before.values(), 0)


@pytest.mark.parametrize("capacity", [0, 12])
def test_grouped_attention_works_in_place(grouped, capacity):
    """With capacity from the start the caller's own arrays are used, and may hold anything."""
    session = peer(parse(GROUPED))
    caches = {name: np.full((2, 2, capacity, 16), np.nan, np.float32) for name in BOTH}
    for step, (count, *each) in enumerate([(5, 5, 3), (1, 6, 4), (1, 7, 5)]):
        feeds = {"x": noise(2, count, 96) + np.float32(step), **caches, **lengths(*each)}
        y, *presents = session.run(None, copied(feeds))
        results = grouped.run(feeds, donate=BOTH)
        caches = {name: results[f"{name}_out"] for name in BOTH}
        assert np.shares_memory(caches["k"], feeds["k"]) == bool(capacity or step)
        for item, length in enumerate(each):
            got = [results["y"][item, :length], *(x[item, :, :length] for x in caches.values())]
            assert_same(got, [y[item, :length], *(x[item, :, :length] for x in presents)])


@pytest.mark.parametrize("case", ["one donated", "one array for both", "read-only", "strided"])
def test_only_what_is_given_up_is_changed(grouped, case):
    k, v = noise(1, 2, 9, 16), noise(1, 2, 9, 16) * 2
    v = {"one array for both": k, "strided": noise(1, 2, 18, 16)[:, :, ::2]}.get(case, v)
    v.flags.writeable = case != "read-only"
    feeds = {"x": noise(1, 1, 96), "k": k, "v": v, **lengths(9)}
    before, wanted = v.copy(), grouped.run(feeds)
    results = grouped.run(feeds, donate=["k"] if case == "one donated" else BOTH)
    assert_same([*results.values(), v], [*wanted.values(), before], 0)


def test_a_fixed_cache_is_overwritten():
    text = """step (float[2, 6, 3] cache, float[2, 1, 3] new, int64[2] at)
        => (float[2, 6, 3] out) { out = TensorScatter(cache, new, at) }"""
    program = planish.compile(parse(text, 24))
    feeds = {"cache": noise(2, 6, 3), "new": noise(2, 1, 3), "at": np.int64([4, 1])}
    wanted = program.run(feeds)["out"]
    np.testing.assert_array_equal(feeds["cache"], noise(2, 6, 3))
    assert program.run(feeds, donate=["cache"])["out"] is feeds["cache"]
    np.testing.assert_array_equal(feeds["cache"], wanted)


def test_a_cache_that_is_read_again_is_not_overwritten():
    text = """step (float[2, 6, 3] cache, float[2, 1, 3] new)
        => (float[2, 6, 3] change, float[2, 6, 3] out) {
        out = TensorScatter(cache, new)
        change = Sub(out, cache)
    }"""
    program = planish.compile(parse(text, 24))
    feeds = {"cache": noise(2, 6, 3), "new": noise(2, 1, 3)}
    wanted = program.run(feeds)
    assert wanted["change"].any()
    assert_same(program.run(feeds, donate=["cache"]).values(), wanted.values(), 0)


@pytest.mark.parametrize(
    "body",
    [
        "pads = Constant <value_ints=[0, 0, 2, -3]> () out = Pad(cache, pads, fill)",
        """start = Constant <value_ints=[0]> () end = Constant <value_ints=[4]> ()
        axis = Constant <value_ints=[1]> () part = Slice(cache, start, end, axis)
        other = Constant <value=float[1, 4] {1, 2, 3, 4}> ()
        out = Concat <axis=0> (part, other)""",
        """zeros = Constant <value_ints=[0, 0]> () wanted = Constant <value_ints=[6, 8]> ()
        shape = Shape(cache) ends = Sub(wanted, shape) pads = Concat <axis=0> (zeros, ends)
        out = Pad(cache, pads, fill)""",
    ],
    ids=["padded and cropped", "sliced and joined", "padded or cut to a length"],
)
def test_a_result_may_keep_only_part_of_what_is_donated(body):
    model = parse(f"""step (float[p, 8] cache) => (float[t, w] out) {{
        fill = Constant <value_float=2.0> () {body}
    }}""")
    program = planish.compile(model)
    for length in (3, 9):
        wanted = peer(model).run(None, {"cache": noise(length, 8)})
        assert_same(program.run({"cache": noise(length, 8)}, donate=["cache"]).values(), wanted, 0)


def test_a_cache_grows_in_place_though_its_sizes_are_declared_less_exactly():
    text = """step (float[b, h, p, d] k, float[2, 2, 1, 20] x) => (float[b, h, t, d] out) {
        out = Concat <axis=2> (k, x)
    }"""
    program, x = planish.compile(parse(text)), noise(2, 2, 1, 20)
    first = program.run({"k": noise(2, 2, 3, 20), "x": x}, donate=["k"])["out"]
    second = program.run({"k": first, "x": -x}, donate=["k"])["out"]
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(second, np.concatenate([noise(2, 2, 3, 20), x, -x], 2))


def test_a_bare_name_is_not_taken_for_its_letters(concat):
    with pytest.raises(planish.PlanishError, match="list of names"):
        concat.run(start(), donate="kv")


@pytest.mark.parametrize("case", ["strided view", "item of a sequence"])
def test_an_input_that_overlaps_a_donated_one_is_unchanged(case):
    text = """step (float[2, 6, 3] cache, float[2, 1, 3] new, seq(float[2, 6, 3]) earlier)
        => (float[2, 6, 3] out, float[n, 6, 3] history) {
        out = TensorScatter(cache, new)
        history = ConcatFromSequence <axis=0> (earlier)
    }"""
    program, cache = planish.compile(parse(text, 24)), noise(2, 6, 3)
    feeds = {"cache": cache, "new": noise(2, 1, 3) + 1, "earlier": [cache.copy()]}
    feeds |= {"new": cache[::-1, :1]} if case == "strided view" else {"earlier": [cache]}
    wanted = program.run(feeds)
    found = program.run(feeds, donate=["cache"])
    assert_same([*found.values(), cache], [*wanted.values(), noise(2, 6, 3)], 0)


def test_a_grown_cache_that_is_made_read_only_is_copied(concat):
    first = concat.run(start(), donate=BOTH)
    first["v_out"].flags.writeable = False
    second = concat.run(following(first, noise(2, 2, 1, 20)), donate=BOTH)
    assert not np.shares_memory(first["v_out"], second["v_out"])


def test_few_spare_rows_are_reserved_if_they_are_large():
    text = """step (float[2, p, d] cache, float[2, 1, d] new) => (float[2, t, d] out) {
        out = Concat <axis=1> (cache, new)
    }"""
    new = np.ones((2, 1, 1 << 20), np.float32)
    out = planish.compile(parse(text)).run({"cache": new * 2, "new": new}, ["cache"])["out"]
    np.testing.assert_array_equal(out, np.concatenate([new * 2, new], 1))
    assert out.nbytes < len(out) * out.strides[0] <= 256 << 20


def test_a_donated_input_may_be_read_before_it_is_updated_several_times():
    text = """step (float[200, 100] x, int64[1, 1] a, int64[1, 1] b) => (float[200, 100] out) {
        row = GatherND(x, b)
        first = ScatterND <reduction="add"> (x, a, row)
        again = GatherND(first, a)
        out = ScatterND(first, b, again)
    }"""
    feeds = {"x": noise(200, 100), "a": np.int64([[3]]), "b": np.int64([[7]])}
    wanted = peer(parse(text)).run(None, feeds)
    assert planish.compile(parse(text)).run(feeds, donate=["x"])["out"] is feeds["x"]
    assert_same([feeds["x"]], wanted, 0)
