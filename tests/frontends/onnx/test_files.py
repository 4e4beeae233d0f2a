"""Reading models and their weights from files, sound and damaged."""

import hashlib
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_text import evaluated, parse, read

import planish
from planish.errors import InputError, ModelError
from planish.frontends.limits import MOST_NODES
from planish.frontends.onnx.tensors import ELEMENT_TYPES

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 9\n"


def returning(tensor):
    """A model whose output is its one weight."""
    output = helper.make_empty_tensor_value_info(tensor.name)
    return helper.make_model(helper.make_graph([], "g", [], [output], [tensor]))


def weights(count):
    return returning(numpy_helper.from_array(np.arange(count, dtype=np.float32), "w"))


def external(location, count=4, **more):
    tensor = TensorProto(name="w", dims=[count], data_type=1, data_location="EXTERNAL")
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    return returning(tensor)


def saved(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("count", [3, 5000, 1 << 21])
def test_paths_bytes_and_protos_agree(tmp_path, count):
    model = weights(count)
    path = saved(model, tmp_path / "m.onnx")
    for form in (model, path, str(path), path.read_bytes(), bytearray(path.read_bytes())):
        np.testing.assert_array_equal(evaluated(read(form))[0], np.arange(count))


@pytest.mark.parametrize("element_type", ELEMENT_TYPES.keys() - {TensorProto.STRING})
@pytest.mark.parametrize("count", [0, 7, 20001])
def test_every_element_type_raw_and_listed(element_type, count):
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    array = (np.arange(count) % 13 - 6).astype(np.float32).astype(np.int8).astype(dtype)
    listed = helper.make_tensor("w", element_type, [count], array)
    for tensor in (numpy_helper.from_array(array, "w"), listed):
        [got] = evaluated(read(returning(tensor).SerializeToString()))
        assert got.dtype == dtype
        want = numpy_helper.to_array(tensor)
        np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))


