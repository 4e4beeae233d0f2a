"""Sorts, selection and non-maximum suppression, by a quicksort that skips what is not needed.

Each row is sorted in place in the output. An item is a 32-bit key above a position, or for 64-bit
keys the position alone. No two items are equal, so the sort is stable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from planish.backends.cpu.codegen.frame import Generated, KernelFrame, kernel_frame
from planish.backends.cpu.codegen.llvm import I64, Module, Reg, Type, Variable, constant
from planish.backends.cpu.codegen.scope import Given, Scope, element
from planish.backends.cpu.codegen.work import PlainWork
from planish.backends.kernel import Kernel
from planish.executable.cpu.target import Target
from planish.ir import dims, expr
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Expr, Load, Value
from planish.ir.reductions import Reduce
from planish.ir.scalar import Op
from planish.ir.terms import Term, substitute, swapped, walk
from planish.numerics.ordering import sort_key

_CYCLES_PER_ELEMENT = 30
_LONGEST_INSERTION_SORT = 12
_GROWTH = 4
"""Of the part of a row that has been scanned, from one round of selection to the next."""
_MOST_PENDING = 1 << 10
"""Random pivots nest about 2 log2(n) ranges deep."""
_MOST_COPIED, _MOST_COPIED_TERMS = 1 << 13, 16
_POSITION = (1 << 32) - 1
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407
"""Knuth's linear congruential generator."""


def generate(kernel: Kernel, target: Target) -> Generated:
    kind = _Suppression if kernel.kind == "suppress" else _Selection
    rows, module = kernel.indices[: -kernel.sequential_loops], Module()
    with (
        kernel_frame(module, kernel, target, target.lanes()) as (frame, root),
        frame.units(root, dims.extent_of(rows)) as (scope, unit),
    ):
        at = scope.spread(unit, rows)
        place, body = substitute(kernel.target, at), substitute(kernel.body, at)
        if body.dtype.is_integer and body.dtype.bits == 64:  # Such as ids, which seldom spread far.
            least, most = (Reduce(op, kernel.indices[-1:], body) for op in (Op.min, Op.max))
            is_narrow = expr.cast(most - least, DType.uint64) <= _POSITION
            scope.bind(offset := Given("least", body.dtype), scope[least])
            narrowed = expr.cast(body - offset, DType.uint32)
            with scope.block.either(scope[is_narrow]) as sides:
                for side, key in zip(sides, (narrowed, body), strict=True):
                    kind(frame, root, scope.inside(side), kernel, place, key).run()
        else:
            kind(frame, root, scope, kernel, place, body).run()
    elements = dims.extent_of(rows) * kernel.indices[-1].extent
    units = dims.extent_of(rows) * dims.minimum(elements, 1)
    return Generated(str(module), PlainWork(units, elements * _CYCLES_PER_ELEMENT))


@contextmanager
def _repeat(scope: Scope) -> Iterator[tuple[Scope, Variable]]:
    with scope.block.repeat() as (block, again):
        yield scope.inside(block), again


def _value(scope: Scope, variable: Variable) -> Dim:
    return scope.named(variable.get(scope.block))


