"""One damaged file of some format. It must be read, or refused with a PlanishError."""

import contextlib
import io
import json
import random
import re
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from fuzz.guards import GuardedDevice
from onnx import numpy_helper
from support.node_tests import node_tests, plain
from support.passes import optimise
from support.recorded import read_calls

import planish
from planish.data.feeds.files import read_inputs
from planish.data.feeds.graphs import all_nodes
from planish.executable.guards import NeedsExampleError
from planish.executable.signature import Port
from planish.frontends import read
from planish.ir import dims
from planish.ir.control import Loop
from planish.ir.graph import Compute
from planish.jit.compiler import compile_source
from planish.jit.feeds import accept, check_shapes

TESTS = Path(__file__).parents[1]
SHARE_COMPILED = 0.15
MOST_WORK = 10**7
WORDS = [b"-1", b"0", b"1", b"2", b"99", b"1e999", b"4294967296", b"null", b"[]", b'""', b"(1,)"]


def damaged(data, rng):
    """Return the bytes cut short, or with a few changed, removed, repeated or put in."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        byte = bytes([rng.choice([0, 1, 2, 3, 0x7F, 0xFF, rng.randrange(256)])])
        # Small bytes are mostly numbers, and a file in which one changes can still be parsed.
        small = next((n for n in range(at, len(data)) if data[n] < 8), at)
        edits = [(at, at + 1, byte), (small, small + 1, byte)] * 5
        edits += [(at, at + 1, b""), (at, at, byte), (at, len(data), b"")]
        edits += [(at, at + 4, data[other : other + 4]), (at, at + 8, b"\xff" * 7 + byte)]
        if data.startswith(b"{") and (word := re.compile(rb'[\d.]+|"[^",]*"').search(data, at)):
            edits += [(*word.span(), rng.choice(WORDS))] * 15
        start, end, new = rng.choice(edits)
        data[start:end] = new
    return bytes(data)


def _use(model, feeds, rng, shapes=None, outputs=None):
    """Read a model and build its graph; now and then compile it and run it."""
    source, device = read(model, shapes, outputs), GuardedDevice(1)
    try:
        graph, _ = source.build(None)
    except NeedsExampleError:
        tensors = accept(feeds, source, device)
        check_shapes(tensors, source.inputs + source.overridable)
        graph, _ = source.build(tensors)
    if rng.random() > SHARE_COMPILED:
        optimise(graph)
    elif all(map(_is_quick, all_nodes(graph))):
        compile_source(source, device).run(feeds)


def _is_quick(node):
    """A model may ask for any amount of work, and be right to."""
    if isinstance(node, Compute):
        return dims.estimate(node.output.size * dims.extent_of(node.loops), 8) < MOST_WORK
    return not isinstance(node, Loop)


@cache
def _small_node_tests():
    return [test for test in node_tests() if test.model.ByteSize() < 3000]


def onnx_model(rng, folder):
    test = rng.choice(_small_node_tests())
    model, names = onnx.ModelProto(), [port.name for port in test.model.graph.input]
    model.CopyFrom(test.model)
    feeds = dict(zip(names, plain(list(test.data_sets[0][0])), strict=True))
    for port in list(model.graph.input)[1:]:
        is_small = isinstance(x := feeds[port.name], np.ndarray) and x.size < 100
        if is_small and not port.type.HasField("optional_type") and rng.random() < 0.5:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(port.name), port.name))
            model.graph.input.remove(port)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=rng.random() < 0.1, size_threshold=0, location="w")
    path.write_bytes(damaged(path.read_bytes(), rng))
    _use(path, feeds, rng)


@cache
def _calls(framework):
    calls = read_calls(TESTS / "frontends" / framework / "data" / "expected.npz")
    return {case: each[0] for case, each in calls.items()}


def _damage_one(paths, rng):
    path = rng.choice(sorted(path for path in paths if path.is_file()))
    path.write_bytes(damaged(path.read_bytes(), rng))


def tensorflow_model(rng, folder):
    names = ["frozen.pb", "switches.pb", "lowered.pb"] * 4 + ["version_1", "keras_frozen.pb"] * 2
    name = rng.choice([*names, "keras_3_image"])
    case = rng.choice([case for case in _calls("tensorflow") if case.partition("/")[0] == name])
    original, path = TESTS / "frontends/tensorflow/data" / name, folder / name
    (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
    _damage_one(folder.rglob("*"), rng)
    feeds, results = _calls("tensorflow")[case]
    _use(path, feeds, rng, outputs=list(results) if "/" in case else None)


def mxnet_model(rng, folder):
    cases = _calls("mxnet")
    case = rng.choice([case for case in cases if "/" not in case or rng.random() < 0.05])
    name = case.partition("/")[0].removesuffix("-symbol.json")
    _damage_one(
        [Path(shutil.copy(x, folder)) for x in TESTS.glob(f"frontends/mxnet/data/{name}-*")], rng
    )
    feeds, results = cases[case]
    shapes = {key: x.shape for key, x in feeds.items()}
    _use(folder / f"{name}-symbol.json", feeds, rng, shapes, list(results) if "/" in case else None)


def inputs_file(rng, folder):
    array = np.arange(6).reshape(2, 3).astype(rng.choice(["float32", "int64", "float16", "bool"]))
    suffix, stream = rng.choice(["npy", "npz", "json", "pb"]), io.BytesIO()
    if suffix == "npy":
        np.save(stream, array)
    elif suffix == "npz":
        rng.choice([np.savez, np.savez_compressed])(stream, x=array)
    elif suffix == "json":
        stream.write(json.dumps({"x": array.tolist()}).encode())
    else:
        stream.write(numpy_helper.from_array(array, "x").SerializeToString())
    (folder / f"x.{suffix}").write_bytes(damaged(stream.getvalue(), rng))
    read_inputs([str(folder / f"x.{suffix}")], [Port("x", array.dtype, ("n", 3))])


def saved_program(rng, folder):
    original = (TESTS / "jit" / "format-1.planish").read_bytes()
    (folder / "saved.planish").write_bytes(data := damaged(original, rng))
    planish.load(folder / "saved.planish")
    assert data == original, "the damage went unnoticed"


KINDS = [onnx_model] * 10 + [tensorflow_model, mxnet_model, inputs_file] * 3 + [saved_program]


def check(seed):
    """Tell whether the file was taken."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(planish.PlanishError),
    ):
        KINDS[seed % len(KINDS)](random.Random(seed), Path(folder))
        return True
    return False
