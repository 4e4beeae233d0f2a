"""Reads the weights that ONNX Runtime's own options hold.

Python cannot list a SessionOptions' initialisers or a RunOptions' adapters. So ONNX Runtime runs,
with those options, a model that only returns a placeholder for each weight: whatever comes back
in a placeholder's stead was supplied.
"""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from planish.errors import InputError
from planish.executable.signature import Port
from planish.frontends.onnx.tensors import element_type_of
from planish.frontends.onnx.wire import messages
from planish.ir.dtypes import Array, DType

_NO_FILES = {"enable_profiling": False, "optimized_model_filepath": ""}
_EXTERNAL = "planish.probe"
_BYTE = 2


def is_onnxruntime(options: object) -> bool:
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(options).__mro__)


def added_initializers(options: Any, names: Sequence[str], has_files: bool) -> dict[str, Array]:
    """`names` are those of a model's initialisers, and `has_files` whether any is external."""
    probe = _probe(dict.fromkeys(names, _BYTE))
    try:
        with _set(options, _NO_FILES), _with_external_data(probe, has_files) as model:
            return _supplied(_session(model, options), names, None)
    except Exception as error:  # Its errors have no common base.
        raise InputError(
            "planish cannot read the weights in these onnxruntime.SessionOptions. Only "
            "planish.SessionOptions can pass on add_external_initializers and "
            f"add_external_initializers_from_files_in_memory. ONNX Runtime said: {error}"
        ) from None


class Adapters:
    """Finds the values that a run's active LoRA adapters give to a model's optional inputs."""

    def __init__(self, ports: Sequence[Port]) -> None:
        types = {p.name: element_type_of(DType.of(p.dtype)) for p in ports if p.dtype is not None}
        options = importlib.import_module("onnxruntime").SessionOptions()
        self._names = list(types)
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._without, self._with = (
            _session(_probe(each, as_inputs=True).SerializeToString(), options)
            for each in ({}, types)
        )

    def feeds(self, options: Any) -> dict[str, Array]:
        # A model with no inputs is quick to run, and fails if any adapter is active.
        with contextlib.suppress(Exception):
            self._without.run(None, {}, options)
            return {}
        try:
            return _supplied(self._with, self._names, options)
        except Exception as error:
            raise InputError(f"the active LoRA adapter cannot be applied: {error}") from None


def _probe(types: Mapping[str, int], *, as_inputs: bool = False) -> Any:
    model = messages().ModelProto(ir_version=8, opset_import=[{"version": 13}])
    for name, element_type in {_EXTERNAL: _BYTE, **types}.items():
        model.graph.initializer.add(name=name, data_type=element_type, dims=[0])
        port = {"name": name, "type": {"tensor_type": {"elem_type": element_type}}}
        model.graph.output.add(**port)
        if as_inputs:
            model.graph.input.add(**port)
    return model


@contextlib.contextmanager
def _with_external_data(probe: Any, has_files: bool) -> Iterator[str | bytes]:
    """Options that hold files in memory refuse a model that needs any other file."""
    if not has_files:
        yield probe.SerializeToString()
        return
    tensor = probe.graph.initializer[0]
    tensor.dims[0], tensor.data_location = 1, tensor.EXTERNAL
    tensor.external_data.add(key="location", value=_EXTERNAL)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, _EXTERNAL).write_bytes(b"\0")
        (path := Path(folder, "probe.onnx")).write_bytes(probe.SerializeToString())
        yield str(path)


def _session(model: str | bytes, options: Any) -> Any:
    # The user may have put planish's class in the place of onnxruntime.InferenceSession.
    own = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    return own.InferenceSession(model, options, enable_fallback=0)


def _supplied(session: Any, names: Sequence[str], options: Any) -> dict[str, Array]:
    _, *values = session.run_with_ort_values([_EXTERNAL, *names], {}, options)
    pairs = zip(names, values, strict=True)
    return {name: value.numpy().copy() for name, value in pairs if value.shape() != [0]}


@contextlib.contextmanager
def _set(options: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)
