"""Donated state changes in place on a GPU too, and one CUDA graph serves every token."""

import numpy as np
import pytest
import torch
from support.arrays import assert_same, noise
from support.caches import BOTH, CONCAT, GROUPED, MASKED, SLOTS
from support.onnx_text import parse, read
from support.peer import peer

from planish.jit.compiler import compile_source
from planish.runtime.gpu.launches import Launches
from planish.runtime.gpu.runner import GpuRunner


def on_host(gpu, tensors):
    return {name: gpu.download(gpu.memory.dense(x)).copy() for name, x in tensors.items()}


def step(gpu, program, text, feeds, donate=BOTH):
    """Check one step against ONNX Runtime, and return its results."""
    wanted = peer(parse(text)).run(None, on_host(gpu, feeds))
    results = program.run(feeds, donate=donate)
    assert_same(on_host(gpu, results).values(), wanted)
    return results


@pytest.fixture
def captures(gpu, monkeypatch):
    """Notes each capture of a graph, and each call that is launched kernel by kernel."""
    seen = []

    def counted(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: seen.append(name) or method(*x))

    counted(GpuRunner, "_capture")
    counted(Launches, "step_through")
    return seen


def token(number):
    return {"x": noise(1, 16) + np.float32(number), "slot": np.int64([[number % 3]])}


def test_a_fixed_cache_stays_where_it_is(gpu):
    program = compile_source(read(parse(SLOTS)), gpu)
    caches = {name: gpu.upload(noise(24, 16)) for name in BOTH}
    for number in range(5):
        results = step(gpu, program, SLOTS, token(number) | caches)
        assert all(results[f"{name}_out"] is caches[name] for name in BOTH)
    [variant] = program._variants
    [runner] = variant.runners.values()
    assert len(runner.shapes) == 1


def test_two_sequences_keep_their_own_caches(gpu):
    program = compile_source(read(parse(SLOTS)), gpu)
    both = [{name: gpu.upload(noise(24, 16) * n) for name in BOTH} for n in (1, 2)]
    for number in range(6):
        step(gpu, program, SLOTS, token(number) | both[number % 2])


@pytest.mark.parametrize("case", ["not donated", "one for both", "strided", "on the host"])
def test_only_what_is_given_up_is_changed(gpu, case):
    program = compile_source(read(parse(SLOTS)), gpu)
    k, v = (gpu.upload(noise(24, 16) * n) for n in (1, 2))
    v = {"one for both": k, "strided": gpu.upload(noise(16, 24)).T}.get(case, v)
    before = v.clone()
    for number in range(3):
        feeds = token(number) | {"k": k, "v": v}
        if case == "on the host":
            program.run(feeds | {"v": gpu.download(v)}, donate=BOTH)
        else:
            step(gpu, program, SLOTS, feeds, ["k"] if case == "not donated" else BOTH)
        assert torch.equal(v, before)


def test_a_cache_grows_in_place(gpu):
    program = compile_source(read(parse(CONCAT)), gpu)
    caches, held = {name: gpu.upload(noise(1, 2, 3, 20)) for name in BOTH}, []
    for count in (2, 1, 1):
        results = step(gpu, program, CONCAT, {"x": noise(1, 2, count, 20) * count} | caches)
        caches = {name: results[f"{name}_out"] for name in BOTH}
        held.append((caches, on_host(gpu, caches)))
    assert len({each["k"].data_ptr() for each, _ in held}) == 1
    # A second continuation of an earlier step is copied, and spoils no later one.
    other = step(gpu, program, CONCAT, {"x": -noise(1, 2, 1, 20)} | held[0][0])
    assert other["k_out"].data_ptr() != caches["k"].data_ptr()
    for each, wanted in held:
        assert_same(on_host(gpu, each).values(), wanted.values(), 0)


@pytest.mark.parametrize("capacity", [0, 12])
def test_grouped_attention_works_in_place(gpu, capacity):
    program = compile_source(read(parse(GROUPED)), gpu)
    caches = {name: gpu.upload(np.zeros((1, 2, capacity, 16), np.float32)) for name in BOTH}
    for count, total in [(5, 5), (1, 6), (1, 7)]:
        lengths = {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        results = step(gpu, program, GROUPED, {"x": noise(1, count, 96) + total} | caches | lengths)
        has_moved = results["k_out"].data_ptr() != caches["k"].data_ptr()
        assert has_moved == (not capacity and count > 1)
        caches = {name: results[f"{name}_out"] for name in BOTH}


@pytest.mark.parametrize(
    ("lengths", "capacity"), [(range(7, 17), 16), (range(254, 259), 600)], ids=["whole", "split"]
)
def test_one_graph_serves_every_length(gpu, captures, monkeypatch, lengths, capacity):
    monkeypatch.setattr("planish.runtime.state._FIRST_ROWS", capacity)
    program = compile_source(read(parse(MASKED)), gpu)
    caches = {name: gpu.upload(noise(1, 2, lengths[0] - 1, 20)) for name in BOTH}
    mask = gpu.upload(noise(1, lengths[-1]))
    for length in lengths:
        feeds = {"x": noise(1, 2, 1, 20) + length % 3, "mask": mask[:, :length]}
        results = step(gpu, program, MASKED, feeds | caches)
        caches = {name: results[f"{name}_out"] for name in BOTH}
    assert captures == ["step_through", "_capture"]


def test_a_cache_that_outgrows_its_block_gets_another_graph(gpu, captures, monkeypatch):
    monkeypatch.setattr("planish.runtime.state._FIRST_ROWS", 1)
    program = compile_source(read(parse(MASKED)), gpu)
    caches = {name: gpu.upload(noise(1, 2, 7, 20)) for name in BOTH}
    for length in range(8, 20):
        feeds = {"x": noise(1, 2, 1, 20) - length % 3, "mask": noise(1, length) + length}
        results = step(gpu, program, MASKED, feeds | caches)
        caches = {name: results[f"{name}_out"] for name in BOTH}
    assert captures == ["step_through", "_capture"] * 2


@pytest.mark.parametrize("capacity", [0, 12])
def test_one_graph_serves_grouped_attention(gpu, captures, capacity):
    program = compile_source(read(parse(GROUPED)), gpu)
    caches = {name: gpu.upload(np.zeros((1, 2, capacity, 16), np.float32)) for name in BOTH}
    for total in range(1, 7):
        lengths = {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        results = step(gpu, program, GROUPED, {"x": noise(1, 1, 96) + total} | caches | lengths)
        caches = {name: results[f"{name}_out"] for name in BOTH}
        if total == 3:
            captures.clear()
    assert not captures


def test_caches_whose_lengths_have_different_names_share_a_block(gpu, captures):
    text = CONCAT.replace("float[b, 2, p, 20] v", "float[b, 2, q, 20] v")
    program = compile_source(read(parse(text)), gpu)
    caches = {name: gpu.upload(noise(1, 2, 3, 20) * n) for n, name in enumerate(BOTH, 1)}
    for number in range(4):
        results = step(gpu, program, text, {"x": noise(1, 2, 1, 20) + number} | caches)
        caches = {name: results[f"{name}_out"] for name in BOTH}
        assert len({x.untyped_storage().data_ptr() for x in caches.values()}) == 1
    assert captures.count("step_through") == 1
