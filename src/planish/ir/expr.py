"""Scalar expressions: what one element of a tensor is, in terms of its index.

Make them with the lower-case functions and the operators, which simplify. An expression's type is
always a compute type: a load widens, and only a store or a `cast` rounds.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from planish.ir import dims, scalar
from planish.ir.dims import Dim, Shape, Symbolic
from planish.ir.dtypes import Array, DType
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, variables_of, walk

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Number | Symbolic"

_LONG_AXIS = 1 << 20
_LONGEST_CHAIN = 16


@dataclass(eq=False)
class Value:
    """A dense row-major tensor in a graph. `name` is the model's own, for people to read."""

    dtype: DType
    shape: Shape
    name: str = ""

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)


class Expr(Term):
    """A scalar. `==` compares structure; `equal` makes a comparison."""

    dtype: DType

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.add, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Op.add, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.sub, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.sub, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.mul, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Op.mul, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.div, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.div, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.neg, self)

    def __abs__(self) -> Expr:
        return apply(Op.abs, self)

    def __invert__(self) -> Expr:
        return apply(Op.not_, self)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.and_, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.or_, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply(Op.xor, self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return apply(Op.shl, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return apply(Op.shr, self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.lt, self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.le, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.lt, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.le, other, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until run time")


class Const(Expr):
    """A literal, held as bytes so that -0.0 and NaN have identities of their own."""

    def __init__(self, raw: bytes, dtype: DType) -> None:
        self.dtype = dtype
        self.array: Array = np.frombuffer(raw, dtype.numpy).reshape(())
        self.value: Any = self.array.item()


class Position(Expr):
    """A size or an index, as an int64."""

    dtype = DType.int64

    def __init__(self, dim: Symbolic) -> None:
        self.dim = dim
        self._adopt(dim)

    def rebuild(self, children: list[Any]) -> Expr:
        return position(children[0])


class Load(Expr):
    """An element of a tensor. Where `mask` is false it is zero, and memory is not touched."""

    reads_memory = True

    def __init__(self, value: Value, index: Shape, mask: Expr) -> None:
        self.value, self.index, self.mask = value, index, mask
        self.dtype = value.dtype.compute
        self._adopt(*index, mask)

    def rebuild(self, children: list[Any]) -> Expr:
        return load(self.value, children[:-1], children[-1])


class Apply(Expr):
    def __init__(self, op: Op, operands: tuple[Expr, ...]) -> None:
        self.op, self.operands = op, operands
        self.dtype = DType.bool if op in scalar.COMPARISONS else operands[0].dtype
        self._adopt(*operands)

    def rebuild(self, children: list[Any]) -> Expr:
        return apply(self.op, *children)


class Select(Expr):
    """Both sides are evaluated; see `branch`."""

    def __init__(self, condition: Expr, then: Expr, otherwise: Expr) -> None:
        self.condition, self.then, self.otherwise = condition, then, otherwise
        self.dtype = then.dtype
        self._adopt(condition, then, otherwise)

    def rebuild(self, children: list[Any]) -> Expr:
        return select(*children)


class Cast(Expr):
    """The operand rounded or wrapped to `to`, as `scalar.convert` defines."""

    def __init__(self, operand: Expr, to: DType) -> None:
        self.operand, self.to = operand, to
        self.dtype = to.compute
        self._adopt(operand)

    def rebuild(self, children: list[Any]) -> Expr:
        return cast(children[0], self.to)


class Bitcast(Expr):
    """The operand's bits, read as another compute type of the same width."""

    def __init__(self, operand: Expr, dtype: DType) -> None:
        self.operand, self.dtype = operand, dtype
        self._adopt(operand)

    def rebuild(self, children: list[Any]) -> Expr:
        return bitcast(children[0], self.dtype)


class Fault(enum.IntEnum):
    """What a failed `Check` reports."""

    index_out_of_range = 1
    integer_division_by_zero = 2
    overflow = 3
    """Of a narrowing that the compiler added. The call is redone."""

    def describe(self, origins: Sequence[str]) -> str:
        place = f" in {', '.join(map(repr, origins))}" if origins else ""
        return self.name.replace("_", " ") + place


class Check(Expr):
    """`result`, and the run fails if `ok` is false. `result` must be safe to compute anyway."""

    reads_memory = True  # So that it is found, and masked, wherever loads are.

    def __init__(self, ok: Expr, result: Expr, fault: Fault) -> None:
        self.ok, self.result, self.fault = ok, result, fault
        self.dtype = result.dtype
        self._adopt(ok, result)

    def rebuild(self, children: list[Any]) -> Expr:
        return check(children[0], children[1], self.fault)


class Computed(dims.Ranged):
    """An index that depends on data. It is in [0, extent) wherever the load that uses it is on."""

    _numbers = itertools.count()

    def __init__(self, source: Expr, extent: Dim) -> None:
        self.source, self.extent = source, extent
        self.text = f"computed{next(self._numbers):09}"
        self.depth = dims.depth_of(extent) + 1
        self._adopt(source)
        # A back end sizes its offsets by the extent, which the source need not mention.
        self.variables |= variables_of(extent)

    def rebuild(self, children: list[Any]) -> Dim:
        return computed(children[0], self.extent)


def const(value: Number | Array, dtype: DType) -> Const:
    return _whole_const(value, dtype) if type(value) is int else _const(value, dtype)


def _const(value: Number | Array, dtype: DType) -> Const:
    with np.errstate(all="ignore"):
        array = np.asarray(value).astype(dtype.compute.numpy)
    return Const(array.tobytes(), dtype.compute)


_whole_const = lru_cache(maxsize=1024)(_const)

TRUE = const(True, DType.bool)
FALSE = const(False, DType.bool)


def position(dim: Dim) -> Expr:
    return const(dim, DType.int64) if isinstance(dim, int) else Position(dim)


def as_dim(x: Expr) -> Dim | None:
    """Return an int64 expression as a dim, if it is one."""
    if isinstance(x, Const) and x.dtype is DType.int64:
        return int(x.value)
    return x.dim if isinstance(x, Position) else None


def computed(source: Expr, extent: Dim) -> Dim:
    """Use an integer as an index. The caller makes sure that it is in range, or masks the load."""
    source = cast(source, DType.int64)
    dim = as_dim(source)
    return Computed(source, extent) if dim is None else dim


def load(value: Value, index: Sequence[Dim], mask: Expr = TRUE) -> Expr:
    if len(index) != len(value.shape):
        raise ValueError(f"{len(index)} indices for shape {value.shape}")
    if mask is FALSE or 0 in value.shape:
        return const(0, value.dtype)
    return Load(value, tuple(map(dims.recombine, index)), mask)


def _expressions(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    """Give numbers and dims the type of the expressions beside them."""
    given = [x for x in operands if isinstance(x, Expr)]
    dtype = given[0].dtype if given else DType.int64
    result = given if len(given) == len(operands) else [as_expr(x, dtype) for x in operands]
    for x in result:
        if x.dtype is not dtype:
            raise TypeError(f"operands of types {[x.dtype for x in result]}")
    return tuple(result)


def as_expr(x: Operand, dtype: DType) -> Expr:
    """Return a number or a dim as an expression of this type; leave an expression as it is."""
    if isinstance(x, Expr):
        return x
    return cast(Position(x), dtype.compute) if isinstance(x, Symbolic) else const(x, dtype)


def apply(op: Op, *operands: Operand) -> Expr:
    exprs = _expressions(operands)
    constants = [x.array for x in exprs if isinstance(x, Const)]
    if len(constants) == len(exprs):
        result = scalar.compute(op, *constants)
        return const(result, DType.of(result.dtype))
    simpler = _simplify_binary(op, *exprs) if len(exprs) == 2 else _simplify_unary(op, *exprs)
    return Apply(op, exprs) if simpler is None else simpler


def _simplify_unary(op: Op, x: Expr) -> Expr | None:
    if isinstance(x, Position):
        if op is Op.neg:
            return position(-x.dim)
        if op is Op.abs and dims.is_nonnegative(x.dim):
            return x
    if op is Op.not_ and isinstance(x, Apply) and x.op is op:
        return x.operands[0]
    return None


def _simplify_binary(op: Op, a: Expr, b: Expr) -> Expr | None:
    """Apply the identities that hold for NaN, infinities and -0 too: x*0, x-x and x+0.0 stay."""
    left, right = as_dim(a), as_dim(b)
    if left is not None and right is not None:
        return _simplify_dims(op, left, right)
    if a.dtype is DType.bool and op in (Op.and_, Op.or_):
        neutral, absorbing = (TRUE, FALSE) if op is Op.and_ else (FALSE, TRUE)
        if absorbing in (a, b):
            return absorbing
        return b if a is neutral else a if b is neutral or a is b else None
    if op is Op.mul and isinstance(a, Const) and a.value == 1:
        return b
    if op is Op.add and isinstance(a, Const) and a.value == 0 and not a.dtype.is_float:
        return b
    if isinstance(b, Const):
        if op in (Op.mul, Op.div) and b.value == 1:
            return a
        if op in (Op.add, Op.sub) and b.value == 0 and not a.dtype.is_float:
            return a
    return None


def _simplify_dims(op: Op, a: Dim, b: Dim) -> Expr | None:
    match op:
        case Op.add:
            return position(a + b)
        case Op.sub:
            return position(a - b)
        case Op.mul if _is_like_a_size(product := a * b):
            return position(product)
        case Op.min:
            return position(dims.minimum(a, b))
        case Op.max:
            return position(dims.maximum(a, b))
        case Op.div | Op.rem if dims.is_nonnegative(a) and dims.is_nonnegative(b):
            return position(dims.floordiv(a, b) if op is Op.div else dims.mod(a, b))
        case Op.lt | Op.le:
            least = a + 1 if op is Op.lt else a
            return TRUE if dims.at_most(least, b) else FALSE if dims.at_most(b + 1, least) else None
        case Op.eq if a == b:
            return TRUE
        case Op.eq if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
            return FALSE
    return None


def _is_like_a_size(dim: Dim) -> bool:
    """Dims do not wrap, and squaring doubles their length: a hash or a power must not be one."""

    def fits(atoms: dims.Monomial, scale: int) -> bool:
        reach = dims.estimate(dims.extent_of(dims.indices_in(atoms)), _LONG_AXIS)
        return len(atoms) <= 8 and abs(scale) < 1 << 40 and abs(scale) * reach < 1 << 62

    return all(fits(*term) for term in dims.terms_of(dim))


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _expressions((then, otherwise))
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if isinstance(a, Load) and a.mask is condition and b is const(0, b.dtype):
        return a
    if isinstance(a, Load) and a.mask is condition and _is_rest_of(a, b):
        return Load(a.value, a.index, TRUE)
    return Select(condition, a, b)


def _is_rest_of(a: Load, b: Expr) -> bool:
    """Tell whether `b` reads on where `a` stops, as when a split is concatenated again."""
    if not (isinstance(b, Load) and (b.value, b.index) == (a.value, a.index)):
        return False
    is_bound = isinstance(mask := a.mask, Apply) and mask.op is Op.lt
    return (
        is_bound and mask.children[0].dtype.is_integer and b.mask is at_most(*mask.children[::-1])
    )


def cast(x: Expr, to: DType) -> Expr:
    if x.dtype is to or (isinstance(x, Load) and x.value.dtype is to):
        return x
    if isinstance(x, Const):
        return const(scalar.convert(x.array, to), to)
    if isinstance(x, Cast) and x.to is to:
        return x
    return Cast(x, to)


def bitcast(x: Expr, dtype: DType) -> Expr:
    if isinstance(x, Const):
        return Const(x.array.tobytes(), dtype)
    return x if x.dtype is dtype else Bitcast(x, dtype)


def check(ok: Expr, result: Expr, fault: Fault) -> Expr:
    return result if ok is TRUE else Check(ok, result, fault)


# Shorthands


def equal(a: Operand, b: Operand) -> Expr:
    return apply(Op.eq, a, b)


def less(a: Operand, b: Operand) -> Expr:
    return apply(Op.lt, a, b)


def at_most(a: Operand, b: Operand) -> Expr:
    return apply(Op.le, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply(Op.min, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply(Op.max, a, b)


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    """A NaN stays. If the bounds cross, `high` wins."""
    return minimum(maximum(x, low), high)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def all_of(conditions: Sequence[Expr]) -> Expr:
    if len(conditions) > _LONGEST_CHAIN:
        half = len(conditions) // 2
        return all_of(conditions[:half]) & all_of(conditions[half:])
    result: Expr = TRUE
    for condition in conditions:
        result = result & condition
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """Return the conditions that `all_of` would join into this one."""
    if isinstance(condition, Apply) and condition.op is Op.and_:
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def in_range(index: Sequence[Operand], shape: Sequence[Dim]) -> Expr:
    pairs = zip(index, shape, strict=True)
    return all_of([bound for i, size in pairs for bound in (at_most(0, i), less(i, size))])


def only_if(condition: Expr, x: Expr, safe: Sequence[Dim] = ()) -> Expr:
    """Switch off the loads and checks of `x` where `condition` is false; it is junk there.

    Those in `condition` and in `safe` run anyway. Masking them would double their length.
    """
    spared = set(walk(condition, *safe, enter=lambda term: term.reads_memory))

    def mask(term: Term, visit: Visit) -> Any:
        if not term.reads_memory or term in spared:
            return term
        if isinstance(term, Load):
            return load(term.value, [visit(i) for i in term.index], condition & visit(term.mask))
        if isinstance(term, Check):
            return check(~condition | visit(term.ok), visit(term.result), term.fault)
        return None

    return x if condition is TRUE else rewrite(x, mask)


def branch(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Like `select`, but the side that is not taken may index out of range."""
    a, b = _expressions((then, otherwise))
    return select(condition, only_if(condition, a), only_if(~condition, b))


def loads_in(*terms: Any) -> list[Load]:
    found = walk(*terms, enter=lambda term: term.reads_memory)
    return [term for term in found if isinstance(term, Load)]
