"""Constants, shapes, and tensors that are made from sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from planish.errors import ModelError
from planish.frontends.dataflow.importer import Scope
from planish.frontends.tensorflow.operators.checks import require_all
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir import expr
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import only_element, only_size, require_rank
from planish.ops.core import creation, elementwise, padding, parts, randomness


@operator("Const")
def const(*, value: Array, scope: Scope) -> Tensor:
    if value.size > 1 and not any(value.strides):
        return elementwise.broadcast_to(scope.graph.constant(value.flat[0]), value.shape)
    return scope.graph.constant(value, name=scope.graph.origin)


@operator("Shape")
def shape(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return creation.vector(x.graph, x.shape, dtype_named(out_type))


@operator("ShapeN")
def shapes(*tensors: Tensor, out_type: str = "int32") -> list[Tensor]:
    return [shape(x, out_type=out_type) for x in tensors]


@operator("Size")
def size(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return creation.full(x.graph, (), dtype_named(out_type), x.size)


@operator("Rank")
def rank(x: Tensor) -> Tensor:
    return x.graph.constant(x.rank, DType.int32)


@operator("BroadcastArgs")
def broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    sizes = elementwise.broadcast_shapes(a.graph, a.graph.sizes(a), a.graph.sizes(b))
    return creation.vector(a.graph, sizes, a.dtype)


@operator("Fill")
def fill(sizes: Tensor, value: Tensor) -> Tensor:
    return creation.full(value.graph, value.graph.sizes(sizes), value.dtype, only_element(value))


@family({"ZerosLike": 0, "OnesLike": 1})
def full_like(value: int, x: Tensor) -> Tensor:
    return creation.full(x.graph, x.shape, x.dtype, value)


@family({"RandomUniform": randomness.uniform, "RandomStandardNormal": randomness.normal})
def random(
    draw: Callable[..., Tensor], shape: Tensor, *, dtype: str, seed: int = 0, seed2: int = 0
) -> Tensor:
    """The numbers are not those that TensorFlow would draw."""
    graph, both = shape.graph, seed ^ seed2 if seed or seed2 else None
    return draw(graph, graph.sizes(shape), dtype_named(dtype), 0, 1, both)


@operator("Range")
def range_of(start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    def is_valid(first: Expr, end: Expr, by: Expr) -> Expr:
        return ((by > 0) & (first <= end)) | ((by < 0) & (first >= end))

    flag = elementwise.pointwise(is_valid, start, limit, step, dtype=DType.bool)
    require_all(flag, "the step of a range must lead from its start to its limit")
    return creation.arange(start, limit, step, divide_wide=False)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    return creation.one_hot(indices, only_size(depth), axis, off, on)


@operator("MatrixBandPart")
def matrix_band_part(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """A negative count of diagonals keeps them all."""
    require_rank(x, 2)
    for count, upper in ((below, True), (above, False)):
        kept = expr.cast(only_element(count), DType.int64)
        size = x.shape[-2 if upper else -1]
        fits = x.graph.map((), DType.bool, lambda: kept <= size)
        require_all(fits, "the band has more diagonals than the matrix")
        kept = expr.select(kept < 0, size, kept)
        x = padding.triangle(x, -kept if upper else kept, upper=upper)
    return x


@operator("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(diagonal: Tensor, *options: Tensor, align: str = "RIGHT_LEFT") -> Tensor:
    """The options are which diagonal it is, the counts of rows and of columns, and the fill."""
    graph, length = diagonal.graph, diagonal.shape[-1]
    offset = _one_offset(options)
    asked = [only_size(count) for count in options[1:3]] or [-1, -1]
    least = length - min(offset, 0), length + max(offset, 0)
    sizes = [size if count == -1 else count for count, size in zip(asked, least, strict=True)]
    sizes = [length + abs(offset)] * 2 if asked == [-1, -1] else sizes
    fill = only_element(options[3]) if options else 0
    rest = creation.full(graph, [*diagonal.shape[:-1], *sizes], diagonal.dtype, fill)
    return parts.with_diagonal(rest, diagonal, offset, -2, -1)


@operator("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def set_diag(x: Tensor, diagonal: Tensor, *options: Tensor, align: str = "RIGHT_LEFT") -> Tensor:
    return parts.with_diagonal(x, diagonal, _one_offset(options), -2, -1)


@operator("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diag_part(x: Tensor, *options: Tensor, align: str = "RIGHT_LEFT") -> Tensor:
    return parts.diagonal(x, _one_offset(options), -2, -1)


def _one_offset(options: Sequence[Tensor]) -> int:
    offsets = options[0].graph.ints(options[0]) if options else [0]
    if len(set(offsets)) != 1:
        raise ModelError(f"a band of diagonals, k = {offsets}, is not supported")
    return offsets[0]
