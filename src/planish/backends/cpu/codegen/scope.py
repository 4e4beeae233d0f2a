"""The API that schedules are written in: loops, vector loops, expressions, loads and stores.

A scope is a place in a kernel. Asked for a term, it computes it in the outermost scope that binds
all its variables, and only once there; so hoisting and sharing need no LLVM pass. A term is a
vector if it depends on the `lane` index, and otherwise a scalar.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from planish.backends.cpu.codegen import arithmetic, bfloat16
from planish.backends.cpu.codegen.llvm import I64, PTR, Block, Reg, Type, constant, sequence
from planish.backends.cpu.codegen.shuffles import (
    WIDEST_STRIDE,
    fixed_spots,
    is_worth_picking,
    load_repeated,
    load_scattered,
    load_strided,
)
from planish.executable.cpu.abi import Base, LaunchWord
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Check, Const, Expr, Load, Position, Value
from planish.ir.reductions import Reduction
from planish.ir.scalar import COMPARISONS, Op
from planish.ir.terms import Term, Visit, rewrite, substitute, variables_of
from planish.numerics import ranges

_FIRST_LOOP_NUMBER = 1000
_LONGEST_CHAIN = 16

Places = dict[Index, Dim]


class Given(Expr):
    """A value that a schedule supplies, such as a finished dot product."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self.variables = frozenset([self])


class Stored(Expr):
    """A value that is also written to `place` as it is computed."""

    def __init__(self, x: Expr, place: Load) -> None:
        self.x, self.place, self.dtype = x, place, x.dtype
        self._adopt(x, place)

    def rebuild(self, children: list[Any]) -> Expr:
        return Stored(*children)


class Frame:
    """What all the scopes of one kernel share."""

    def __init__(self, launch: Reg, bases: Reg, lanes: int) -> None:
        self.launch, self.bases, self.lanes = launch, bases, lanes
        self.numbers = itertools.count(_FIRST_LOOP_NUMBER)
        self.lane = Index(next(self.numbers), lanes)
        self.pointers: dict[Value, Reg] = {}
        self.zeros = Reg("null", PTR)
        self.opaque_false: Reg | None = None
        """False, though LLVM cannot tell. It hides constant masks from two bugs of LLVM's."""
        self.has_avx512 = False
        self.rounds_bfloat16 = False
        """Whether one instruction rounds a vector to bfloat16."""

    def reduce(self, scope: Scope, reduction: Reduction) -> Reg:
        raise NotImplementedError


