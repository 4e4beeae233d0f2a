"""NodeArg and ModelMetadata, which describe a session's model."""

from __future__ import annotations

from dataclasses import dataclass, field

from planish.executable.signature import Port, Source
from planish.frontends.saved import SavedSource
from planish.ir.dtypes import Container, DType
from planish.jit.file_cache import OnnxFile
from planish.jit.quantizing import QuantizedSource

_ELEMENT_NAMES = {
    None: "undefined",
    DType.float4_e2m1fn: "float4e2m1",
    DType.float6_e2m3fn: "float6e2m3",
    DType.float6_e3m2fn: "float6e3m2",
    DType.float8_e8m0fnu: "float8e8m0",
    DType.float32: "float",
    DType.float64: "double",
}

_CONTAINER_TYPES = {
    Container.sequence: "seq({})",
    Container.optional: "optional({})",
    Container.integer_map: "map(int64,{})",
    Container.string_map: "map(string,{})",
}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    domain: str = ""
    version: int = 0
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def node_arg(port: Port) -> NodeArg:
    dtype = None if port.dtype is None else DType.of(port.dtype)
    described = f"tensor({_ELEMENT_NAMES.get(dtype, str(dtype).replace('_', ''))})"
    for container in reversed(port.containers):
        described = _CONTAINER_TYPES[container].format(described)
    is_tensor = set(port.containers) <= {Container.optional}
    return NodeArg(port.name, described, list(port.shape or ()) if is_tensor else [])


def metadata_of(source: Source) -> ModelMetadata:
    """Return a model's metadata, which only an ONNX model has."""
    source = source.original if isinstance(source, QuantizedSource) else source
    if isinstance(source, OnnxFile) or (
        isinstance(source, SavedSource) and source.front_end == "onnx"
    ):
        source = source.original
    return ModelMetadata(**getattr(source, "about", {}))
