"""Programs made straight from builders, with no model file."""

import ctypes
import mmap
import sys

import numpy as np
from support.passes import optimise

from planish.executable.signature import Port
from planish.ir.evaluator import evaluate
from planish.ir.graph import Segment
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.ops.builder import Builder
from planish.ops.inputs import declare_inputs


class Built:
    """A source whose graph is `function(**tensors)`. An input is a shape, or (dtype, shape)."""

    overridable = ()

    def __init__(self, function, **inputs):
        self.function = function
        typed = {k: v if isinstance(v, tuple) else ("float32", v) for k, v in inputs.items()}
        self.inputs = tuple(Port(k, np.dtype(t), tuple(s)) for k, (t, s) in typed.items())
        self.outputs = ()

    def build(self, example=None):
        builder = Builder(example)
        results = self.function(**declare_inputs(builder, self.inputs, example))
        results = results if isinstance(results, list | tuple) else [results]
        self.outputs = tuple(Port(f"y{n}", None, None) for n in range(len(results)))
        return builder.finish(results), builder.guards

    def program(self, device="cpu", precision=None, quantize=None):
        device = open_device(device) if isinstance(device, str) else device
        return compile_source(self, device, precision, quantize)

    def kernels(self):
        """Return the nodes that run on each call, after the passes that all devices share."""
        segments = [n for n in optimise(self.build()[0]).nodes if isinstance(n, Segment)]
        return [node for segment in segments if not segment.prepares for node in segment.nodes]

    def feeds(self, seed=0, **sizes):
        """Return inputs that every float type holds exactly."""
        rng = np.random.default_rng(seed)
        shapes = {port: [sizes.get(size, size) for size in port.shape] for port in self.inputs}
        return {
            port.name: np.asarray(rng.integers(-32, 33, shape) / 16).astype(port.dtype)
            for port, shape in shapes.items()
        }

    def expected(self, feeds):
        return evaluate(self.build(feeds)[0], list(feeds.values()))

    def check(self, *calls, device="cpu", tolerance=1e-5):
        """Compare one program with the evaluator on each call: its feeds, or its sizes."""
        program = self.program(device)
        for call in calls or [{}]:
            is_sizes = all(isinstance(x, int) for x in call.values())
            feeds = self.feeds(**call) if is_sizes else call
            results = program.run({name: beside_guard_pages(x) for name, x in feeds.items()})
            for got, want in zip(results.values(), self.expected(feeds), strict=True):
                assert_close(got, want, tolerance)
        return program


def beside_guard_pages(array, at_end=True):
    """Return a copy that ends, or starts, where memory does, so that a stray access is a crash."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (0, page + size):
        address = ctypes.c_void_p(pages.ctypes.data + guard)
        if sys.platform == "win32":
            old = ctypes.byref(ctypes.c_ulong())
            assert ctypes.windll.kernel32.VirtualProtect(address, ctypes.c_size_t(page), 1, old)
        else:
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_close(got, want, tolerance):
    """Floats may differ by `tolerance` times the largest finite magnitude."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def weight(like, *shape, seed=1):
    """Return seeded weights, of the type of a tensor and in its graph."""
    values = np.random.default_rng(seed).integers(-32, 33, shape) / 64
    return like.graph.weight(np.asarray(values).astype(like.dtype.numpy))