class Scope:
    def __init__(self, frame: Frame, block: Block, parent: Scope | None = None) -> None:
        self.frame, self.block, self.parent = frame, block, parent
        self.lane, self.lanes = frame.lane, frame.lanes
        self.depth: int = 0 if parent is None else parent.depth + 1
        self._homes: dict[Any, Scope] = {} if parent is None else dict(parent._homes)
        self._floor: Scope = self if parent is None else parent._floor
        self._done: dict[Any, Reg] = {}
        if parent is None:
            self.bind(self.lane, sequence(range(self.lanes), "i64"))

    # Structure

    def bind(self, variable: Any, reg: Reg) -> None:
        self._homes[variable] = self
        self._done[variable] = reg

    def named(self, reg: Reg) -> Symbol:
        """Return a dim for a non-negative integer in a register."""
        symbol = Symbol(f"n{next(self.frame.numbers)}", False)
        self.bind(symbol, reg)
        return symbol

    def fixed(self, dim: Dim, extent: Dim) -> Dim:
        """Compute `dim`, which lies in [0, extent), and return it as one plain index."""
        if extent == 1 or isinstance(dim, int | Index):
            return 0 if extent == 1 else dim
        index = Index(next(self.frame.numbers), extent)
        self.bind(index, self[dim])
        return index

    def spread(self, position: Dim, indices: Sequence[Index]) -> Places:
        """Like `row_major.spread`, but each index is computed now, and stays plain in its users."""
        places = row_major.spread(position, indices)
        return {index: self.fixed(at, index.extent) for index, at in places.items()}

    def given(self, name: Given, reg: Reg) -> Scope:
        """Return a scope at this same place in which `name` has a value."""
        scope = self.inside(self.block)
        scope.bind(name, reg)
        return scope

    def inside(self, block: Block, *, sealed: bool = False) -> Scope:
        """Nothing is hoisted out of a sealed scope, which is for code that seldom runs."""
        scope = Scope(self.frame, block, self)
        scope._floor = scope if sealed else self._floor
        return scope

    @contextmanager
    def loop(
        self, extent: Dim, start: Dim = 0, stop: Dim | None = None
    ) -> Iterator[tuple[Scope, Dim]]:
        """Run over [start, stop), which lies within [0, extent)."""
        stop = extent if stop is None else stop
        if stop - start == 1:
            yield self.inside(self.block), start
            return
        with self.block.loop(self[start], self[stop]) as (block, counter):
            scope, index = self.inside(block), Index(next(self.frame.numbers), extent)
            scope.bind(index, counter)
            yield scope, index

    def steps(self, count: int, most_unrolled: int) -> Iterator[tuple[Scope, Dim]]:
        """Like `loop`, but a short one is unrolled."""
        if count <= most_unrolled:
            yield from ((self, step) for step in range(count))
        else:
            with self.loop(count) as step:
                yield step

    @contextmanager
    def when(self, condition: Expr) -> Iterator[Scope]:
        if condition is TRUE:
            yield self
            return
        with self.block.when(self[condition]) as block:
            yield self.inside(block, sealed=True)

    def vectors(
        self, extent: Dim, start: Dim = 0, stop: Dim | None = None
    ) -> Iterator[tuple[Scope, Dim, Expr]]:
        """Cover [0, extent) with vectors, or only the vectors numbered [start, stop).

        Yields a scope, the element's position and the mask of lanes in use: once for the loop
        over whole vectors, and once more if a part of one may be left.
        """
        whole, left = dims.floordiv(extent, self.lanes), dims.mod(extent, self.lanes)
        if whole != 0:
            end = whole if stop is None else stop if left == 0 else dims.minimum(stop, whole)
            with self.loop(whole, start, end) as (scope, number):
                yield scope, number * self.lanes + self.lane, TRUE
        if left != 0:
            wanted = expr.less(0, left) & (TRUE if stop is None else expr.less(whole, stop))
            with self.when(wanted) as scope:
                yield scope, whole * self.lanes + self.lane, expr.less(self.lane, left)

    def at(self, x: Any, places: Mapping[Any, Any], active: Expr = TRUE) -> Any:
        """Substitute variables, and keep the lanes that are not `active` away from memory."""

        def mask(term: Term, visit: Visit) -> Any:
            if not term.reads_memory or self.lane not in term.variables:
                return term
            if isinstance(term, Load):
                return Load(term.value, tuple(map(visit, term.index)), visit(term.mask) & active)
            if isinstance(term, Check):
                return expr.check(~active | visit(term.ok), visit(term.result), term.fault)
            return None

        x = substitute(x, places)
        return x if active is TRUE else rewrite(x, mask)

    # Values

    def __getitem__(self, term: Any) -> Reg:
        if isinstance(term, int):
            return constant(term, I64)
        if isinstance(term, Const):
            return constant(term.value, Type(arithmetic.element_of(term.dtype)))
        home = self.home(term.variables)
        known = home._known(term)
        if known is None:
            known = home._done[term] = home._compute(term)
        return known

    def vector(self, term: Any) -> Reg:
        reg = self[term]
        if reg.type.lanes > 1 or isinstance(term, int):
            return self.block.splat(reg, self.lanes)
        home, key = self.home(term.variables), ("splat", term)
        known = home._known(key)
        if known is None:
            known = home._done[key] = home.block.splat(reg, self.lanes)
        return known

    def home(self, variables: frozenset[Any]) -> Scope:
        """Return the outermost scope in which these can be used."""
        home = self._floor
        for variable in variables:
            if self._homes[variable].depth > home.depth:
                home = self._homes[variable]
        return home

    def _known(self, key: Any) -> Reg | None:
        scope: Scope | None = self
        while scope is not None and key not in scope._done:
            scope = scope.parent
        return None if scope is None else scope._done[key]

    def _operands(self, terms: Sequence[Any]) -> list[Reg]:
        regs = [self[term] for term in terms]
        return regs if all(x.type.lanes == 1 for x in regs) else [*map(self.vector, terms)]

    def _compute(self, term: Term) -> Reg:
        b = self.block
        match term:
            case dims.Sum():
                return self._sum(term)
            case dims.Min() | dims.Max():
                name = "smin" if isinstance(term, dims.Min) else "smax"
                return b.intrinsic(name, *self._operands(term.children))
            case dims.FloorDiv() | dims.Mod():
                return self._division(term)
            case Position() | expr.Computed():
                return self[term.children[0]]
            case Load():
                return self.load(term)
            case Apply(op=Op.add, operands=(Apply(op=Op.mul) as part, bias)) if _scales_sums(part):
                return b.fma(*self._operands((*part.operands, bias)))
            case Apply():
                dtype = term.operands[0].dtype
                quick = self._lane_comparison(term)
                return quick or arithmetic.apply(b, term.op, dtype, self._operands(term.operands))
            case expr.Select():
                return b.select(self[term.condition], *self._operands(term.children[1:]))
            case expr.Cast() if term.operand.dtype.is_float and _fits_int32(term):
                return b.convert("fptosi", self[term.operand], "i32")
            case expr.Cast() if (x := bfloat16.encoded_value(term)) is not None:
                return self._to_bfloat16(term, x)
            case expr.Cast():
                return arithmetic.cast(b, self[term.operand], term.operand.dtype, term.to)
            case expr.Bitcast():
                return b.convert("bitcast", self[term.operand], arithmetic.element_of(term.dtype))
            case Check():
                with b.when(b.any(self[~term.ok])) as failed:
                    tag = failed.word(self.frame.launch, LaunchWord.fault_tag)
                    fault = failed.offset(self.frame.bases, Base.fault, "i64")
                    failed.store(failed.add(tag, term.fault), fault)
                return self[term.result]
            case Stored():
                self.store(term.place, self[term.x])
                return self[term.x]
            case Reduction():
                return self.frame.reduce(self, term)
        raise NotImplementedError(type(term).__name__)

    def _to_bfloat16(self, term: expr.Cast, x: Expr) -> Reg:
        if (bits := bfloat16.decoded_bits(x)) is not None:
            return self[bits]
        if not (self.frame.rounds_bfloat16 and self.lanes == 16 and self.lane in x.variables):
            return self.block.convert("trunc", self[term.operand], "i16")
        if (whole := bfloat16.unsaturated(x)) is not None:
            return bfloat16.saturated_and_rounded(self.block, self.vector(whole))
        return bfloat16.rounded(self.block, self.vector(x))

    def _peeled(self, dim: Dim) -> tuple[Dim, Dim]:
        """Split off the last part to add: the constant, or the terms of the innermost loop."""
        terms = dims.terms_of(dim)
        if not terms or not terms[-1][0]:
            return dims.from_terms(terms[:-1]), dims.from_terms(terms[-1:])
        depths = [self.home(variables_of(*atoms)).depth for atoms, _ in terms]
        inner = dims.from_terms(t for t, d in zip(terms, depths, strict=True) if d == max(depths))
        return dim - inner, inner

    def _sum(self, dim: dims.Sum) -> Reg:
        b = self.block
        outer, inner = self._peeled(dim)
        if len(dim.terms) == 1:
            [(atoms, scale)] = dim.terms
            factors = (
                (dims.product(atoms), scale) if scale != 1 else (atoms[0], dims.product(atoms[1:]))
            )
            return b.mul(*self._operands(factors))
        if outer == 0:
            # A term at a time shares the most with other sums, but recurses once for each.
            cut = -1 if len(dim.terms) <= _LONGEST_CHAIN else len(dim.terms) // 2
            outer, inner = dims.from_terms(dim.terms[:cut]), dims.from_terms(dim.terms[cut:])
        return b.add(*self._operands((outer, inner)))

    def _division(self, term: dims.Binary) -> Reg:
        b, is_quotient = self.block, isinstance(term, dims.FloorDiv)
        a, divisor = self[term.left], self[term.right]
        if isinstance(term.right, int) and term.right.bit_count() == 1:
            shift = term.right.bit_length() - 1
            return b.binary("ashr", a, shift) if is_quotient else b.binary("and", a, term.right - 1)
        if not is_quotient:
            rest = b.sub(a, b.mul(self[dims.FloorDiv(term.left, term.right)], divisor))
            return (
                rest
                if isinstance(term.right, int)
                else b.select(b.compare("sgt", divisor, 0), rest, 0)
            )
        safe = divisor if isinstance(term.right, int) else b.intrinsic("smax", divisor, 1)
        if dims.is_nonnegative(term.left):
            quotient = b.binary("udiv", a, safe)
        else:
            sign = b.binary("ashr", a, 63)
            quotient = b.binary("xor", b.binary("udiv", b.binary("xor", a, sign), safe), sign)
        return quotient if safe is divisor else b.select(b.compare("sgt", divisor, 0), quotient, 0)

    def _lane_comparison(self, term: Apply) -> Reg | None:
        """Compare positions in 32-bit lanes, which takes a third of the instructions."""
        sides = [expr.as_dim(x) for x in term.operands]
        if term.op not in COMPARISONS or sides[0] is None or sides[1] is None:
            return None
        step = dims.stride_along(sides[0] - sides[1], self.lane)
        if not isinstance(step, int) or not 0 < abs(step) < 1 << 20:
            return None
        b, bound = self.block, self[sides[1] - sides[0] + step * self.lane]
        bound = b.intrinsic("smax", b.intrinsic("smin", bound, 1 << 30), -(1 << 30))
        ramp = sequence([lane * step for lane in range(self.lanes)], "i32")
        return b.compare(
            "eq" if term.op is Op.eq else f"s{term.op}", ramp, b.convert("trunc", bound, "i32")
        )

    # Memory

    def address(self, buffer: Value, offset: Dim) -> Reg:
        """Return a pointer, or a vector of them if `offset` depends on the lane."""
        if offset == 0:
            return self.frame.pointers[buffer]
        home, key = self.home(variables_of(offset)), (buffer, offset)
        known = home._known(key)
        if known is None:
            outer, inner = home._peeled(offset)
            element = arithmetic.stored_element_of(buffer.dtype)
            known = home.block.offset(home.address(buffer, outer), home[inner], element)
            home._done[key] = known
        return known

    def _access(self, place: Load) -> tuple[Reg, Type]:
        [offset] = place.index
        element = arithmetic.stored_element_of(place.value.dtype)
        if self.lane not in place.variables:
            return self.address(place.value, offset), Type(element)
        if dims.stride_along(offset, self.lane) == 1:
            return self.address(place.value, offset - self.lane), Type(element, self.lanes)
        pointers = self.block.splat(self.address(place.value, offset), self.lanes)
        return pointers, Type(element, self.lanes)

    def load(self, place: Load) -> Reg:
        """Load now. Unlike `scope[place]` this is neither hoisted nor shared, as scratch needs."""
        stride = dims.stride_along(place.index[0], self.lane)
        if isinstance(stride, int) and stride not in (0, 1) and abs(stride) <= WIDEST_STRIDE:
            return load_strided(self, place, stride)
        if stride is None and place.value.dtype is DType.float32:
            spots = fixed_spots(place.index[0], self.lane)
            if spots and place.mask.variables <= {self.lane} and not place.mask.reads_memory:
                return load_repeated(self, place, spots)
            if is_worth_picking(self, place):
                return load_scattered(self, place)
        b, (pointer, type_) = self.block, self._access(place)
        mask = None if place.mask is TRUE else self[place.mask]
        if mask is not None and mask.type.lanes == pointer.type.lanes == 1:
            pointer, mask = b.select(mask, pointer, self.frame.zeros), None
        if mask is not None and place.mask.variables <= {self.lane}:
            mask = self.opaque_mask(mask)
        return arithmetic.widen(b, b.load(type_, pointer, mask), place.value.dtype)

    def opaque_mask(self, mask: Reg) -> Reg:
        """Hide that a load's mask is constant. Without AVX-512, LLVM takes an unused lane of one to
        be on, and if the first and the last are on it loads them all: past the end of a buffer."""
        return mask if self.frame.has_avx512 else self._hidden(mask)

    def _hidden(self, mask: Reg) -> Reg:
        false = self.frame.opaque_false
        return mask if false is None else self.block.binary("xor", mask, false)

    def load_from(self, pointer: Reg, place: Load) -> Reg:
        """Load from a buffer that starts wherever `pointer` says."""
        self.frame.pointers[place.value] = pointer
        return self.inside(self.block, sealed=True).load(place)

    def store(self, place: Load, x: Reg) -> None:
        b, (pointer, type_) = self.block, self._access(place)
        stored = b.splat(arithmetic.narrow(b, x, place.value.dtype), type_.lanes)
        mask = None if place.mask is TRUE else self[place.mask]
        # With AVX-512 and one lane on, LLVM stores a truncated integer at its old, wider size.
        if mask is not None and self.frame.has_avx512 and not type_.is_float:
            mask = self._hidden(mask)
        b.store(stored, pointer, mask)


def _fits_int32(x: expr.Cast) -> bool:
    return x.to is DType.int32 and ranges.fits(x.operand, x.to)


def _scales_sums(x: Apply) -> bool:
    """Scale and bias count as part of an integer matmul, so they may round once."""
    sums = x.operands[0]
    return x.dtype.is_float and isinstance(sums, expr.Cast) and isinstance(sums.operand, Given)


def is_contiguous(x: Expr, index: Index, lanes: int) -> bool:
    """Tell whether vectors along `index` would read `x` with no gather."""
    vector, lane = dims.fresh_indices([dims.ceildiv(index.extent, lanes), lanes])
    assert isinstance(lane, Index)
    offsets = (
        substitute(load.index[0], {index: vector * lanes + lane}) for load in expr.loads_in(x)
    )
    return all(dims.stride_along(at, lane) in (0, 1) or fixed_spots(at, lane) for at in offsets)


def element(buffer: Value, offset: Dim, mask: Expr = TRUE) -> Load:
    return Load(buffer, (offset,), mask)
