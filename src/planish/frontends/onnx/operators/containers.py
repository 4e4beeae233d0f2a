"""Decoders of sequences and optionals."""

from __future__ import annotations

from planish.errors import ModelError
from planish.executable.signature import Port
from planish.frontends.onnx.importer import Subgraph
from planish.frontends.onnx.registry import Context, operator
from planish.frontends.onnx.tensors import dtype_of
from planish.ir.dtypes import DType
from planish.ir.forms import Form
from planish.ops.builder import Tensor
from planish.ops.checks import only_size
from planish.ops.core import containers

operator("SequenceLength", boxes=True)(containers.length)
operator("OptionalGetElement", boxes=True)(containers.content)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1, node: Context) -> Tensor:
    return containers.sequence(node.graph, dtype_of(dtype))


@operator("SequenceConstruct", boxes=True)
def sequence_construct(first: Tensor, *others: Tensor) -> Tensor:
    return containers.sequence(first.graph, first.dtype, [first, *others])


@operator("SequenceAt", boxes=True)
def sequence_at(x: Tensor, position: Tensor) -> Tensor:
    return containers.item(x, only_size(position))


@operator("SequenceInsert", boxes=True)
def sequence_insert(x: Tensor, new: Tensor, position: Tensor | None = None) -> Tensor:
    return containers.insert(x, new, None if position is None else only_size(position))


@operator("SequenceErase", boxes=True)
def sequence_erase(x: Tensor, position: Tensor | None = None) -> Tensor:
    return containers.erase(x, -1 if position is None else only_size(position))


@operator("ConcatFromSequence", boxes=True)
def concat_from_sequence(x: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    return containers.join(x, axis, new_axis=bool(new_axis))


@operator("SplitToSequence", strings=True)
def split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    if sizes is None:
        return containers.split(x, axis, x.graph.constant(1, DType.int64), keep_axis=bool(keepdims))
    return containers.split(x, axis, sizes, keep_axis=True)


@operator("SequenceMap", boxes=True)
def sequence_map(first: Tensor, *others: Tensor, body: Subgraph) -> list[Tensor]:
    return containers.map_over(body, first, others)


@operator("Optional", boxes=True)
def optional(x: Tensor | None = None, *, type: Port | None = None, node: Context) -> Tensor:
    if x is not None:
        return containers.optional(x)
    if type is None or type.dtype is None:
        raise ModelError("an empty optional needs a type")
    return containers.nothing(node.graph, Form(DType.of(type.dtype), (), type.containers))


@operator("OptionalHasElement", boxes=True)
def optional_has_element(x: Tensor | None = None, *, node: Context) -> Tensor:
    return node.graph.constant(False) if x is None else containers.has_content(x)
