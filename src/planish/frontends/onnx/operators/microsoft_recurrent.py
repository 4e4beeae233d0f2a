"""Decoders of the com.microsoft operators that carry a state: those of Mamba and DeltaNet."""

from __future__ import annotations

from collections.abc import Callable

from planish.errors import ModelError
from planish.frontends.onnx.operators.microsoft_fused import microsoft, refuse
from planish.ir import dims, expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, float_dtype, one_of, require_rank, same_shape
from planish.ops.core import linear, reduction
from planish.ops.core.creation import full
from planish.ops.core.elementwise import cast, pointwise
from planish.ops.core.ragged import Ragged
from planish.ops.core.views import concat, item_at, reshape, split, transpose, unsqueeze
from planish.ops.nn import activations
from planish.ops.nn.activations import sigmoid, softplus
from planish.ops.nn.linear_attention import linear_attention

_FLOAT = DType.float32
_NORM_EPSILON = 1e-12
_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "none": lambda x: x,
    "silu": activations.swish,
    "swish": activations.swish,
}
_RULES = {
    # Whether each decays its state, and whether it follows the delta rule.
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@microsoft("CausalConvWithState")
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    one_of("ndim", ndim, 1)
    require_rank(x, 3)
    graph, given = x.graph, x.shape
    state = state and (item_at(state, 0, -1) if state_window else state)

    def channels_first(y: Tensor) -> Tensor:
        return transpose(reshape(y, (*y.shape[:2], dims.product(y.shape[2:]))), [0, 2, 1])

    def as_given(y: Tensor) -> Tensor:
        if not channels_last:
            return y
        swapped = transpose(y, [*range(y.rank - 2), -1, -2])
        return reshape(swapped, (*swapped.shape[:-1], *given[2:]))

    if channels_last:
        x, state = channels_first(x), state and channels_first(state)
    result, last = linear.causal_conv(x, weight, state, dilation)
    result = pointwise(
        choice("activation", activation, _ACTIVATIONS), linear.add_bias(result, bias)
    )
    if state_window:
        whole = concat([state or full(graph, last.shape, x.dtype, 0), x], 2)

        def recent(slot: Dim, item: Dim, channel: Dim, at: Dim) -> Expr:
            seen = x.shape[2] - state_window + slot + 1
            exists = expr.less(0, seen) | expr.equal(slot, state_window - 1)
            return expr.branch(exists, whole[item, channel, seen + at], 0)

        last = graph.map((state_window, *last.shape), x.dtype, recent)
    return [as_given(result), as_given(last)]


@microsoft("VarlenCausalConvWithState")
def ragged_causal_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    state: Tensor,
    captured: Tensor | None = None,
    kernel_delta: Tensor | None = None,
    previous_mask: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
) -> list[Tensor]:
    refuse(kernel_delta=kernel_delta, previous_mask=previous_mask)
    require_rank(x, 2, 2)
    require_rank(weight, 3, 3)
    graph, dtype, (tokens, channels) = x.graph, float_dtype(x, weight, state), x.shape
    ragged, window = Ragged(offsets, tokens), linear.Window(weight.shape[2], 1, dilation)
    history = window.span - 1
    same_shape(graph, weight.shape[:2], (channels, 1), "the channels of input and weights")
    same_shape(graph, state.shape, (ragged.batch, channels, history), "the sizes of the state")

    def sample(item: Dim, position: Expr, channel: Dim) -> Expr:
        earlier = state[item, channel, expr.computed(position + history, history)]
        return expr.branch(position < 0, earlier, ragged.load(x, item, position, channel))

    def convolved(token: Dim, channel: Dim) -> Expr:
        item, position = ragged.place(token)

        def term(tap: Dim) -> Expr:
            return (
                sample(item, position + tap * dilation - history, channel) * weight[channel, 0, tap]
            )

        return reductions.reduce(Op.add, [window.size], term)

    def last(item: Dim, channel: Dim, at: Dim) -> Expr:
        return sample(item, ragged.length(item) - history + at, channel)

    result = linear.add_bias(graph.map(x.shape, dtype, convolved), bias)
    results = [pointwise(choice("activation", activation, _ACTIVATIONS), result)]
    results.append(graph.map(state.shape, dtype, last))
    if (captured is None) != (state_update_capacity == 0):
        raise ModelError("capture_count and state_update_capacity go together")
    if captured is not None:
        same_shape(graph, captured.shape, [ragged.batch], "the batch sizes")

        def update(item: Dim, at: Dim, channel: Dim) -> Expr:
            token = ragged.load(x, item, expr.position(at), channel)
            return expr.select(captured[item] > at, token, 0)

        results.append(graph.map((ragged.batch, state_update_capacity, channels), dtype, update))
    return results


def _check_gates(rule: str, decay: Tensor | None, rate: Tensor | None) -> None:
    """A rule must have the inputs that it uses, and no others."""
    for name, given, is_used in zip(
        ("decay", "beta"), (decay, rate), choice("update_rule", rule, _RULES), strict=True
    ):
        if (given is not None) != is_used:
            raise ModelError(f"update_rule {rule!r} {'needs' if is_used else 'takes no'} {name}")


