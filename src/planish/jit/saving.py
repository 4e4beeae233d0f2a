"""Writes a program to a file, and takes its variants back out of one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planish.errors import DeviceError, InputError
from planish.executable.executable import Executable
from planish.executable.saved import archive, objects
from planish.executable.saved.schema import store_ports, store_precision
from planish.executable.signature import Describable, Source
from planish.frontends.saved import SavedSource
from planish.ir.dtypes import Array
from planish.jit.devices import open_device
from planish.jit.quantizing import quantized
from planish.numerics.precision import Precision
from planish.runtime.device import Device
from planish.runtime.variant import Variant
from planish.system.disk import release_pages


class Restored(NamedTuple):
    """The arguments of a Program."""

    source: Source
    device: Device
    variants: Sequence[Variant]
    precision: Precision | None


def save(
    path: str | os.PathLike[str],
    source: Source,
    device: Device,
    variants: Sequence[Variant],
    precision: Precision | None,
    variables: Mapping[str, Array],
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
    if variables:
        sections["variables"] = [*variables.items()]
    if variants:
        sections[_native_section(device)] = objects.store([*map(_parts, variants)])
    archive.write(path, sections | {"model": model})


def restore(
    path: str | os.PathLike[str], device: str | None, threads: int | None = None, *, mmap: bool
) -> Restored:
    """With `mmap` the weights stay in the file's pages, so nothing may write into it."""
    file = archive.Archive(path)
    try:
        target = open_device(file["program"]["device"] if device is None else device, threads)
    except DeviceError as error:
        advice = f"; {file.name!r} also runs with the device 'cpu'" * (device is None)
        raise DeviceError(f"{error}{advice}") from None
    source, variants = SavedSource(file), _restore_variants(file, target, mmap=mmap)
    return Restored(quantized(source), target, variants, source.precision(target.multiplies_narrow))


def _restore_variants(file: archive.Archive, device: Device, *, mmap: bool) -> list[Variant]:
    """Return those that this compiler made, and whose code can run here."""
    if _native_section(device) not in file:
        return []
    variants = []
    tensors: dict[object, Any] = {}

    def on_device(array: Array) -> Any:
        """Variants share weights, which the file holds once."""
        if array.dtype.hasobject:
            return array
        key = array.ctypes.data, array.dtype, array.shape
        if key not in tensors:
            tensors[key] = device.restore_weight(array) if mmap else device.upload(array)
            release_pages(array)
        return tensors[key]

    for stored, weights in objects.restore(file[_native_section(device)]):
        if executable := restored(stored, device):
            weights = {value: on_device(array) for value, array in weights.items()}
            variants.append(Variant(executable, device, weights))
    file.check_unchanged()
    return variants


def _kind(device: Device) -> str:
    return device.name.partition(":")[0]


def _native_section(device: Device) -> str:
    return f"native {_kind(device)} {objects.fingerprint()}"


def _parts(variant: Variant) -> tuple[Any, ...]:
    device = variant.device
    weights = {value: device.download(x) for value, x in variant.weights.items()}
    return exported(variant.executable.sealed(prepared=True), device), weights


def exported(executable: Executable, device: Device) -> Executable:
    return replace(executable, code={k: device.export(x) for k, x in executable.code.items()})


def restored(executable: Executable, device: Device) -> Executable | None:
    """Return None if its code cannot run here."""
    code = {segment: device.restore(segment, x) for segment, x in executable.code.items()}
    return None if any(x is None for x in code.values()) else replace(executable, code=code)