class _Quicksort:
    def __init__(
        self,
        frame: KernelFrame,
        root: Scope,
        scope: Scope,
        kernel: Kernel,
        place: Load,
        body: Expr,
    ) -> None:
        self.scope, self.kernel, self.place, self.body = scope, kernel, place, body
        self.along = kernel.indices[-1]
        self.length = self.along.extent
        wanted = self.length if kernel.needed is None else kernel.needed
        self.needed = dims.maximum(dims.minimum(wanted, self.length), 1)
        self.is_packed = body.dtype.bits <= 32
        self.scratch = partial(frame.scratch, root)
        self.pending = self.scratch(2 * _MOST_PENDING, DType.int64)
        self.filled = scope.block.variable(constant(0, I64))
        # Pivots never change the result. An address varies, so no input is always the worst case.
        seed = scope.block.convert("ptrtoint", frame.pointers[self.pending], "i64")
        self.random = scope.block.variable(seed)

    def value(self, at: Dim) -> Expr:
        """Every loop that is not over rows is put at this position."""
        own = self.kernel.indices[-self.kernel.sequential_loops :]
        return substitute(self.body, dict.fromkeys(own, at))

    def key(self, at: Dim) -> Expr:
        return sort_key(self.value(at), self.kernel.descending)

    def slot(self, at: Dim) -> Load:
        return substitute(self.place, {self.along: at})

    def read(self, scope: Scope, at: Dim) -> Dim:
        return scope.named(scope.load(self.slot(at)))

    def position(self, scope: Scope, item: Dim) -> Dim:
        if not self.is_packed:
            return item
        return scope.named(scope.block.binary("and", scope[item], _POSITION))

    def precedes(self, scope: Scope, a: Dim, b: Dim) -> Reg:
        if self.is_packed:
            return scope.block.compare("slt", scope[a], scope[b])
        x, y = self.key(a), self.key(b)
        return scope[(x < y) | (expr.equal(x, y) & expr.less(a, b))]

    def collect(self, outer: Scope, start: Dim, stop: Dim, admits: Callable[[Dim], Expr]) -> None:
        """Append an item for each admitted position in the vectors numbered [start, stop)."""
        for scope, at, active in outer.vectors(self.length, start, stop):
            b, admitted = scope.block, scope.at(admits(self.along), {self.along: at}, active)
            mask, word = scope.vector(admitted & active), Type(f"i{scope.lanes}")
            bits = b.convert("zext", b.emit(word, f"bitcast {mask} to {word}"), "i64")
            left = b.variable(bits)
            with b.when(b.compare("ne", bits, 0)) as some, _repeat(scope.inside(some)) as loop:
                inner, again = loop
                b, bits = inner.block, left.get(inner.block)
                lane = b.call("llvm.cttz.i64", I64, bits, constant(1, Type("i1")))
                found = substitute(at, {scope.lane: inner.named(lane)})
                item, filled = inner[found], _value(inner, self.filled)
                if self.is_packed:
                    key = inner[expr.cast(self.key(found), DType.int64)]
                    item = b.binary("or", b.binary("shl", key, 32), item)
                inner.store(self.slot(filled), item)
                self.filled.set(b, inner[filled + 1])
                left.set(b, rest := b.binary("and", bits, b.sub(bits, 1)))
                again.set(b, b.compare("ne", rest, 0))

    @contextmanager
    def sorting(
        self, outer: Scope, is_wanted: Callable[[Scope, Dim, Dim], Expr]
    ) -> Iterator[tuple[Scope, Dim, Dim]]:
        """Sort the wanted ranges of the items. Yields each as it is done, from left to right."""
        depth = outer.block.variable(constant(0, I64))

        def push(scope: Scope, start: Dim, stop: Dim) -> None:
            top = _value(scope, depth)
            for side, bound in enumerate((start, stop)):
                scope.store(element(self.pending, 2 * top + side), scope[bound])
            depth.set(scope.block, scope[top + 1])

        push(outer, 0, _value(outer, self.filled))
        with _repeat(outer) as (scope, again):
            top = _value(scope, depth) - 1
            depth.set(scope.block, scope[top])
            start, stop = (
                scope.named(scope.load(element(self.pending, 2 * top + side))) for side in (0, 1)
            )
            is_long = expr.less(start + _LONGEST_INSERTION_SORT, stop)
            splits = is_long & expr.less(top + 2, _MOST_PENDING)
            with (
                scope.when(is_wanted(scope, start, stop)) as wanted,
                wanted.block.either(wanted[splits]) as sides,
            ):
                long, short = (wanted.inside(side, sealed=True) for side in sides)
                middle = self._partition(long, start, stop)
                push(long, middle, stop)
                push(long, start, middle)
                self._insertion_sort(short, start, stop)
                yield short, start, stop
            again.set(scope.block, scope[expr.less(0, _value(scope, depth))])

    def _partition(self, scope: Scope, start: Dim, stop: Dim) -> Dim:
        """Lomuto's scheme with no branch. Neither side is empty, for the pivot is a median."""
        b, third = scope.block, (stop - start) // 3
        self.random.set(b, state := b.add(b.mul(self.random.get(b), _MULTIPLIER), _INCREMENT))
        share = b.binary("lshr", b.mul(b.binary("lshr", state, 32), scope[third]), 32)
        x, y, z = (self.read(scope, start + scope.named(share) + part * third) for part in range(3))
        xy, yz, xz = (self.precedes(scope, *pair) for pair in ((x, y), (y, z), (x, z)))
        outer = b.select(b.compare("eq", xy, xz), scope[z], scope[x])
        pivot = scope.named(b.select(b.compare("eq", xy, yz), scope[y], outer))
        middle = b.variable(scope[start])
        with scope.loop(self.length, start, stop) as (inner, at):
            b, item, border = inner.block, self.read(inner, at), _value(inner, middle)
            inner.store(self.slot(at), inner.load(self.slot(border)))
            inner.store(self.slot(border), inner[item])
            moves = b.convert("zext", self.precedes(inner, item, pivot), "i64")
            middle.set(b, b.add(inner[border], moves))
        return _value(scope, middle)

    def _insertion_sort(self, scope: Scope, start: Dim, stop: Dim) -> None:
        """Each item is compared with all before it, which costs less than a mispredicted exit."""
        with scope.loop(self.length, start + 1, stop) as (outer, end):
            carried = outer.block.variable(outer.load(self.slot(end)))
            with outer.loop(self.length, start, end) as (inner, at):
                b, old, new = inner.block, self.read(inner, at), _value(inner, carried)
                swaps = self.precedes(inner, new, old)
                inner.store(self.slot(at), b.select(swaps, inner[new], inner[old]))
                carried.set(b, b.select(swaps, inner[old], inner[new]))
            outer.store(self.slot(end), carried.get(outer.block))


