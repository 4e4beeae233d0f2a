"""Translates expressions to Triton tiles.

A schedule binds each index to a scalar, or to lanes along one axis of a two-dimensional tile.
Broadcasting does the rest. Lanes past an index's extent touch no memory, and hold junk.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from planish.backends.gpu.codegen import arithmetic, conversions, float32
from planish.backends.gpu.codegen.arithmetic import type_name
from planish.backends.gpu.codegen.writer import (
    Block,
    Tile,
    Writer,
    common_shape,
    in_memory,
    power_of_two,
    powers_in,
)
from planish.backends.gpu.terms import Argument, Kept
from planish.backends.kernel import offset_of
from planish.ir import dims, expr, row_major, scalar
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.dtypes import FLOAT8, DType
from planish.ir.expr import TRUE, Apply, Bitcast, Cast, Check, Const, Expr, Load, Position, Select
from planish.ir.reductions import Attend, Dot, Reduce, outer_loads, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import Term, substitute, variables_of, walk
from planish.numerics import narrow

MOST_UNROLLED = 32
_LOADS_IN_FLIGHT = 8
_LONGEST_FLOAT32_SUM = 64
"""A loop of more steps adds in float64: a long running sum of similar numbers drifts."""
_LONGEST_FLOAT8_SUM = 128
"""Hopper keeps only 14 bits of a sum of float8 products, so longer ones go on in float32."""


def flattened(indices: Sequence[Index], *terms: Any) -> tuple[Index, tuple[Any, ...]]:
    """Return one index that counts through all of these, and the terms in terms of it."""
    flat = Index(indices[0].number if indices else -1, dims.extent_of(indices))
    spread = row_major.spread(flat, indices)
    return flat, tuple(substitute(term, spread) for term in terms)


def stand_in(dtype: DType) -> Expr:
    """Return an expression that equals no other, to be `given` a tile."""
    return Load(expr.Value(dtype, ()), (), TRUE)


def is_size(term: Term) -> bool:
    """Tell whether the host can work out a dim."""
    is_of_sizes = not term.reads_memory and all(isinstance(v, Symbol) for v in term.variables)
    return is_of_sizes and not any(isinstance(part, Expr) for part in walk(term))


@dataclass(frozen=True)
class Emitter:
    writer: Writer
    most_lanes: int = 1
    """How many columns a reduction may spread over, if its result needs none."""
    tiles: Mapping[Term, Tile] = field(default_factory=dict)
    """The indices, and any other term that the schedule has computed."""
    masks: Mapping[Term, Tile] = field(default_factory=dict)
    method: float32.Method = float32.Method.fma

    # Binding indices

    def given(self, term: Term, tile: Tile, live: Tile | None = None) -> Emitter:
        masks = {index: mask for index, mask in self.masks.items() if index is not term}
        masks |= {} if live is None else {term: live}
        return replace(self, tiles={**self.tiles, term: tile}, masks=masks)

    def spanning(self, index: Index, axis: int, count: int, chunk: Tile | None = None) -> Emitter:
        """Bind an index to `count` lanes: the first that many, or else chunk number `chunk`."""
        [whole] = self.pieces(index, axis, count, chunk)
        return whole

    def pieces(
        self, index: Index, axis: int, count: int, chunk: Tile | None = None, parts: int = 1
    ) -> list[Emitter]:
        """Like `spanning`, with an emitter for each power of two in `count`, as 128 and 32."""
        is_whole = index.extent == count if chunk is None else dims.mod(index.extent, count) == 0
        start, result = 0, []
        for width in powers_in(count // parts) * parts:
            at = self.writer.lanes(width, axis)
            at = self.writer.let("{} + {}", at, start) if start else at
            at = at if chunk is None else self.writer.let("{} * {} + {}", chunk, count, at)
            start += width
            fits = is_whole or (chunk is None and dims.at_most(start, index.extent))
            live = None if fits else self.writer.let("{} < {}", at, self.dim(index.extent))
            result.append(self.given(index, at, live))
        return result

    def count(self, index: Index) -> int:
        """Return how many lanes an index is bound to."""
        return max(self.tiles[index].shape)

    @contextmanager
    def sweeping(self, index: Index, count: int, block: Block) -> Iterator[Emitter]:
        """Cover an index with `count` columns at a time, in a loop if need be."""
        if isinstance(index.extent, int) and index.extent <= count:
            yield self.spanning(index, 1, count)
            return
        with self.writer.loop(block, 0, self.dim(dims.ceildiv(index.extent, count))) as chunk:
            yield self.spanning(index, 1, count, chunk)

    def program(self, *counts: Dim, number: Tile | None = None) -> list[Tile]:
        """Return the place of this program, or of `number`, in a grid. Its last axis is fastest."""
        rest = number or self.writer.as_index(self.writer.literal("tl.program_id(0)"))
        places = []
        for count in reversed(counts[1:]):
            places.append(self.writer.let("{} % {}", rest, self.dim(count)))
            rest = self.writer.let("{} // {}", rest, self.dim(count))
        return [rest, *reversed(places)]

    def live(self, *terms: Any, where: Expr = TRUE) -> Tile | None:
        """Return which lanes are within the extents of the terms' indices; None if all are."""
        used = variables_of(*terms, where)
        masks = [mask for index, mask in self.masks.items() if index in used]
        masks += [] if where is TRUE else [self.of(where)]
        masks.sort(key=lambda mask: mask.block.depth)
        return reduce(lambda a, b: self.writer.let("{} & {}", a, b), masks) if masks else None

    def or_else(self, tile: Tile, index: Index, fill: Expr) -> Tile:
        """Replace the lanes past an index's extent."""
        live = self.live(index)
        return tile if live is None else self.choose(live, tile, self.of(fill))

    def choose(self, condition: Tile, then: object, otherwise: object) -> Tile:
        return self.writer.let("tl.where({}, {}, {})", condition, then, otherwise)

    # Terms

    @cached_property
    def _done(self) -> dict[Term, Tile]:
        return dict(self.tiles)

    def dim(self, dim: Dim) -> Tile:
        if isinstance(dim, int):
            return self.writer.literal(dim)
        if dim not in self._done:
            self._done[dim] = self._dim(dim)
        return self._done[dim]

    def _dim(self, dim: dims.Symbolic) -> Tile:
        if isinstance(dim, dims.Sum):
            return self._polynomial(dim)
        if is_size(dim):
            return self.writer.size(dim)
        if isinstance(dim, expr.Computed):
            return self.writer.as_index(self.of(dim.source))
        if isinstance(dim, dims.Min | dims.Max):
            function = "tl.minimum" if isinstance(dim, dims.Min) else "tl.maximum"
            return self.writer.let(function + "({}, {})", *map(self.dim, dim.children))
        if isinstance(dim, dims.FloorDiv | dims.Mod):
            return self._division(dim)
        raise NotImplementedError(f"{dim} is not bound")

    def _polynomial(self, dim: dims.Sum) -> Tile:
        """Scalars and invariants are combined first, so that little is left for each element."""

        def folded(symbol: str, parts: list[Tile]) -> Tile:
            parts.sort(key=lambda tile: (tile.block.depth, tile.shape))
            return reduce(lambda a, b: self.writer.let(f"{{}} {symbol} {{}}", a, b), parts)

        groups: dict[tuple[int, ...], list[Tile]] = {}
        for atoms, scale in dim.terms:
            factors: list[Dim] = [*([scale] if scale != 1 or not atoms else []), *atoms]
            term = folded("*", [*map(self.dim, factors)])
            groups.setdefault(term.shape, []).append(term)
        return folded("+", [folded("+", group) for group in groups.values()])

    def _division(self, dim: dims.FloorDiv | dims.Mod) -> Tile:
        let, left, right = self.writer.let, self.dim(dim.left), self.dim(dim.right)
        is_positive = dims.at_most(1, dim.right)
        divisor = right if is_positive else let("tl.maximum({}, 1)", right)
        if dims.is_nonnegative(dim.left):
            template = "{0} % {1}" if isinstance(dim, dims.Mod) else "{0} // {1}"
        elif isinstance(dim, dims.Mod):
            template = "({0} % {1} + {1}) % {1}"
        else:
            template = "({0} - ({0} % {1} + {1}) % {1}) // {1}"
        result = let(template, left, divisor)
        if is_positive or isinstance(dim, dims.Mod):
            return result
        return let("{} * {}", result, let("tl.minimum({}, 1)", right))

    def of(self, x: Expr) -> Tile:
        if x not in self._done:
            self._done[x] = conversions.fast_path(self, x) or self._expression(x)
        return self._done[x]

    def _expression(self, x: Expr) -> Tile:
        let = self.writer.let
        match x:
            case Const():
                return let(arithmetic.constant(x))
            case Argument():
                bits = let("{}.to(tl.int32)", self.writer.size(x.symbol))
                return let(arithmetic.reinterpretation(x.dtype), bits)
            case Kept():
                own = {i: mask for i, mask in self.masks.items() if i in x.variables}
                replace(self, masks=own).store(x.target, self.of(x.bits))
                return self.of(x.result)
            case Position():
                return let("tl.cast({}, tl.int64)", self.dim(x.dim))
            case Load():
                stored = in_memory(x.value.dtype)
                bits = self.load(x)
                return bits if stored is x.dtype else self.convert(bits, stored, x.dtype)
            case Apply() if self.writer.hides_last_bits and x.dtype is DType.float32:
                return self._roughly(x)
            case Apply():
                return self.apply(x.op, x.operands[0].dtype, *self._operands(x))
            case Select():
                return self.choose(*map(self.of, x.children))
            case Cast():
                return self.convert(self.of(x.operand), x.operand.dtype, x.to)
            case Bitcast():
                return let(arithmetic.reinterpretation(x.dtype), self.of(x.operand))
            case Check():
                self.write(self.writer.literal("fault"), int(x.fault), self.live(where=~x.ok))
                return self.of(x.result)
            case Reduce() | Dot() | Attend():
                key = x, frozenset(self.tiles[i] for i in dims.indices_in(x.variables))
                if key not in self.writer.reductions:
                    done = self._reduce(x) if isinstance(x, Reduce) else self.of(x.spelled_out())
                    self.writer.reductions[key] = done
                return self.writer.reductions[key]
        raise NotImplementedError(type(x).__name__)

    def _roughly(self, x: Apply) -> Tile:
        if (cheaper := arithmetic.cheaper(x)) is not None:
            return self.of(cheaper)
        if (parts := arithmetic.as_erfc(x)) is not None:
            is_negative, logarithm = map(self.of, parts)
            erfc = self.flushed_exp2(logarithm)
            return self.choose(is_negative, erfc, self.writer.let("2.0 - {}", erfc))
        for product, addend in (x.operands, x.operands[::-1]) if x.op is Op.add else ():
            if isinstance(product, Apply) and product.op is Op.mul:
                return self.writer.let("tl.fma({}, {}, {})", *self._full(*product.operands, addend))
        return self.apply(x.op, x.dtype, *self._operands(x))

    def flushed_exp2(self, tile: Tile) -> Tile:
        """A result too small for a normal float32 may be zero."""
        function = "lanes.flushed_exp2" if self.writer.job.target.runs_ptx else "tl.exp2"
        return self.writer.let(function + "({})", tile)

    def _full(self, *operands: Expr) -> list[Tile]:
        tiles = [*map(self.of, operands)]
        return [self.writer.broadcast(tile, common_shape(*tiles)) for tile in tiles]

    def _operands(self, x: Apply) -> list[Tile]:
        """Indices are compared as they are, not widened to int64."""
        compared = [expr.as_dim(operand) for operand in x.operands]
        small = [d for d in compared if d is not None and (isinstance(d, Term) or abs(d) < 1 << 31)]
        if x.op in scalar.COMPARISONS and len(small) == 2:
            return [*map(self.dim, small)]
        return [*map(self.of, x.operands)]

    def apply(self, op: Op, dtype: DType, *operands: Tile) -> Tile:
        rounded = self.writer.hides_last_bits
        name = self.writer.condition if op in scalar.COMPARISONS else self.writer.let
        return name(arithmetic.operation(op, dtype, rounded=rounded), *operands)

    def convert(self, tile: Tile, source: DType, to: DType) -> Tile:
        name = self.writer.condition if to is DType.bool else self.writer.let
        return tile if source is to else name(arithmetic.conversion(source, to), tile)

    # Memory

    def address(self, x: Load, view: DType | None = None) -> Tile:
        base = self.writer.literal(x.value.name)
        if view is not None:
            base = self.writer.let("{}.to(tl.pointer_type({}))", base, type_name(view))
        return self.writer.let("{} + {}", base, self.dim(offset_of(x)))

    def load(self, x: Load, view: DType | None = None) -> Tile:
        """Return the elements in the type they are stored in."""
        zero = 0.0 if view in FLOAT8 else 0  # Triton converts no integer to float8.
        policy = ', eviction_policy="evict_first"' * (x.value in self.writer.streamed)
        return self.read(self.address(x, view), self.live(x, where=x.mask), zero, policy)

    def preload(self, x: Expr) -> None:
        """Start the loads that need no reduction, so that they arrive while reductions run."""
        for load in outer_loads(x):
            if load not in self.tiles:
                self.load(load)

    def read(self, address: Tile, live: Tile | None, other: float = 0, options: str = "") -> Tile:
        self.writer.wait_for_memory()
        if live is None:
            return self.writer.let("tl.load({}{})", address, options)
        address = self.writer.broadcast(address, common_shape(address, live))
        return self.writer.let("tl.load({}, mask={}, other={}{})", address, live, other, options)

    def store(self, target: Load, tile: Tile) -> None:
        stored = type_name(in_memory(target.value.dtype))
        tile = self.writer.let("tl.cast({}, {})", tile, stored)
        self.write(self.address(target), tile, self.live(*self.masks, where=target.mask))

    def write(self, address: Tile, value: object, live: Tile | None) -> None:
        self.writer.wait_for_memory()
        address = self.writer.broadcast(address, common_shape(address, value, live))
        block = self.writer.block_of(address, value, live)
        block.do("tl.store({}, {}, mask={})", address, value, live)

    # Matmuls

    def factor_type(self, precision: DType) -> DType:
        target = self.writer.job.target
        # Triton's interpreter multiplies the bits of a bfloat16.
        is_native = target.has_tensor_cores and not target.interpreted
        return DType.float32 if precision is DType.bfloat16 and not is_native else precision

    def factor(self, x: Expr, precision: DType, row: Index, column: Index, depth: Index) -> Tile:
        """Return an operand of a matmul, with zeros in the lanes past the end of `depth`.

        A bare load is left unconverted, for then it can go straight to shared memory.
        """
        dtype = self.factor_type(precision)
        load = bare_load(x, dtype)
        if load is not None and depth in load.variables:
            tile = self.load(load, None if load.value.dtype is dtype else dtype)
        elif _is_choice_of_loads(x, dtype, depth):
            address, mask = self._chosen(x, dtype)
            tile = self.read(address, self.live(x, where=mask))
        else:
            tile = self.or_else(self.of(x), depth, expr.const(0, x.dtype))
            tile = self.writer.let("{}.to({})", tile, type_name(dtype))
        return self.writer.broadcast(tile, (self.count(row), self.count(column)))

    def _chosen(self, x: Expr, dtype: DType) -> tuple[Tile, Expr]:
        """Return the address and the mask of one load that stands for a choice among several."""
        if not isinstance(x, Select):
            load = bare_load(x, dtype)
            assert load is not None
            return self.address(load, None if load.value.dtype is dtype else dtype), load.mask
        (a, a_mask), (b, b_mask) = self._chosen(x.then, dtype), self._chosen(x.otherwise, dtype)
        mask = (x.condition & a_mask) | (~x.condition & b_mask)
        return self.choose(self.of(x.condition), a, b), mask

    def multiply(
        self, left: Tile, right: Tile, total: Tile | None, precision: DType = DType.float32
    ) -> Tile:
        let, shape = self.writer.let, (left.shape[0], right.shape[1])
        if left.shape[1] == 1:
            return let(
                "tl.fma({}, {}, {})",
                *(self.writer.broadcast(x, shape) for x in (left, right)),
                total,
            )
        if right.shape[1] == 1:
            sums = self.across(Op.add, let("{} * {}", left, self.writer.transposed(right)))
            return sums if total is None else let("{} + {}", total, sums)
        if self.method is float32.Method.compensated:
            return float32.compensated(self.writer, left, right, total)
        option = f'input_precision="{"tf32" if self.method is float32.Method.tf32 else "ieee"}"'
        if precision.is_integer and not self.writer.job.target.has_tensor_cores:
            # A step's sums are far below 2^24, so float32 holds them exactly.
            left, right = (let("{}.to(tl.float32)", x) for x in (left, right))
            return let("{} + {}.to(tl.int32)", total, self.multiply(left, right, None))
        if precision.is_integer:
            option = "out_dtype=tl.int32"
        elif precision.bits == 8:
            option = f"max_num_imprecise_acc={min(left.shape[1], _LONGEST_FLOAT8_SUM)}"
        return let("tl.dot({}, {}, {}, {})", left, right, total, option, shape=shape)

    # Plain reductions

    def across(self, op: Op, tile: Tile) -> Tile:
        """Combine each row's columns."""
        return self.writer.let("lanes.reduce_{}({})", op, tile, shape=(tile.shape[0], 1))

    def _reduce(self, x: Reduce) -> Tile:
        if x.dtype is DType.bool:
            op = Op.max if x.op in (Op.add, Op.max) else Op.min
            return self.of(Reduce(op, x.over, expr.cast(x.body, DType.int32)) > 0)
        outer = [self.tiles[index] for index in dims.indices_in(x.variables)]
        shape, block = common_shape(*outer), self.writer.block_of(*outer)
        index, (body,) = flattened(x.over, x.body)
        identity = expr.const(scalar.identity(x.op, x.dtype), x.dtype)
        count = 1 if shape and shape[1] > 1 else self.most_lanes
        if isinstance(index.extent, int):
            count = min(count, power_of_two(index.extent))
            if count == 1 and index.extent <= MOST_UNROLLED and not reductions_in(body):
                return self.of(_unrolled(x, identity))
        shape = shape if count == 1 else (shape[0] if shape else 1, count)
        steps = dims.ceildiv(index.extent, count)
        if steps == 1 and count > 1:
            inner = self.spanning(index, 1, count)
            terms = inner.or_else(inner.of(body), index, identity)
            return self.across(x.op, self.writer.broadcast(terms, shape))

        is_short = isinstance(steps, int) and steps <= _LONGEST_FLOAT32_SUM
        dtype = DType.float64 if x.dtype.is_float and x.op is Op.add and not is_short else x.dtype
        start = self.writer.broadcast(self.of(expr.cast(identity, dtype)), shape)
        total = self.writer.variable(block, start.name, shape)
        # A load or two to a step would leave each lane waiting for memory.
        loads = sum(index in load.variables for load in expr.loads_in(body))
        is_thin = count == 1 and isinstance(steps, int) and loads <= 2 and not body.loops
        options = {"loop_unroll_factor": _LOADS_IN_FLIGHT} if is_thin else {}
        with self.writer.loop(block, 0, self.dim(steps), **options) as step:
            inner = self.spanning(index, 1, count, step) if count > 1 else self.given(index, step)
            terms = self.convert(inner.or_else(inner.of(body), index, identity), x.dtype, dtype)
            step.block.do(
                "{} = {}", total, self.apply(x.op, dtype, total.inside(step.block), terms)
            )
        return self.convert(self.across(x.op, total) if count > 1 else total, dtype, x.dtype)


def bare_load(x: Expr, dtype: DType) -> Load | None:
    """Return the load if `x` is nothing but an element that is stored as `dtype`."""
    x = x.operand if isinstance(x, Cast) and dtype is DType.int8 else x
    for load in expr.loads_in(x)[:1]:
        if load.value.dtype is narrow.storage(dtype) and narrow.decode(load, dtype) is x:
            return load
    return None


def _is_choice_of_loads(x: Expr, dtype: DType, depth: Index) -> bool:
    """Tell whether each row or column of an operand is all of one tensor, as it is stored."""
    if not isinstance(x, Select):
        return dtype.bits >= 16 and depth in x.variables and bare_load(x, dtype) is not None
    sides = (_is_choice_of_loads(side, dtype, depth) for side in (x.then, x.otherwise))
    return depth not in x.condition.variables and all(sides)


def _unrolled(x: Reduce, identity: Expr) -> Expr:
    places = itertools.product(*(range(dims.estimate(index.extent)) for index in x.over))
    terms = (substitute(x.body, dict(zip(x.over, place, strict=True))) for place in places)
    return reduce(lambda total, term: expr.apply(x.op, total, term), terms, identity)
