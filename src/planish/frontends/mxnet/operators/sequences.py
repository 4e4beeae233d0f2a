"""Recurrent layers, the matmuls of attention, and sequences of several lengths."""

from __future__ import annotations

from planish.frontends.limits import check_part_count
from planish.frontends.mxnet.operators.arithmetic import divide_by_root_of_size
from planish.frontends.mxnet.registry import operator
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of, require_rank, same_shape
from planish.ops.core import creation, indexing, linear, views
from planish.ops.core.elementwise import cast
from planish.ops.nn import recurrent_stacks
from planish.ops.nn.recurrent_stacks import Direction


def _lengths(x: Tensor, lengths: Tensor | None, axis: int) -> Tensor:
    one_of("axis", axis, 0, 1)
    require_rank(x, 2)
    steps, batch = x.shape[axis], x.shape[1 - axis]
    if lengths is None:
        return creation.full(x.graph, [batch], DType.int64, steps)
    same_shape(x.graph, lengths.shape, [batch], "the counts of lengths and of sequences")
    return cast(lengths, DType.int64)


@operator("SequenceMask")
def sequence_mask(
    x: Tensor,
    lengths: Tensor | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Tensor:
    ends = _lengths(x, lengths, axis)
    return x.graph.map(
        x.shape, x.dtype, lambda *i: expr.select(ends[i[1 - axis]] > i[axis], x[i], value)
    )


@operator("SequenceLast")
def sequence_last(
    x: Tensor, lengths: Tensor | None = None, *, use_sequence_length: bool = False, axis: int = 0
) -> Tensor:
    ends, steps = _lengths(x, lengths, axis), views.move_axis(x, axis, 0)

    def element(item: Dim, *rest: Dim) -> Expr:
        return indexing.checked_load(steps, [ends[item] - 1, item, *rest], from_end=False)

    return x.graph.map(steps.shape[1:], x.dtype, element)


@operator("SequenceReverse")
def sequence_reverse(
    x: Tensor, lengths: Tensor | None = None, *, use_sequence_length: bool = False, axis: int = 0
) -> Tensor:
    one_of("axis", axis, 0)
    return indexing.reverse_sequences(x, _lengths(x, lengths, 0), 1, 0)


@operator("RNN", outputs=("output", "state_output", "statecell_output"))
def rnn(
    x: Tensor,
    parameters: Tensor,
    *states: Tensor,
    mode: str,
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    p: float = 0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[Tensor]:
    """`x` is [steps, batch, features]. With no states, they start as zeros."""
    one_of("projection_size", projection_size, None)
    one_of("lstm_state_clip_min", lstm_state_clip_min, None)
    one_of("lstm_state_clip_max", lstm_state_clip_max, None)
    one_of("use_sequence_length", use_sequence_length, False)
    require_rank(x, 3, 3)
    check_part_count(num_layers)
    order, ways = choice("mode", mode, recurrent_stacks.GATE_ORDERS), 2 if bidirectional else 1
    shape = (num_layers * ways, x.shape[1], state_size)
    states = states or (creation.full(x.graph, shape, x.dtype, 0),) * (1 + (mode == "lstm"))
    for state in states:
        same_shape(x.graph, state.shape, shape, "the given and expected shapes of the states")
    directions = _unpacked(parameters, len(order) * state_size, state_size, num_layers, ways)
    return recurrent_stacks.run(mode, x, states, directions, ways)


def _unpacked(
    parameters: Tensor, rows: int, hidden: int, layers: int, ways: int
) -> list[Direction]:
    """The vector holds every weight before any bias."""
    count, later = layers * ways, (layers - 1) * ways * hidden
    features = dims.floordiv(parameters.size, rows * ways) - layers * (hidden + 2) - later
    depths = [n for k in range(count) for n in (features if k < ways else ways * hidden, hidden)]
    parts = views.split(parameters, 0, [rows * depth for depth in depths] + [rows] * 2 * count)
    weights = [views.reshape(part, [rows, n]) for part, n in zip(parts, depths, strict=False)]
    biases = parts[2 * count :]
    return [Direction(*weights[k : k + 2], *biases[k : k + 2]) for k in range(0, 2 * count, 2)]


def _projection(x: Tensor, heads: int, which: int, count: int) -> Tensor:
    """From [steps, batch, heads * count * width] to [batch, heads, steps, width]."""
    require_rank(x, 3, 3)
    apart = views.reshape(x, [*x.shape[:2], heads, count, dims.floordiv(x.shape[2], heads * count)])
    return views.move_axis(views.item_at(apart, 3, which), 0, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    scores = linear.matmul(divide_by_root_of_size(queries), views.move_axis(keys, 2, 3))
    return views.reshape(scores, [scores.shape[0] * scores.shape[1], *scores.shape[2:]])


def _mixed(values: Tensor, weights: Tensor) -> Tensor:
    weights = views.reshape(weights, values.shape[:2] + weights.shape[1:])
    mixed = views.move_axis(linear.matmul(weights, values), 2, 0)
    return views.reshape(mixed, [*mixed.shape[:2], dims.product(mixed.shape[2:])])


@operator("_contrib_interleaved_matmul_selfatt_qk")
def self_attention_scores(x: Tensor, *, heads: int) -> Tensor:
    return _scores(_projection(x, heads, 0, 3), _projection(x, heads, 1, 3))


@operator("_contrib_interleaved_matmul_selfatt_valatt")
def self_attention_values(x: Tensor, weights: Tensor, *, heads: int) -> Tensor:
    return _mixed(_projection(x, heads, 2, 3), weights)


@operator("_contrib_interleaved_matmul_encdec_qk")
def cross_attention_scores(queries: Tensor, memory: Tensor, *, heads: int) -> Tensor:
    return _scores(_projection(queries, heads, 0, 1), _projection(memory, heads, 0, 2))


@operator("_contrib_interleaved_matmul_encdec_valatt")
def cross_attention_values(memory: Tensor, weights: Tensor, *, heads: int) -> Tensor:
    return _mixed(_projection(memory, heads, 1, 2), weights)