class _Selection(_Quicksort):
    """Each round scans more of the row for items that beat the last of those needed so far."""

    def run(self) -> None:
        outer, needed = self.scope, self.needed
        first, vectors = self.kernel.skipped, dims.ceildiv(self.length, outer.lanes)
        scanned, last = (outer.block.variable(constant(0, I64)) for _ in range(2))
        with _repeat(outer) as (scope, again):
            start, bar = _value(scope, scanned), self.key(_value(scope, last))
            least = dims.ceildiv(_GROWTH * needed, outer.lanes)
            stop = scope.named(scope[dims.minimum(dims.maximum(start * _GROWTH, least), vectors)])
            self.collect(scope, start, stop, lambda at: expr.equal(start, 0) | (self.key(at) < bar))
            goes_on = expr.less(stop, vectors)
            low = expr.select(goes_on, needed - 1, first)
            with self.sorting(scope, lambda _, a, z: expr.less(a, needed) & (low < z)):
                pass
            last.set(scope.block, scope[self.position(scope, self.read(scope, needed - 1))])
            self.filled.set(scope.block, scope[needed])
            scanned.set(scope.block, scope[stop])
            again.set(scope.block, scope[goes_on])
        if self.is_packed:
            with outer.loop(self.length, dims.maximum(first, 0), needed) as (scope, at):
                scope.store(self.slot(at), scope[self.position(scope, self.read(scope, at))])


class _Suppression(_Quicksort):
    """Each range is judged as soon as it is sorted. The positions taken overwrite earlier items."""

    def run(self) -> None:
        outer, vectors = self.scope, dims.ceildiv(self.length, self.scope.lanes)
        earlier, taken = self.kernel.indices[-2], outer.block.variable(constant(0, I64))
        self.collect(outer, 0, vectors, lambda at: ~expr.is_nan(self.value(at)))
        copies = {x: self.scratch(_MOST_COPIED + 1, x.dtype) for x in self._terms_of_earlier()}

        def lacks_some(scope: Scope, *_: Dim) -> Expr:
            return expr.less(_value(scope, taken), self.needed)

        with (
            self.sorting(outer, lacks_some) as (ranged, start, stop),
            ranged.loop(self.length, start, stop) as (scope, at),
        ):
            count, position = _value(scope, taken), self.position(scope, self.read(scope, at))
            copied, is_clear = dims.minimum(count, _MOST_COPIED), scope.block.variable(scope[TRUE])
            self._test(scope, position, 0, copied, copies, is_clear)
            with scope.when(expr.less(copied, count)) as beyond:
                self._test(beyond, position, copied, count, {}, is_clear)
            scope.store(self.slot(count), scope[position])
            for term, buffer in copies.items():
                scope.store(element(buffer, copied), scope[substitute(term, {earlier: position})])
            stays = scope.block.convert("zext", is_clear.get(scope.block), "i64")
            taken.set(scope.block, scope.block.add(scope[count], stays))
        with outer.loop(self.length, _value(outer, taken), self.needed) as (scope, at):
            scope.store(self.slot(at), scope[-1])

    def _terms_of_earlier(self) -> list[Expr]:
        """Return what to copy side by side, such as a box's corners, so tests need no gather."""

        def is_one(x: Term) -> bool:
            is_number = isinstance(x, Expr) and x.dtype.bits >= 32 and x.reads_memory
            return is_number and x.variables & {earlier, self.along} == {earlier}

        earlier = self.kernel.indices[-2]
        parents = walk(self.body, enter=lambda x: self.along in x.variables)
        found = (x for parent in parents for x in parent.children if isinstance(x, Expr))
        terms = dict.fromkeys(filter(is_one, found))
        # The tallest go first, for they may hold the others.
        return sorted(terms, key=lambda x: -x.height)[:_MOST_COPIED_TERMS]

    def _test(
        self,
        outer: Scope,
        position: Dim,
        start: Dim,
        stop: Dim,
        copies: Mapping[Expr, Value],
        is_clear: Variable,
    ) -> None:
        """Go through the positions taken, a vector at a time, until one excludes this one."""
        done = outer.block.variable(outer[start])
        with _repeat(outer) as (scope, again):
            b, first = scope.block, _value(scope, done)
            at, active = first + scope.lane, expr.less(first + scope.lane, stop)
            slots = Load(self.place.value, self.slot(at).index, active)
            body = self.body
            for term, buffer in copies.items():
                body = swapped(body, term, element(buffer, at, active))
            # Lanes that are off test position 0.
            earlier = {self.kernel.indices[-2]: expr.computed(slots, self.length)}
            is_excluded = expr.is_nan(substitute(body, {**earlier, self.along: position})) & active
            none = b.binary("xor", b.any(scope.vector(is_excluded)), 1)
            is_clear.set(b, none := b.binary("and", none, is_clear.get(b)))
            done.set(b, scope[first + scope.lanes])
            again.set(b, b.binary("and", none, scope[expr.less(first + scope.lanes, stop)]))