def _heads(x: Tensor, count: Dim) -> Tensor:
    return reshape(x, (*x.shape[:-1], count, dims.floordiv(x.shape[-1], count)))


@microsoft("LinearAttention")
def packed_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0,
    state_window: int = 0,
    chunk_size: int = 64,  # A hint for other engines' kernels.
) -> list[Tensor]:
    _check_gates(update_rule, decay, rate)
    dtype, state_type = query.dtype, (state or query).dtype
    query, value = _heads(query, q_num_heads), _heads(value, kv_num_heads)
    (batch, _, heads, width), depth = value.shape, query.shape[3]
    key = _heads(key, dims.floordiv(key.shape[-1], depth))
    state = state and (item_at(state, 0, -1) if state_window else state)
    state = state or full(query.graph, (batch, heads, depth, width), _FLOAT, 0)
    decay, rate = decay and _heads(decay, heads), rate and unsqueeze(rate, [3])
    result, last = linear_attention(
        query, key, value, state, decay, rate, scale or None, state_window
    )
    merged = reshape(result, (*result.shape[:2], dims.product(result.shape[2:])))
    return [cast(merged, dtype), cast(last, state_type)]


@microsoft("GatedDeltaNet")
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    offsets: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    state_update_active: Tensor | None = None,
    *,
    update_rule: str = "gated_delta",
    scale: float = 0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,  # A hint for other engines' kernels.
) -> list[Tensor]:
    one_of("state_update_capacity", state_update_capacity, 0)
    refuse(capture_count=capture_count, state_update_active=state_update_active)
    _check_gates(update_rule, decay, rate)
    graph, dtype = query.graph, query.dtype
    if key is None or value is None:
        query, key, value = _unpacked(query, state)
    *leading, heads, width = value.shape
    query, key = (_unit(x) if qk_l2_norm else x for x in (query, key))
    if decay is not None:
        decay = cast(decay if decay.rank == value.rank else unsqueeze(decay, [-1]), _FLOAT)
        decay = _activated(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    squash = choice("beta_activation", beta_activation, {"none": lambda x: x, "sigmoid": sigmoid})
    rate = rate and unsqueeze(pointwise(squash, cast(rate, _FLOAT)), [-1])

    # Padding is zeros, which leave the state as it is.
    ragged = offsets and Ragged(offsets, dims.product(leading))
    if len(leading) == 1 and not (ragged or state):
        raise ModelError("it needs cu_seqlens or initial_state, to tell the size of the batch")
    batch = ragged.batch if ragged else (state or value).shape[0]

    def batched(x: Tensor) -> Tensor:
        same_shape(graph, x.shape[:-2], leading, "the counts of tokens")
        tokens = reshape(x, (dims.product(leading), *x.shape[-2:]))
        steps = dims.floordiv(tokens.shape[0], batch)
        return ragged.padded(tokens) if ragged else reshape(x, (batch, steps, *x.shape[-2:]))

    state = state or full(graph, (batch, heads, width, key.shape[-1]), _FLOAT, 0)
    result, last = linear_attention(
        *(batched(query), batched(key), batched(value), transpose(state, [0, 1, 3, 2])),
        *(decay and batched(decay), rate and batched(rate), scale or None),
    )
    result = reshape(ragged.packed(result) if ragged else result, value.shape)
    return [cast(result, dtype), transpose(last, [0, 1, 3, 2]), full(graph, (batch, 0), _FLOAT, 0)]


def _unpacked(x: Tensor, state: Tensor | None) -> list[Tensor]:
    if state is None:
        raise ModelError("packed queries, keys and values need initial_state")
    _, heads, width, depth = state.shape
    features = dims.floordiv(x.shape[-1] - heads * width, 2)
    query, key, value = split(x, -1, [features, features, heads * width])
    return [
        *(_heads(y, dims.floordiv(features, depth)) for y in (query, key)),
        _heads(value, heads),
    ]


def _unit(x: Tensor) -> Tensor:
    x = cast(x, _FLOAT)
    squares = reduction.reduce(Op.add, x, [-1], before=lambda a: a * a)
    return pointwise(lambda a, b: a * b, x, reduction.inverse_deviation(squares, _NORM_EPSILON))


def _activated(
    decay: Tensor, a_log: Tensor | None, bias: Tensor | None, activation: str, least: float
) -> Tensor:
    kinds = {"none": None, "softplus": True, "qwen": True, "sigmoid": False, "kda": False}
    if (is_softplus := choice("gate_activation", activation, kinds)) is None:
        refuse(a_log=a_log, dt_bias=bias)
        return decay
    if a_log is None or bias is None:
        raise ModelError(f"gate_activation {activation!r} needs a_log and dt_bias")

    def element(x: Expr, log: Expr, shift: Expr) -> Expr:
        speed = expr.apply(Op.exp, log)
        return -speed * softplus(x + shift) if is_softplus else sigmoid(speed * (x + shift)) * least

    return pointwise(element, decay, *(reshape(x, (decay.shape[-2], -1)) for x in (a_log, bias)))


@microsoft("LinearAttentionGate")
def gates(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    decay = pointwise(lambda x, shift, by: by * softplus(x + shift), a, bias, scale, dtype=a.dtype)
    return [decay] if b is None else [decay, pointwise(sigmoid, b)]
