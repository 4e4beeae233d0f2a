"""What a caller sees: results, errors, streams, threads and memory."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.built import Built, assert_close
from support.onnx_text import parse, read

from planish.errors import DeviceError, ExecutionError
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.ops.core import elementwise, indexing, linear, reduction, scatter, views
from planish.runtime.gpu import modules


def layers(x, w):
    return reduction.softmax(linear.matmul(linear.matmul(x, w), w), [-1])


def outer_sum(x, y):
    return elementwise.apply(Op.add, x, y)


LAYERS = Built(layers, x=["n", 16], w=[16, 16])


def on(gpu, feeds):
    return {name: torch.from_numpy(x).to(gpu.hardware.place) for name, x in feeds.items()}


def runner_of(program):
    [runner] = program._variants[0].runners.values()
    return runner


def assert_right(results, feeds):
    assert_close(results["y0"].cpu().numpy(), LAYERS.expected(feeds)[0], 1e-5)


def test_inputs_are_read_on_each_call_and_results_stay(gpu):
    program, calls = LAYERS.program(gpu), [LAYERS.feeds(seed, n=5) for seed in range(7)]
    tensors, results = on(gpu, LAYERS.feeds(n=5)), []
    for number, feeds in enumerate(calls):
        if number < 4:
            for name, tensor in on(gpu, feeds).items():
                tensors[name].copy_(tensor)
        else:
            tensors = on(gpu, feeds)
        results.append(program.run(tensors))
    for result, feeds in zip(results, calls, strict=True):
        assert result["y0"].device == gpu.hardware.place
        assert_right(result, feeds)


def test_calls_inside_and_outside_inference_mode(gpu):
    program, feeds = LAYERS.program(gpu), LAYERS.feeds(n=5)
    inputs = [on(gpu, feeds) for _ in range(3)]
    for tensors, mode in zip(inputs, [True, True, False], strict=True):
        with torch.inference_mode(mode):
            assert_right(program.run(tensors), feeds)


def test_strided_and_unaligned_tensors(gpu):
    feeds = LAYERS.feeds(n=5)
    x, w = on(gpu, feeds).values()
    unaligned = torch.cat([x.new_zeros(1), x.view(-1)])[1:].view(5, 16)
    strided = w.T.contiguous().T.requires_grad_()
    assert_right(LAYERS.program(gpu).run({"x": unaligned, "w": strided}), feeds)


def test_new_sizes_compile_nothing_and_graphs_are_bounded(gpu, monkeypatch):
    monkeypatch.setattr("planish.runtime.gpu.runner.MOST_SHAPES", 3)
    program = LAYERS.program(gpu)
    monkeypatch.setattr("planish.backends.gpu.backend.GpuBackend.compile", None)
    for n in (1, 16, 1, 16, 0, 0, 33, 33, 16, 1, 1, 200, 200, 1):
        feeds = LAYERS.feeds(n, n=n)
        assert_close(program.run(feeds)["y0"], LAYERS.expected(feeds)[0], 1e-5)
    assert len(runner_of(program).shapes) == 3


def test_kernels_that_read_different_slices_are_compiled_once(gpu):
    def parts(x):
        return [reduction.softmax(part, [1]) for part in views.split_evenly(x, 1, 3)]

    program = Built(parts, x=[5, 24]).check(device=gpu)
    assert len({launch.kernel for launch in runner_of(program).code.launches}) == 1


def test_a_bad_index_is_an_error_and_the_next_call_works(gpu):
    def lookup(x, w, at):
        return indexing.gather(layers(x, w), at, 0)

    source = Built(lookup, x=[4, 16], w=[16, 16], at=("int64", [2]))
    program, good = source.program(gpu), source.feeds() | {"at": np.array([3, -4])}
    for _ in range(2):
        with pytest.raises(ExecutionError, match="index out of range"):
            program.run(good | {"at": np.array([0, 1 << 40])})
        assert_close(program.run(good)["y0"], source.expected(good)[0], 1e-5)


def test_an_index_that_is_computed_from_sizes_alone(gpu):
    text = """g (float[n] x) => (float[n] y) {
        shape = Shape (x)
        fars = Expand (far, shape)
        wrapped = Mod (fars, shape)
        y = ScatterElements <reduction = "add"> (x, wrapped, x)
    }"""
    program = compile_source(read(parse(text, far=np.int64(-16))), gpu)
    assert program.run({"x": np.float32([1, 2, 4])})["y"].tolist() == [1, 2, 11]


@pytest.mark.filterwarnings("error")
def test_empty_inputs_capture_no_empty_graph(gpu):
    program = LAYERS.program(gpu)
    assert {program.run(LAYERS.feeds(n=0))["y0"].shape for _ in range(3)} == {(0, 16)}


def test_threads_share_a_program(gpu):
    program = LAYERS.program(gpu)

    def work(seed):
        stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        with torch.cuda.stream(stream):
            calls = [LAYERS.feeds(seed * 10 + turn, n=3 + turn % 2) for turn in range(4)]
            for results, feeds in [(program.run(on(gpu, feeds)), feeds) for feeds in calls]:
                assert_right(results, feeds)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_calls_follow_the_callers_stream(card):
    program, feeds = LAYERS.program(card), LAYERS.feeds(n=5)
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            real = on(card, feeds)
            late = {name: torch.zeros_like(x) for name, x in real.items()}
            torch.cuda._sleep(50_000_000)
            for name, tensor in late.items():
                tensor.copy_(real[name])
            assert_right(program.run(late), feeds)


def test_running_out_of_memory_is_an_error_and_the_next_call_works(card):
    source = Built(outer_sum, x=["n", 1], y=[1, "n"])
    program = source.program(card)
    with pytest.raises(ExecutionError, match="out of GPU memory"):
        program.run(source.feeds(n=1 << 20))
    assert program.run(source.feeds(n=3))["y0"].shape == (3, 3)


def test_a_tensor_of_more_than_2_to_the_31_elements(card):
    source = Built(outer_sum, x=("int8", ["n", 1]), y=("int8", [1, "n"]))
    feeds = on(card, source.feeds(n=50_000))
    [got] = source.program(card).run(feeds).values()
    assert torch.equal(got, feeds["x"] + feeds["y"])


def test_no_such_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(DeviceError, match=r"needs a GPU|no GPU 'cuda:99'"):
        open_device("cuda:99")


def test_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(DeviceError, match=r"needs the package triton.*planish\[gpu\]"):
        open_device("cuda")


def test_no_c_compiler(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(DeviceError, match="needs a C compiler"):
        open_device("cuda")


def test_autotuning_does_not_repeat_the_scatter_before_it(card):
    def scattered(x, w):
        places = x.graph.weight(np.arange(256) % 7)
        sums = scatter.scatter(x, x, lambda row, i: (places[row], i), Op.add)
        return linear.matmul(sums, w), sums

    Built(scattered, x=[256, 256], w=[256, 256]).check(device=card)


def test_sizes_choose_between_32_and_64_bit_offsets(gpu, monkeypatch):
    monkeypatch.setattr("planish.backends.gpu.offsets.NARROW_LIMIT", 1000)
    program = Built(outer_sum, x=["n", 1], y=[1, "n"]).check({"n": 3}, {"n": 40}, device=gpu)
    loaded = runner_of(program).launches.autotuner._launchers
    assert [{*routine.source.sizes} for routine in loaded] == [{DType.int32}, {DType.int64}]


def test_the_arena_of_a_large_call_is_given_back(gpu, monkeypatch):
    monkeypatch.setattr("planish.runtime.gpu.runner.SMALL_ARENA", 0)
    monkeypatch.setattr("planish.runtime.gpu.runner.SMALL_CALLS", 3)
    program = LAYERS.check({"n": 100}, {"n": 100}, {"n": 1}, {"n": 1}, device=gpu)
    large, feeds = len(runner_of(program).arena), LAYERS.feeds(n=1)
    for _ in range(3):
        assert_right(program.run(on(gpu, feeds)), feeds)
    assert 0 < len(runner_of(program).arena) < large / 4


def test_modules_graphs_and_arenas_go_with_their_last_program(card, monkeypatch):
    def compiled(width):
        source = Built(layers, x=[5, width], w=[width, width])
        return source.check({}, {}, {}, device=card)

    gc.collect()
    before, first, second = torch.cuda.memory_allocated(), compiled(23), compiled(23)
    module = weakref.ref([*runner_of(first).launches.autotuner._launchers.values()][-1])
    del first
    gc.collect()
    kernel = module()._kernel
    del second
    gc.collect()
    assert module() is None
    assert torch.cuda.memory_allocated() <= before
    unloaded, unload = [], modules.unload
    monkeypatch.setattr(modules, "unload", lambda x: unloaded.append(x) or unload(x))
    compiled(23)
    assert kernel in unloaded


def test_a_call_of_one_kernel_makes_new_results_and_reports_faults(gpu):
    def lookup(x, at):
        return indexing.gather(x, at, 0)

    source = Built(lookup, x=[4, 16], at=("int64", [2]))
    program = source.program(gpu)
    calls = [source.feeds(n) | {"at": np.array([n, -1])} for n in range(3)]
    results = [program.run(on(gpu, feeds))["y0"] for feeds in calls]
    with pytest.raises(ExecutionError, match="index out of range"):
        program.run(calls[0] | {"at": np.array([0, 4])})
    results.append(program.run(calls[0])["y0"])
    for result, feeds in zip(results, [*calls, calls[0]], strict=True):
        assert_close(gpu.download(result), source.expected(feeds)[0], 0)


def test_several_lists_of_indices_are_read_on_each_call(gpu):
    def lookups(x, w, first, second):
        return layers(outer_sum(indexing.gather(x, first, 0), indexing.gather(w, second, 0)), w)

    source = Built(lookups, x=[4, 16], w=[16, 16], first=("int64", [2]), second=("int64", [2]))
    program = source.program(gpu)
    calls = [
        source.feeds(n) | {"first": np.int64([n, 1]), "second": np.int64([9, n])} for n in range(4)
    ]
    for feeds, tensors in [(feeds, on(gpu, feeds)) for feeds in calls]:
        got = program.run(tensors | {"x": feeds["x"]})["y0"]
        assert_close(gpu.download(got), source.expected(feeds)[0], 1e-5)


@pytest.mark.parametrize("count", [1, 15, 16, 17, 8193, 600_001])
def test_inputs_and_results_of_any_count_of_bytes_are_copied_whole(gpu, count):
    def chain(x, y):
        first = outer_sum(x, y)
        return first, reduction.reduce(Op.max, first, [0]), reduction.reduce(Op.min, y, [0])

    source = Built(chain, x=("int8", [count]), y=("int8", [count]))
    program, calls = source.program(gpu), [source.feeds(seed) for seed in range(3)]
    results = [program.run(tensors) for tensors in [on(gpu, feeds) for feeds in calls]]
    assert runner_of(program).mailbox
    for result, feeds in zip(results, calls, strict=True):
        for got, want in zip(result.values(), source.expected(feeds), strict=True):
            np.testing.assert_array_equal(gpu.download(got), want)


def test_calls_that_are_queued_far_ahead_keep_their_own_tensors(gpu, monkeypatch):
    monkeypatch.setattr("planish.runtime.gpu.mailbox.SLOTS", 4)
    program, calls = LAYERS.program(gpu), [LAYERS.feeds(seed, n=5) for seed in range(14)]
    inputs = [on(gpu, feeds) for feeds in calls]
    results = [program.run(tensors) for tensors in inputs[:3]]
    if torch.cuda.is_available():
        torch.cuda._sleep(50_000_000)
    results += [program.run(tensors) for tensors in inputs[3:]]
    for result, feeds in zip(results, calls, strict=True):
        assert_right(result, feeds)


@pytest.mark.parametrize("is_launched", [False, True])
def test_the_call_after_an_interrupted_one_is_right(gpu, monkeypatch, is_launched):
    program, calls = LAYERS.program(gpu), [LAYERS.feeds(seed, n=5) for seed in range(6)]
    inputs = [on(gpu, feeds) for feeds in calls]
    for tensors in inputs[:3]:
        program.run(tensors)
    [captured] = (shape.captured for shape in runner_of(program).shapes.values())
    replay = captured._replay

    def interrupted():
        if is_launched:
            replay()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(captured, "_replay", interrupted)
        program.run(inputs[3])
    for tensors, feeds in zip(inputs[4:], calls[4:], strict=True):
        assert_right(program.run(tensors), feeds)
