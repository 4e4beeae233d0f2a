"""Writes a program to a file, and takes its variants back out of one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planish.backends.device import Code, Device, SavingDevice
from planish.errors import InputError
from planish.ir.graph import Graph, Node, Sealed, Segment
from planish.ir.signature import Describable, Source
from planish.runtime.variant import Variant
from planish.saved import archive, objects
from planish.saved.schema import store_ports


def save(
    path: str | os.PathLike[str], source: Source, device: Device, variants: Sequence[Variant]
) -> None:
    if not isinstance(source, Describable):
        raise InputError("a program from this kind of model cannot be saved")
    front_end, model = source.describe()
    head = {
        "front_end": front_end,
        "device": device.name.partition(":")[0],
        "inputs": store_ports(source.inputs),
        "overridable": store_ports(source.overridable),
        "outputs": store_ports(source.outputs),
    }
    sections: dict[str, Any] = {"program": head}
    if isinstance(device, SavingDevice) and variants:
        sections[_native_section(device)] = objects.store([_parts(v, device) for v in variants])
    archive.write(path, sections | {"model": model})


def restore_variants(file: archive.Archive, device: Device) -> list[Variant]:
    """Return none unless this compiler made them, and their code can run here."""
    if not isinstance(device, SavingDevice) or _native_section(device) not in file:
        return []
    variants = []
    for weights, graph, assumptions, exported in objects.restore(file[_native_section(device)]):
        code: dict[Segment, Code] = {}
        for segment, data in exported.items():
            restored = device.restore(segment, data)
            if restored is None:
                break
            code[segment] = restored
        else:
            variants.append(Variant(graph, assumptions, device, code, weights))
    return variants


def _native_section(device: Device) -> str:
    return f"native {device.name} {objects.fingerprint()}"


def _parts(variant: Variant, device: SavingDevice) -> tuple[Any, ...]:
    exported: dict[Segment, Any] = {}

    def sealed(node: Node) -> Node:
        if not isinstance(node, Segment):
            return node.with_graphs(without_kernels)
        shell = Sealed.of(node)
        exported[shell] = device.export(variant.code[node])
        return shell

    def without_kernels(graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(map(sealed, graph.nodes)), constants={})

    return variant.weights, without_kernels(variant.graph), variant.assumptions, exported
