"""One claimed part of a model: its program, and the native drivers of that program's variants."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from planish.backends.cpu.codegen.objects import compile_function
from planish.errors import ModelError
from planish.executable.cpu.abi import KERNEL_NAME
from planish.executable.signature import fits
from planish.export import memory
from planish.export.abi import Instance, Tensor
from planish.export.driver import define_driver
from planish.export.systems import new_module
from planish.frontends.onnx.model import Model
from planish.frontends.onnx.source import OnnxSource
from planish.integrations.onnxruntime.provider.compute import PART_WORDS, Part
from planish.integrations.onnxruntime.provider.graphs import untyped
from planish.ir.dtypes import Array
from planish.jit.compiler import compile_source
from planish.runtime.cpu.device import CpuDevice
from planish.runtime.cpu.loader import load
from planish.runtime.cpu.memory import address_of, words_at
from planish.runtime.cpu.threads import POOL
from planish.runtime.variant import Variant
from planish.system.floating_point import default_floating_point


class _LoadedDriver:
    def __init__(self, variant: Variant, device: CpuDevice) -> None:
        module = new_module(device.target)
        memory.define_routines(module)
        weights = {value: address_of(x) for value, x in variant.weights.items()}
        driver = define_driver(module, KERNEL_NAME, variant.executable, weights, is_public=True)
        image, start = compile_function(str(module), device.target)
        code, kernels = load(image), driver.image and load(driver.image)
        self.threads = POOL.grow(device.threads, driver.worker) if driver.worker else 1
        self.words = (
            code.address + start,
            kernels.address if kernels else 0,
            address_of(driver.tables),
        )
        self._kept = variant, driver, code, kernels


class CompiledPart:
    """`inputs` and `outputs` are the fused node's. `options` are those of `compile_source`."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[str],
        outputs: Sequence[str],
        device: CpuDevice,
        options: Mapping[str, str],
    ) -> None:
        ports = model.graph.inputs
        if missing := [port.name for port in ports if port.name not in inputs]:
            raise ModelError(f"ONNX Runtime does not pass {missing} to the part that uses them")
        self._model = replace(model, graph=replace(model.graph, outputs=untyped(outputs)))
        self._device, self._options, self._lock = device, options, threading.Lock()
        self._places = np.array(
            [len(ports), *(inputs.index(port.name) for port in ports)], np.int64
        )
        self._drivers: dict[Variant, _LoadedDriver] = {}
        self._retired: list[Any] = []
        self._compile()
        self._load()

    def _compile(self) -> None:
        with default_floating_point():
            source = OnnxSource(self._model, {}, None)
            self._program = compile_source(source, self._device, **self._options)

    def _load(self) -> None:
        self._drivers = {
            variant: self._drivers.get(variant) or _LoadedDriver(variant, self._device)
            for variant in self._program._variants
        }

    def attach(self, address: int, api: int) -> None:
        """Fill in a new `Part`."""
        self._words = words = (ctypes.c_int64 * PART_WORDS).from_address(address)
        words[Part.api], words[Part.inputs] = api, address_of(self._places)
        words[Part.instance + Instance.pool] = POOL.address
        self._publish()

    def _publish(self) -> None:
        """Calls may still be reading the last list, so it is kept until none is running."""
        words, drivers = self._words, [*self._drivers.values()]
        listed = np.array([len(drivers), *(word for x in drivers for word in x.words)], np.int64)
        threads = Part.instance + Instance.threads
        words[threads] = max(words[threads], 1, *(driver.threads for driver in drivers))
        with threading.Lock():  # A fence, so that the count below is read after this is seen.
            words[Part.variants] = address_of(listed)
        self._retired = [*(self._retired if words[Part.running] else ()), (listed, drivers)]

    def specialise(self, inputs: int) -> None:
        """Compile for a call that no variant suits. `inputs` is the address of its `Tensor`s."""
        graph = self._model.graph
        records = words_at(inputs, len(graph.inputs) * len(Tensor)).reshape(-1, len(Tensor))
        pairs = zip(graph.inputs, records.tolist(), strict=True)
        feeds = {port.name: _viewed(record, port.dtype) for port, record in pairs}
        with self._lock:
            if not all(fits(feeds[port.name].shape, port) for port in self._model.graph.inputs):
                # The shapes that a model states for its inner values are only hints.
                ports = [replace(port, shape=None) for port in graph.inputs]
                self._model = replace(self._model, graph=replace(graph, inputs=ports))
                self._compile()
            self._program._compile_for(feeds)
            self._load()
            self._publish()


def _viewed(record: Sequence[int], dtype: Any) -> Array:
    shape = words_at(record[Tensor.shape], record[Tensor.rank]).tolist()
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(record[Tensor.data]))
