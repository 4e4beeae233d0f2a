"""Picks each row's next token on the device, with small programs made from the builders.

A draw is the greatest of the scaled logits plus Gumbel noise. For top-p nothing is sorted: if the
token that was drawn is outside the nucleus, it is drawn again, with the same noise, from the tokens
that are likelier than it. That ends at the greatest within the nucleus, which is a draw from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from planish.executable.guards import Guards
from planish.executable.signature import Port
from planish.generation.request import Request
from planish.ir import expr, reductions
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr
from planish.ir.graph import Graph
from planish.ir.scalar import Op
from planish.jit.program import Program
from planish.ops.builder import Builder, Tensor
from planish.ops.core import elementwise, ordering, reduction
from planish.ops.core.creation import full
from planish.ops.core.indexing import clamped, load_or_zero
from planish.ops.core.randomness import split_mix
from planish.ops.core.scatter import scatter
from planish.ops.inputs import declare_inputs
from planish.runtime.device import Device

_FEWEST_RANKED = 64
_LEAST_CHANCE_TO_RUN_AHEAD = 0.89
"""That no token is outside its nucleus. Otherwise the step that was started is wasted."""
_ALL_BITS, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000
"""Of a float32, but for its sign."""
_COLDEST = 1e-5
"""Below this temperature, a draw is the greatest logit."""


class Sampler:
    """Logits are [rows, 1, vocabulary]; rows past the requests are padding."""

    def __init__(self, device: Device) -> None:
        self._device, self._programs = device, dict[object, Program]()

    def sample(
        self, logits: Any, requests: Sequence[Request], fetch: Callable[[Any], Array] | None = None
    ) -> list[int]:
        """Return a token for each, or -1 where a logit is NaN or infinite.

        `fetch` downloads the first draw, if that is likely to be the last.
        """
        fetch = fetch or self._device.download
        options = [request.options for request in requests]
        options += options[-1:] * (len(logits) - len(options))
        feeds: dict[str, Any] = {"logits": logits}
        if any(x.repetition_penalty != 1 for x in options):
            feeds["seen"] = _padded([request.tokens for request in requests], len(logits))
            feeds["penalty"] = np.array([x.repetition_penalty for x in options], np.float32)
        if all(x.temperature < _COLDEST for x in options):
            return [*fetch(self._run(_greedy, feeds))[: len(requests), 0].tolist()]
        ks = [x.top_k if x.top_k < logits.shape[-1] else 0 for x in options]
        ranked = max(ks) and min(max(_FEWEST_RANKED, _power_of_two(max(ks))), logits.shape[-1])
        places = [len(request.tokens) for request in requests]
        feeds |= {
            "temperature": np.array(
                [x.temperature * (x.temperature >= _COLDEST) for x in options], np.float32
            ),
            "top_k": np.array(ks, np.int64),
            "top_p": np.array([x.top_p for x in options], np.float32),
            "seed": np.array([x.seed % (1 << 64) for x in options], np.uint64),
            "place": np.array(places + [0] * (len(logits) - len(places)), np.uint64),
            "refused": np.full(len(logits), -1),
        }
        if math.prod(x.options.top_p for x in requests) < _LEAST_CHANCE_TO_RUN_AHEAD:
            fetch = self._device.download
        while True:
            tokens, is_outside = fetch(self._run(_drawn, feeds, ranked)).T
            if not is_outside[: len(requests)].any():
                return [*tokens[: len(requests)].tolist()]
            feeds["refused"] = np.where(is_outside, tokens, feeds["refused"])
            fetch = self._device.download

    def score(self, logits: Any, tokens: Sequence[int]) -> list[float]:
        """Return the log-probability of a token at each position of [1, positions, vocabulary]."""
        scores = self._run(_scores, {"logits": logits, "tokens": np.array(tokens, np.int64)})
        return [*self._device.download(scores).tolist()]

    def _run(self, function: Callable[..., Tensor], feeds: Mapping[str, Any], *fixed: int) -> Any:
        key = function, *feeds, *fixed
        if key not in self._programs:
            ports = [_port(name, x, self._device) for name, x in feeds.items()]
            source = _Function(partial(function, *fixed), tuple(ports))
            self._programs[key] = Program(source, self._device)
        return self._programs[key].run(feeds)["result"]


@dataclass(frozen=True)
class _Function:
    """A source whose graph is what a function builds."""

    function: Callable[..., Tensor]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...] = (Port("result", None, None),)
    overridable: tuple[Port, ...] = ()

    def build(self, example: Mapping[str, Any] | None) -> tuple[Graph, Guards]:
        graph = Builder(example)
        result = self.function(**declare_inputs(graph, self.inputs, example))
        return graph.finish([result]), graph.guards


def _port(name: str, example: Any, device: Device) -> Port:
    dtype = example.dtype if isinstance(example, np.ndarray) else device.adopt(example)[1]
    shapes = {"logits": ("rows", "positions", example.shape[-1]), "tokens": ("positions",)}
    return Port(name, dtype, shapes.get(name, ("rows", "seen")[: example.ndim]))


def _padded(histories: Sequence[Sequence[int]], rows: int) -> Array:
    """Each is padded with its own first token, to a width that seldom changes."""
    seen = np.zeros((rows, _power_of_two(max(map(len, histories)))), np.int32)
    for row, tokens in zip(seen, histories, strict=False):
        row[: len(tokens)], row[len(tokens) :] = tokens, tokens[0]
    return seen


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _penalised(logits: Tensor, seen: Tensor | None = None, penalty: Tensor | None = None) -> Tensor:
    """Return [rows, vocabulary] in float32."""
    graph, shape = logits.graph, (logits.shape[0], logits.shape[2])
    graph.require(expr.less(0, logits.shape[1]), "there are no logits")
    x = graph.map(shape, DType.float32, lambda b, v: expr.cast(logits[b, 0, v], DType.float32))
    if seen is None or penalty is None:
        return x
    marks = full(graph, seen.shape, DType.int32, 1)
    nothing = full(graph, shape, DType.int32, 0)
    is_seen = scatter(nothing, marks, lambda b, n: [b, clamped(seen[b, n], shape[1])])

    def element(b: Dim, v: Dim) -> Expr:
        lowered = expr.select(x[b, v] < 0, x[b, v] * penalty[b], x[b, v] / penalty[b])
        return expr.select(is_seen[b, v] > 0, lowered, x[b, v])

    return graph.map(shape, DType.float32, element)


def _if_finite(greatest: Expr, token: Expr) -> Expr:
    return expr.select(expr.apply(Op.abs, greatest) < math.inf, token, -1)


def _argmax(x: Tensor) -> Tensor:
    """Return [rows, 1]: the first of each row's greatest, or -1 if that is NaN or infinite.

    A key is a number's rank among the floats, and then its place. So one pass finds both.
    """

    def key(b: Dim, v: Dim) -> Expr:
        magnitude = expr.bitcast(x[b, v], DType.int32) & _ALL_BITS
        rank = expr.cast(expr.select(x[b, v] < 0, -magnitude, magnitude), DType.int64)
        return (rank << 32) + (_ALL_BITS - v)

    best = reduction.reduce(Op.max, x.graph.map(x.shape, DType.int64, key), [1])

    def token(b: Dim, _: Dim) -> Expr:
        is_finite = abs(best[b, 0] >> 32) < _INFINITY_BITS
        return expr.select(is_finite, _ALL_BITS - (best[b, 0] & _ALL_BITS), -1)

    return x.graph.map(best.shape, DType.int64, token)


def _greedy(**feeds: Tensor) -> Tensor:
    return _argmax(_penalised(**feeds))


def _drawn(
    ranked: int,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seed: Tensor,
    place: Tensor,
    refused: Tensor,
    **feeds: Tensor,
) -> Tensor:
    """Return for each row a token, and whether it is outside the nucleus. No k exceeds `ranked`."""
    x = _penalised(**feeds)
    graph, (rows, vocabulary) = x.graph, x.shape
    greatest = reduction.reduce(Op.max, x, [1])
    best = ordering.top_k(x, ranked, 1)[1] if ranked else None

    def scaled_logit(b: Dim, v: Dim) -> Expr:
        scaled = (x[b, v] - greatest[b, 0]) / expr.select(temperature[b] > 0, temperature[b], 1)
        if best is None:
            return scaled
        # No index is checked, or the host would wait for a GPU to catch up.
        least = load_or_zero(x, [b, load_or_zero(best, [b, top_k[b] - 1])])
        is_kept = (top_k[b] < 1) | (x[b, v] >= least)
        return expr.select(is_kept, scaled, -math.inf)

    scaled = graph.map(x.shape, DType.float32, scaled_logit)

    def noisy_logit(b: Dim, v: Dim) -> Expr:
        bits = split_mix(split_mix(seed[b] + split_mix(place[b], 0), 0), v) >> 41
        uniform = (expr.cast(expr.cast(bits, DType.int32), DType.float32) + 0.5) * 2.0**-23
        noise = -expr.apply(Op.log, -expr.apply(Op.log, uniform))
        is_open = (refused[b] < 0) | (x[b, v] > load_or_zero(x, [b, refused[b]]))
        noisy = scaled[b, v] + expr.select(temperature[b] > 0, noise, 0)
        return expr.select(is_open, noisy, -math.inf)

    token = _argmax(graph.map(x.shape, DType.float32, noisy_logit))
    weights = elementwise.apply(Op.exp, scaled)
    total = reduction.reduce(Op.add, weights, [1])

    def mass_above(b: Dim) -> Expr:
        own = load_or_zero(x, [b, token[b, 0]])
        return reductions.reduce(
            Op.add, [vocabulary], lambda v: expr.select(x[b, v] > own, weights[b, v], 0)
        )

    above = graph.map([rows], DType.float32, mass_above)

    def answer(b: Dim, column: Dim) -> Expr:
        is_outside = (top_p[b] < 1) & (above[b] > 0) & (above[b] >= top_p[b] * total[b, 0])
        chosen = _if_finite(greatest[b, 0], token[b, 0])
        return expr.select(expr.equal(column, 0), chosen, expr.cast(is_outside, DType.int64))

    return graph.map([rows, 2], DType.int64, answer)


def _scores(logits: Tensor, tokens: Tensor) -> Tensor:
    logits.graph.require(expr.less(0, logits.shape[0]), "there are no logits")
    wide = elementwise.cast(logits, DType.float32)
    total = reduction.log_sum_exp(wide, [2])
    return logits.graph.map(
        tokens.shape,
        DType.float32,
        lambda t: load_or_zero(wide, [0, t, tokens[t]]) - total[0, t, 0],
    )
