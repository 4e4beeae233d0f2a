"""From a model to a program: a front end, the passes, a back end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from planish.executable.signature import Source
from planish.frontends import checked_options, read
from planish.frontends.formats import framework_of
from planish.frontends.saved import SavedSource
from planish.jit.devices import open_device
from planish.jit.file_cache import OnnxFile
from planish.jit.program import Program
from planish.jit.quantizing import quantized
from planish.numerics.precision import Precision
from planish.runtime.device import Device
from planish.system.floating_point import default_floating_point


def compile(
    model: object,
    device: str = "cpu",
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    threads: int | None = None,
    quantize: str | None = None,
) -> Program:
    """Compile a model to native code.

    Args:
        model: a path to an ONNX or .pt2 file, a TensorFlow .pb or SavedModel, or MXNet's
            NAME-symbol.json; the bytes of an ONNX file; an `onnx.ModelProto`; or a
            `torch.export.ExportedProgram`.
        device: "cpu", "cuda" or "cuda:N".
        shapes: fixed shapes for some inputs, by name. Others keep their dynamic dimensions.
        outputs: the names of the tensors to return; by default, the model's outputs.
        precision: None, to compute in the model's own types; or "float16" or "bfloat16", for
            the operands of its float32 matmuls, convolutions and attention; or "tf32", which
            only NVIDIA GPUs from sm_80 on heed.
        threads: how many CPU threads a run uses; by default, what affinity and cgroup allow.
        quantize: "int8", "int4" or "fp8", to round the weights of matmuls and embeddings to that
            type. It needs no data.
    """
    target = open_device(device, threads)
    with default_floating_point():
        return compile_source(open_source(model, shapes, outputs), target, precision, quantize)


def open_source(
    model: object, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None
) -> Source:
    """Like `read`, but an ONNX file is not parsed until the cache has missed."""
    if isinstance(model, str | os.PathLike) and framework_of(model) is None:
        path, names = Path(os.fsdecode(model)).absolute(), checked_options(shapes, outputs)
        return OnnxFile(path, shapes or {}, names)
    return read(model, shapes, outputs)


def compile_source(
    source: Source, device: Device, precision: str | None = None, quantize: str | None = None
) -> Program:
    chosen = precision_for(source, precision, device.multiplies_narrow)
    return Program(quantized(source, quantize), device, precision=chosen)


def precision_for(source: Source, name: str | None, activations: bool) -> Precision | None:
    """Unless another is named, a saved program keeps its own."""
    saved = source.precision(activations) if isinstance(source, SavedSource) else None
    asked = None if name is None else Precision.named(name, activations)
    return saved if asked is None or (saved and saved.dtype is asked.dtype) else asked