def test_weights_in_a_file_are_not_copied(tmp_path):
    path = saved(weights(1 << 22), tmp_path / "m.onnx")
    tracemalloc.start()
    [array] = evaluated(read(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes // 8
    assert not array.flags.writeable


def test_reading_does_not_import_onnx_and_leaves_it_usable(tmp_path):
    script = f"""
import sys
from planish.frontends import read
read({str(saved(weights(5000), tmp_path / "m.onnx"))!r}, None, None).build(None)
assert not {{"onnx", "ml_dtypes"}} & sys.modules.keys()
import onnx
assert isinstance(onnx.ModelProto().graph, onnx.GraphProto)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_external_data_past_two_gigabytes(tmp_path):
    offset = (1 << 32) + 1
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(offset)
        file.write(np.float32([1, 2, 3, 4]).tobytes())
    path = saved(external("w.bin", offset=offset, length=16), tmp_path / "m.onnx")
    assert evaluated(read(path))[0].tolist() == [1, 2, 3, 4]


def test_a_model_made_of_links_to_blobs_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    saved(external("w.bin"), blobs / "aa")
    (blobs / "bb").write_bytes(np.float32([1, 2, 3, 4]).tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/aa")
    (snapshot / "w.bin").symlink_to("../../blobs/bb")
    assert evaluated(read(snapshot / "m.onnx"))[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("location", ["../other.bin", "sub/../../other.bin", "link", "{folder}"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    other = tmp_path / "other.bin"
    other.write_bytes(bytes(16))
    path = saved(external(location.format(folder=other)), tmp_path / "model" / "m.onnx")
    (path.parent / "link").symlink_to(other)
    with pytest.raises(ModelError, match="outside the model's folder"):
        read(path)


@pytest.mark.parametrize(
    ("contents", "more", "message"),
    [
        (None, {}, "cannot read the weights file .*w.bin.*No such file"),
        (bytes(15), {}, "truncated: it has 15 bytes"),
        (bytes(16), {"length": 12}, "shorter than its shape"),
        (bytes(16), {"offset": -1}, "not a count of bytes"),
        (LFS_POINTER, {}, "weights file .* Git LFS pointer"),
    ],
)
def test_bad_weights_files(tmp_path, contents, more, message):
    if contents is not None:
        (tmp_path / "w.bin").write_bytes(contents)
    with pytest.raises(ModelError, match=f"tensor 'w'.*{message}"):
        read(saved(external("w.bin", **more), tmp_path / "m.onnx"))


def test_external_data_needs_a_path():
    with pytest.raises(ModelError, match="give the model's path"):
        read(external("w.bin"))


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "is empty"), (LFS_POINTER, "Git LFS pointer"), (b"<html></html>", "not an ONNX model")],
)
def test_files_that_are_not_models(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    for form in (tmp_path / "m.onnx", contents):
        with pytest.raises(ModelError, match=message):
            read(form)


def test_things_that_are_not_files(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        read(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="not a regular file"):
        read(tmp_path)
    with pytest.raises(InputError, match="a path, bytes or"):
        read(onnx.GraphProto())


def test_a_model_cut_anywhere_is_truncated():
    whole = weights(2000).SerializeToString()
    for end in [*range(1, 40), 4000, *range(len(whole) - 30, len(whole))]:
        with pytest.raises(ModelError, match="truncated"):
            read(whole[:end])


def test_damaged_bytes_raise_nothing_but_model_errors():
    model = parse("g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    whole, rng, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        try:
            source = read(damaged)
            if all(port.shape and not port.containers for port in source.inputs):
                source.build(None)
        except ModelError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "shorter than its shape: 8 bytes, not 12"),
        ({"dims": [9000], "raw_data": bytes(8000)}, "shorter than its shape"),
        ({"dims": [3], "float_data": [1]}, "shorter than its shape: 1 elements, not 3"),
        ({"dims": [-1]}, "negative size"),
        ({"dims": [1 << 40, 1 << 40]}, "past the limit"),
        ({"dims": [1] * 33, "float_data": [1]}, "past the limit of 32"),
    ],
)
def test_tensors_that_do_not_fit_their_shape(fields, message):
    with pytest.raises(ModelError, match=message):
        read(returning(TensorProto(name="w", data_type=1, **fields)).SerializeToString())


def test_a_mapped_file_may_be_replaced_but_not_rewritten(tmp_path):
    path = saved(weights(1 << 21), tmp_path / "m.onnx")
    before = read(path)
    saved(weights(1 << 22), tmp_path / "new.onnx").replace(path)
    assert evaluated(before)[0][-1] == (1 << 21) - 1
    after = read(path)
    os.truncate(path, 10)
    with pytest.raises(ModelError, match="has changed since the model was compiled"):
        after.build(None)


@pytest.mark.parametrize("location", [None, "w.bin"])
@pytest.mark.parametrize("rows", [1 << 19, 3])
def test_a_program_outlives_its_overwritten_file(tmp_path, location, rows):
    def write(table):
        model = parse("g (int64[n] i) => (float[n, 4] y) { y = Gather(w, i) }", w=table)
        if location:
            onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
            model.graph.initializer[0].ClearField("raw_data")
            (tmp_path / location).write_bytes(table.tobytes())
        return saved(model, tmp_path / "m.onnx")

    program = planish.compile(write(np.ones((1 << 19, 4), np.float32)))
    write(np.zeros((rows, 4), np.float32))
    assert program.run({"i": np.int64([0, -1])})["y"].all()
    with pytest.raises(ModelError, match="has changed"):
        program.save(tmp_path / "m.planish")


def test_a_checksum_is_of_the_file_or_of_the_tensor(tmp_path):
    data = np.float32([1, 2, 3, 4, 5]).tobytes()
    (tmp_path / "w.bin").write_bytes(data)

    def checked(summed):
        checksum = hashlib.sha1(summed).hexdigest()
        return read(saved(external("w.bin", checksum=checksum), tmp_path / "m.onnx"))

    for summed in (data, data[:16]):
        assert evaluated(checked(summed))[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(ModelError, match="does not match its checksum"):
        checked(b"other")


def test_too_many_nodes_are_refused_before_any_is_read(monkeypatch):
    model = weights(1)
    model.graph.MergeFromString(b"\x0a\x00" * (MOST_NODES + 1))
    monkeypatch.delattr("planish.frontends.onnx.model.Reader")
    for form in (model, model.SerializeToString()):
        with pytest.raises(ModelError, match="past the limit of 1,000,000"):
            read(form)


@pytest.mark.parametrize(
    "node", ["Reshape(x, s)", "Expand(x, s)", "Unsqueeze(x, s)", "ConstantOfShape(s)", "Tile(x, s)"]
)
def test_a_huge_rank_is_refused_before_it_is_built(node):
    model = parse(f"g (float[1] x) => (y) {{ y = {node} }}", s=np.ones(200_000, np.int64))
    with pytest.raises(ModelError, match="past the limit"):
        read(model).build(None)
