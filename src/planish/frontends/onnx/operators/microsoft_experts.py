"""Decoders of com.microsoft's mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from planish.errors import ModelError
from planish.frontends.onnx.operators.microsoft_fused import microsoft
from planish.ir import expr
from planish.ir.dtypes import DType
from planish.ir.expr import Expr
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of, require_rank
from planish.ops.core.elementwise import apply, cast, pointwise
from planish.ops.core.reduction import reduce
from planish.ops.core.views import reshape, split_evenly, strided, unsqueeze
from planish.ops.nn import activations, experts
from planish.ops.quant import packed
from planish.ops.quant.quantization import dequantize

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "gelu": activations.gelu_tanh,
    "identity": lambda x: x,
    "relu": activations.relu,
    "silu": activations.swish,
}


@microsoft("MoE")
def mixture(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    last: Tensor,
    last_bias: Tensor | None = None,
    gated: Tensor | None = None,
    gated_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    one_of("use_sparse_mixer", use_sparse_mixer, 0)
    one_of("swiglu_limit_after_activation", swiglu_limit_after_activation, 0)
    require_rank(x, 2, 3)
    shares, chosen = experts.route(logits, k, normalize=bool(normalize_routing_weights))
    routing = experts.Routing(chosen, logits.shape[1])
    tokens = routing.rows_of(reshape(x, (logits.shape[0], x.shape[-1])))
    hidden = routing.linear(tokens, first, first_bias)
    values = gated and routing.linear(tokens, gated, gated_bias)

    def swiglu(gate: Expr, value: Expr) -> Expr:
        value = expr.clip(value, -swiglu_limit, swiglu_limit) + activation_beta
        return activations.swish(expr.minimum(gate, swiglu_limit), activation_alpha) * value

    if activation_type == "swiglu":
        pair = (hidden, values) if values else _gates_and_values(hidden, swiglu_fusion)
        hidden = pointwise(swiglu, *pair)
    else:
        hidden = pointwise(choice("activation_type", activation_type, _ACTIVATIONS), hidden)
        hidden = hidden if values is None else apply(Op.mul, hidden, values)
    outputs = routing.by_token(routing.linear(hidden, last, last_bias))
    weighted = apply(Op.mul, outputs, unsqueeze(cast(shares, x.dtype), [2]))
    return reshape(reduce(Op.add, weighted, [1], keep=False), x.shape)


def _gates_and_values(x: Tensor, fusion: int) -> list[Tensor]:
    if choice("swiglu_fusion with no third layer", fusion, {1: False, 2: True}):
        return split_evenly(x, 1, 2)
    return [strided(x, {1: (start, x.shape[1] // 2, 2)}) for start in (0, 1)]


@microsoft("QMoE")
def quantized_mixture(
    x: Tensor,
    logits: Tensor,
    *others: Any,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # Permission to be less exact, which is not taken.
    **plain: Any,
) -> Tensor:
    """Each of three layers has quantised weights, scales and biases; zero points follow."""
    one_of("quant_type", quant_type, "int")
    one_of("weights_prepacked", weights_prepacked, -1, 0)
    if any(others[12:]):
        raise ModelError("router_weights, and scales of whole experts, are not supported")
    given, bits = others + (None,) * 12, expert_weight_bits

    def weights(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        codes = packed.unpack(codes, bits)
        middle = x.graph.constant(1 << bits - 1, DType.uint8)
        zeros = zeros and packed.unpack(zeros, bits, scales.shape[-1])
        if scales.rank == 2:
            scales, zeros = unsqueeze(scales, [2]), zeros and unsqueeze(zeros, [2])
        size = block_size if scales.shape[2] != 1 else x.graph.static(codes.shape[2])
        return dequantize(codes, scales, zeros or middle, axis=2, block_size=size, dtype=x.dtype)

    layers: list[Any] = []
    for number in range(3):
        codes, scales, bias = given[3 * number : 3 * number + 3]
        layers += [codes and scales and weights(codes, scales, given[9 + number]), bias]
    return mixture(x, logits, *layers, **plain)
