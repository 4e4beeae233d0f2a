"""Reading and writing at indices that are data. A negative index never counts from the end."""

from __future__ import annotations

from planish.frontends.tensorflow.operators.checks import require_all
from planish.frontends.tensorflow.operators.views import only_int
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import one_of, only_size, require_rank, same_shape
from planish.ops.core import creation, indexing, selection, views
from planish.ops.core.elementwise import apply, cast
from planish.ops.core.scatter import scatter


@operator("GatherV2")
def gather(x: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch_rank = batch_dims + indices.rank * (batch_dims < 0)
    return indexing.gather_batched(x, indices, only_int(axis), batch_rank)


@operator("Gather")
def gather_rows(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch_rank = batch_dims + indices.rank * (batch_dims < 0)
    return indexing.gather_batched(x, indices, batch_rank, batch_rank)


def _check_policy(bad_indices_policy: str) -> None:
    one_of("bad_indices_policy", bad_indices_policy, "", "DEFAULT", "ERROR")


@operator("GatherNd")
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    _check_policy(bad_indices_policy)
    shape, locate = indexing.by_tuples(x, indices)
    return x.graph.map(
        shape, x.dtype, lambda *index: indexing.checked_load(x, locate(*index), from_end=False)
    )


@family({"TensorScatterUpdate": None, "TensorScatterAdd": Op.add, "TensorScatterSub": Op.sub})
@family({"TensorScatterMax": Op.max, "TensorScatterMin": Op.min})
def scatter_into(
    op: Op | None, x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str = ""
) -> Tensor:
    _check_policy(bad_indices_policy)
    shape, locate = indexing.by_tuples(x, indices)
    same_shape(x.graph, updates.shape, shape, "the shapes of the updates and of their places")
    if op is Op.sub:
        op, updates = Op.add, apply(Op.neg, updates)
    return scatter(x, updates, locate, op, from_end=False)


@operator("ScatterNd")
def scatter_nd(
    indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str = ""
) -> Tensor:
    zeros = creation.full(shape.graph, shape.graph.sizes(shape), updates.dtype, 0)
    return scatter_into(Op.add, zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@family({"UnsortedSegmentSum": Op.add, "UnsortedSegmentProd": Op.mul})
@family({"UnsortedSegmentMax": Op.max, "UnsortedSegmentMin": Op.min})
def unsorted_segments(op: Op, x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    """What belongs to a negative segment is dropped."""
    graph, rank = x.graph, segments.rank
    same_shape(graph, segments.shape, x.shape[:rank], "the shapes of segments and of their data")
    least, most = creation.finite_limits(x.dtype)
    empty = {Op.add: 0, Op.mul: 1, Op.max: least, Op.min: most}[op]
    start = creation.full(graph, [only_size(count), *x.shape[rank:]], x.dtype, empty)

    def locate(*index: Dim) -> list[Dim | Expr]:
        return [segments[index[:rank]], *index[rank:]]

    return scatter(start, x, locate, op, only=lambda *i: segments[i[:rank]] >= 0, from_end=False)


@operator("SegmentSum")
def segment_sum(x: Tensor, segments: Tensor) -> Tensor:
    """The segments are sorted, so the last tells how many there are."""
    require_rank(segments, 1, 1)
    rising = x.graph.map(
        segments.shape, DType.bool, lambda i: segments[i] >= segments.padded([i - 1])
    )
    require_all(rising, "the segments must be sorted, and not negative")
    count = creation.full(x.graph, (), segments.dtype, segments.padded([segments.size - 1], -1) + 1)
    return unsorted_segments(Op.add, x, segments, count)


@operator("InvertPermutation")
def invert_permutation(order: Tensor) -> Tensor:
    require_rank(order, 1, 1)
    places = order.graph.map(order.shape, order.dtype, lambda i: i)
    inverse = scatter(places, places, lambda i: [order[i]], from_end=False)
    found = indexing.gather_batched(order, inverse, 0, 0)
    require_all(apply(Op.eq, found, places), "the input is not a permutation")
    return inverse


@operator("Where")
def where(condition: Tensor) -> Tensor:
    return views.transpose(selection.nonzero(condition), [1, 0])


@operator("Unique", outputs=("y", "idx"))
def unique(x: Tensor, *, out_idx: str = "int32") -> tuple[Tensor, Tensor]:
    require_rank(x, 1, 1)
    found = selection.unique(x, 0, ascending=False, same=expr.equal)
    return found.values, cast(found.inverse, dtype_named(out_idx))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    return indexing.reverse_sequences(x, lengths, batch_dim, seq_dim)
