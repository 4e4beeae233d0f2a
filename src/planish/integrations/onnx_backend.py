"""Implements `planish.backend`, the `onnx.backend` interface."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from planish.errors import DeviceError, InputError, ModelError
from planish.frontends.onnx.registry import NEWEST_OPSETS
from planish.frontends.onnx.source import OnnxSource
from planish.jit.compiler import compile
from planish.jit.devices import open_device
from planish.jit.program import Program

_TOLERANCES = ("rtol", "atol")
"""onnx's test runner passes on its own settings."""


class _Prepared(BackendRep):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._results = namedtupledict("Outputs", [port.name for port in program.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Take the inputs by name, in order, or the only one; return the outputs in order."""
        for name in options:
            raise InputError(f"run has no option {name!r}")
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self._program.inputs]
            if len(given) != len(names):
                raise InputError(f"{len(given)} inputs were given, but the model takes {names}")
            inputs = dict(zip(names, given, strict=True))
        results = self._program.run(inputs)
        return self._results(*(results[port.name] for port in self._program.outputs))


def prepare(model: Any, device: str = "CPU", **options: Any) -> BackendRep:
    """`options` are those of `planish.compile`."""
    options = {name: value for name, value in options.items() if name not in _TOLERANCES}
    for name in options.keys() - inspect.signature(compile).parameters.keys():
        raise InputError(f"planish.compile has no option {name!r}")
    return _Prepared(compile(model, str(device).lower(), **options))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on an array for each input that it names, by default in the newest opset."""
    names = [name for name in node.input if name]
    if len(inputs) > len(names):
        raise InputError(f"{len(inputs)} inputs were given, but the node takes {names}")
    feeds = dict(zip(names, map(np.asarray, inputs), strict=False))
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(node.domain, opset_version or NEWEST_OPSETS.get(node.domain, 1))
    graph = helper.make_graph([node], node.op_type, ports, results)
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)


def supports_device(device: str) -> bool:
    try:
        open_device(str(device).lower())
    except DeviceError:
        return False
    return True


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Tell whether the model can be read, and all its operators are supported."""
    try:
        OnnxSource(model, {}, options.get("outputs"))
    except ModelError:
        return False
    return supports_device(device)
