"""Expressions that loop: plain reductions, and the two kinds that have a tuned schedule.

A matmul and a convolution are both a `Dot`; they differ only in how they index.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from planish.ir import dims, scalar
from planish.ir.dims import Dim, Index
from planish.ir.dtypes import DType
from planish.ir.expr import Expr, Load, apply, const, equal, is_nan, position, select
from planish.ir.scalar import Op
from planish.ir.terms import substitute, variables_of, walk

_WIDEST_HEAD = 512


class Roles(NamedTuple):
    """A kernel's indices, as those of a batch of matmuls."""

    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]

    @staticmethod
    def of(indices: Iterable[Index], left: frozenset[Any], right: frozenset[Any]) -> Roles:
        every = tuple(indices)
        return Roles(
            batch=tuple(index for index in every if index in left and index in right),
            rows=tuple(index for index in every if index not in right),
            columns=tuple(index for index in every if index in right and index not in left),
        )


class Reduction(Expr):
    """An expression that binds the indices it runs `over`."""

    loops = True
    over: tuple[Index, ...]

    def _bind(self, over: tuple[Index, ...], *children: Expr) -> None:
        self.over = over
        self.dtype = children[0].dtype
        self._adopt(*children)
        self.variables -= frozenset(over)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        """Return this reduction with other indices and children."""
        raise NotImplementedError

    def rebuild(self, children: list[Any]) -> Expr:
        return self.rebind(self.over, children)

    @property
    def extent(self) -> Dim:
        return dims.extent_of(self.over)


class Reduce(Reduction):
    """The `add`, `mul`, `min` or `max` of `body`, in any order."""

    def __init__(self, op: Op, over: tuple[Index, ...], body: Expr) -> None:
        self.op, self.body = op, body
        self._bind(over, body)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        return Reduce(self.op, tuple(over), children[0])


class Dot(Reduction):
    """The sum of `left * right`: floats whose values fit `precision` or may be rounded to it, or
    int32 `Steps` of 8-bit quantised values."""

    def __init__(self, over: tuple[Index, ...], left: Expr, right: Expr, precision: DType) -> None:
        self.left, self.right, self.precision = left, right, precision
        self._bind(over, left, right)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        return type(self)(tuple(over), children[0], children[1], self.precision)

    def roles(self, indices: Iterable[Index]) -> Roles:
        return Roles.of(indices, self.left.variables, self.right.variables)

    def spelled_out(self) -> Expr:
        return Reduce(Op.add, self.over, self.left * self.right)


class Tf32Dot(Dot):
    """A `Dot` whose float32 operands the user lets a back end round to TF32."""


class Zeroed(enum.Enum):
    """Which of a softmax's weights count as zero, where they would be NaN."""

    none = enum.auto()
    masked_row = enum.auto()
    """Those of a row whose scores are all -inf."""
    every_nan = enum.auto()


class Attend(Reduction):
    """The sum of `softmax(score) * value` over one index, that of the keys.

    `score` holds exactly one `Dot`, of query and key; the rest of it is scale, mask and bias.

    `bounds`, if given, are the query's first key and the one after its last: two int64s from 0 to
    the count of keys. Other keys have a score of -inf, and a back end need not read them.
    """

    def __init__(
        self,
        over: tuple[Index, ...],
        score: Expr,
        value: Expr,
        precision: DType,
        zeroed: Zeroed,
        *bounds: Expr,
    ) -> None:
        self.score, self.value, self.bounds = score, value, bounds
        self.precision, self.zeroed = precision, zeroed
        self._bind(over, score, value, *bounds)

    def rebind(self, over: Sequence[Index], children: Sequence[Any]) -> Expr:
        score, value, *bounds = children
        return Attend(tuple(over), score, value, self.precision, self.zeroed, *bounds)

    def within(self, first: Expr, stop: Expr, score: Expr) -> Attend:
        return Attend(self.over, score, self.value, self.precision, self.zeroed, first, stop)

    @property
    def masked_score(self) -> Expr:
        """The score, with -inf outside the bounds."""
        if not self.bounds:
            return self.score
        (first, stop), [key] = self.bounds, self.over
        return select((first <= key) & (stop > key), self.score, -math.inf)

    def is_causal(self, query: Dim) -> bool:
        """Tell whether the query at this position sees the keys from the first to its own."""
        return self.bounds == (position(0), position(dims.minimum(query, self.extent - 1) + 1))

    @property
    def product(self) -> Dot:
        """The product of query, on the left, and key."""
        return next(r for r in reductions_in(self.score) if isinstance(r, Dot))

    def roles(self, indices: Iterable[Index]) -> Roles:
        """Rows are queries, and columns the elements of a value.

        An index that only the values depend on, but that does not fit a head, counts as batch.
        """
        keyed = self.product.right.variables | self.value.variables
        batch, rows, columns = Roles.of(indices, variables_of(self.score, *self.bounds), keyed)
        cut = next(n for n in range(len(columns) + 1) if fits_a_head(columns[n:]))
        return Roles(batch + columns[:cut], rows, columns[cut:])

    def spelled_out(self) -> Expr:
        [key] = self.over

        def score(at: Dim) -> Expr:
            return substitute(self.masked_score, {key: at})

        peak = reduce(Op.max, [key.extent], score)
        total = reduce(Op.add, [key.extent], lambda at: apply(Op.exp, score(at) - peak))
        weight = apply(Op.exp, score(key) - peak) / total
        if self.zeroed is Zeroed.every_nan:
            weight = select(is_nan(weight), 0, weight)
        elif self.zeroed is Zeroed.masked_row:
            weight = select(equal(peak, -math.inf), 0, weight)
        return Dot(self.over, weight, self.value, self.precision)


def fits_a_head(indices: Iterable[Index]) -> bool:
    """Tell whether attention can keep a query, a key or a value over these indices at hand."""
    return isinstance(width := dims.extent_of(indices), int) and width <= _WIDEST_HEAD


def reduce(op: Op, extents: Sequence[Dim], element: Callable[..., Expr]) -> Expr:
    """Combine `element(*index)` over every index within `extents`."""
    index = dims.fresh_indices(extents)
    body = element(*index)
    if 0 in extents:
        return const(scalar.identity(op, body.dtype), body.dtype)
    over = dims.indices_in(index)
    return Reduce(op, over, body) if over else body


def dot(
    extents: Sequence[Dim], factors: Callable[..., tuple[Expr, Expr]], precision: DType
) -> Expr:
    """Sum the products of `factors(*index)`. Weights, if any, go on the right."""
    index = dims.fresh_indices(extents)
    left, right = factors(*index)
    if 0 in extents:
        return const(0, left.dtype)
    over = dims.indices_in(index)
    if not over:
        return left * right
    if not left.dtype.is_float:
        return Reduce(Op.add, over, left * right)
    return Dot(over, left, right, precision)


def reductions_in(*terms: Any) -> list[Reduction]:
    """Return every reduction, the outermost first."""
    found = walk(*terms, enter=lambda term: term.loops)
    return [term for term in found if isinstance(term, Reduction)]


def outer_loads(x: Expr) -> list[Load]:
    """Return the loads that are in no reduction, and need none."""
    terms = walk(x, enter=lambda term: term.reads_memory and not isinstance(term, Reduction))
    return [term for term in terms if isinstance(term, Load) and not reductions_in(term)]


def anchor_of(x: Expr) -> Dot | Attend | None:
    """Return the reduction that decides the schedule of a kernel that computes `x`."""
    return next((r for r in reductions_in(x) if isinstance(r, Dot | Attend)), None)
