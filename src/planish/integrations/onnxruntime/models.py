"""Applies the session options that change a model's weights or write it out."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planish.errors import InputError
from planish.executable.saved.archive import is_archive
from planish.frontends.files import Files
from planish.frontends.formats import framework_of
from planish.frontends.onnx.tensors import dtype_of
from planish.frontends.onnx.wire import IN_PLACE
from planish.integrations.onnxruntime import probes
from planish.integrations.onnxruntime.options import config_entry
from planish.ir.dtypes import Array
from planish.system.disk import replacing

if TYPE_CHECKING:
    import onnx

_FOLDER = "session.model_external_initializers_file_folder_path"


def with_options(model: Any, options: Any) -> Any:
    """Return what to compile: `model` itself, unless the options change its weights."""
    is_foreign, folder = probes.is_onnxruntime(options), config_entry(options, _FOLDER)
    shared, external, in_memory = (
        getattr(options, name, {}) for name in ("_shared", "_external", "_files")
    )
    copy_path = getattr(options, "optimized_model_filepath", "")
    has_weights = bool(shared or external or in_memory)
    if not (is_foreign or folder or has_weights or copy_path):
        return model
    if is_archive(model) or (isinstance(model, str | os.PathLike) and framework_of(model)):
        if has_weights or copy_path:
            raise InputError("added initializers and optimized_model_filepath need an ONNX model")
        return model
    from planish.frontends.onnx.model import convert, parse  # A cached start needs no reader.

    proto, files, data = parse(model)
    tensors = {tensor.name: tensor for tensor in _initializers(proto.graph)}
    has_files = any(map(_is_external, tensors.values()))
    if is_foreign:
        shared = probes.added_initializers(options, list(tensors), has_files and not folder)
    # One SessionOptions may serve several models, so a shared weight need not be in this one.
    supplied = {name: array for name, array in shared.items() if name in tensors} | external
    _check_fit(supplied, tensors)
    if copy_path:
        if supplied or has_files or copy_path.endswith(".ort"):
            raise InputError(
                "optimized_model_filepath cannot be set for a .ort file, or with added or external "
                "weights. To keep a compiled model, use planish.compile(model).save(path)"
            )
        _write(copy_path, data or proto.SerializeToString())
    if not (supplied or folder or in_memory):
        return model
    files = Files(Path(folder, "model.onnx").absolute()) if folder else files
    files.in_memory = in_memory
    return convert(proto, files, data, supplied=supplied)


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _initializers(attribute.g)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return any(each.key == "location" and each.value != IN_PLACE for each in tensor.external_data)


def _check_fit(supplied: Mapping[str, Array], tensors: Mapping[str, onnx.TensorProto]) -> None:
    for name, array in supplied.items():
        if name not in tensors:
            raise InputError(f"the options replace {name!r}, but the model has no such initializer")
        dtype, shape = dtype_of(tensors[name].data_type).numpy, list(tensors[name].dims)
        if (array.dtype, list(array.shape)) != (dtype, shape):
            given = f"{array.dtype}{list(array.shape)}"
            raise InputError(
                f"initializer {name!r} is {dtype}{shape}, but the options give {given}"
            )


def _write(path: str, contents: bytes | memoryview) -> None:
    """planish optimises below ONNX's level, so the optimised model is the model itself."""
    try:
        with replacing(path) as file:
            file.write(contents)
    except OSError as error:
        raise InputError(f"cannot write optimized_model_filepath {path!r}: {error}") from None
