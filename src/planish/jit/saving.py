"""Writes a program to a file, and takes its variants back out of one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from planish.errors import InputError
from planish.executable.saved import archive, objects
from planish.executable.saved.schema import store_ports, store_precision
from planish.executable.signature import Describable, Source
from planish.ir.dtypes import Array
from planish.ir.graph import Graph, Sealed
from planish.jit.variant import Variant, segments_of
from planish.numerics.precision import Precision
from planish.runtime.device import Device, SavingDevice


def save(
    path: str | os.PathLike[str],
    source: Source,
    device: Device,
    variants: Sequence[Variant],
    precision: Precision | None,
) -> None:
    if not isinstance(source, Describable):
        raise InputError("a program from this kind of model cannot be saved")
    front_end, model = source.describe()
    head = {
        "front_end": front_end,
        "device": _kind(device),
        "inputs": store_ports(source.inputs),
        "overridable": store_ports(source.overridable),
        "outputs": store_ports(source.outputs),
        "precision": store_precision(precision),
    }
    sections: dict[str, Any] = {"program": head}
    if isinstance(device, SavingDevice) and variants:
        sections[_native_section(device)] = objects.store([_parts(v, device) for v in variants])
    archive.write(path, sections | {"model": model})


def restore_variants(file: archive.Archive, device: Device) -> list[Variant]:
    """Return those that this compiler made, and whose code can run here."""
    if not isinstance(device, SavingDevice) or _native_section(device) not in file:
        return []
    variants = []
    tensors: dict[object, Any] = {}

    def on_device(array: Array) -> Any:
        """Variants share weights, which the file holds once."""
        if array.dtype.hasobject:
            return array
        key = array.ctypes.data, array.dtype, array.shape
        if key not in tensors:
            tensors[key] = device.restore_weight(array)
        return tensors[key]

    for weights, graph, guards, exported in objects.restore(file[_native_section(device)]):
        restored = {segment: device.restore(segment, data) for segment, data in exported.items()}
        code = {segment: each for segment, each in restored.items() if each is not None}
        if len(code) == len(restored):
            weights = {value: on_device(array) for value, array in weights.items()}
            variants.append(Variant(graph, guards, device, code, weights))
    return variants


def _kind(device: Device) -> str:
    return device.name.partition(":")[0]


def _native_section(device: Device) -> str:
    return f"native {_kind(device)} {objects.fingerprint()}"


def _parts(variant: Variant, device: SavingDevice) -> tuple[Any, ...]:
    shells = {segment: Sealed.of(segment) for segment in segments_of(variant.graph)}
    exported = {shell: device.export(variant.code[segment]) for segment, shell in shells.items()}
    weights = {value: variant.device.download(x) for value, x in variant.weights.items()}
    return weights, _sealed(shells, variant.graph), variant.guards, exported


def _sealed(shells: Mapping[Any, Sealed], graph: Graph) -> Graph:
    inner = partial(_sealed, shells)
    nodes = tuple(shells.get(node) or node.with_graphs(inner) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants={})
