"""Lowers a node to kernels: loop nests over flat buffers, which name no particular value.

Kernels of equal structure are equal, so twelve equal layers compile once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index, Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Cast, Expr, Load, Position, Value
from planish.ir.graph import (
    Compute,
    FirstPiece,
    Iterate,
    Scan,
    Scatter,
    SliceUpdate,
    Sort,
    Suppress,
)
from planish.ir.reductions import Reduce, Reduction, reductions_in
from planish.ir.scalar import Op
from planish.ir.terms import Term, Visit, rewrite, substitute, variables_of, walk
from planish.numerics import narrow


@dataclass(frozen=True)
class Kernel:
    """For each value of `indices`, outermost first, `body` goes to the element `target` names.

    Every load has one index, an offset in elements. Types that hardware lacks have become bits.
    """

    kind: Literal["map", "scan", "sort", "suppress", "iterate", "scatter"]
    indices: tuple[Index, ...]
    target: Load
    body: Expr
    buffers: tuple[Value, ...] = ()
    """The target's is the first."""
    symbols: tuple[Symbol, ...] = ()
    op: Op | None = None
    """How a scan or a scatter combines. A scan or a sort runs along the last of `indices`."""
    descending: bool = False
    needed: Dim | None = None
    skipped: Dim = 0
    """Only a sort's results in [skipped, needed) are read."""
    steps: int = 0
    """The most that an iteration takes."""
    stored: DType | None = None
    """For a scan or a scatter, which must combine before they `narrow.encode`: the real type."""
    in_place: bool = False
    """Whether it overwrites part of a tensor that earlier kernels have read."""

    @property
    def sequential_loops(self) -> int:
        """How many of the last indices are not rows. `earlier` or `state` is the last but one."""
        return {"scan": 1, "sort": 1, "suppress": 2, "iterate": 2}.get(self.kind, 0)

    def substituted(self, new: Mapping[Index, Dim]) -> Kernel:
        return replace(self, target=substitute(self.target, new), body=substitute(self.body, new))

    def split(self, index: Index, outer: Index, inner: Index) -> Kernel:
        """Make two loops of one."""
        at = self.indices.index(index)
        indices = (*self.indices[:at], outer, inner, *self.indices[at + 1 :])
        return replace(self.substituted({index: outer * inner.extent + inner}), indices=indices)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    values: tuple[Value, ...]
    """What each of the kernel's buffers is."""
    node: Compute


def launches(node: Compute) -> list[Launch]:
    """Return the kernels that compute a node: one, or a fill and the updates of a scatter."""
    axes = dims.indices_in(node.axes)
    whole = Kernel("map", axes, Load(node.output, node.axes, TRUE), node.body)
    dtype = node.output.dtype
    if isinstance(node, Scan | Sort | Iterate):
        axis = len(node.axes) - 1 if isinstance(node, Iterate) else node.axis
        last = along if isinstance(along := node.axes[axis], Index) else Index(axis, 1)
        whole = replace(whole, indices=(*(index for index in axes if index is not last), last))
        if isinstance(node, Scan):
            terms = expr.cast(node.body, node.accumulator)
            return [_lower(node, replace(whole, kind="scan", body=terms, op=node.op, stored=dtype))]
        if isinstance(node, Iterate):
            loops = (*whole.indices[:-1], node.state, last)
            return [_lower(node, replace(whole, kind="iterate", indices=loops, steps=node.steps))]
        needed = None if node.needed == last.extent else node.needed
        sort = replace(whole, kind="sort", descending=node.descending)
        sort = replace(sort, needed=needed, skipped=node.skipped)
        if isinstance(node, Suppress):
            sort = replace(sort, kind="suppress", indices=(*whole.indices[:-1], node.earlier, last))
        return [_lower(node, sort)]
    if isinstance(node, Scatter):
        target = Load(node.output, node.target, node.mask)
        updates = Kernel("scatter", node.over, target, node.update, op=node.op, stored=dtype)
        if isinstance(node, SliceUpdate):
            updates = Kernel("map", node.over, target, node.update)
        if isinstance(node, FirstPiece):
            return [_lower(node, updates)]
        if node.in_place:
            return [_lower(node, replace(updates, in_place=True))]
        return [_lower(node, whole), _lower(node, updates)]
    return [_lower(node, whole)]


@cache
def _buffer(slot: int, dtype: DType) -> Value:
    return Value(dtype, (Symbol("length", False),), f"buffer{slot}")


def _lower(node: Compute, draft: Kernel) -> Launch:
    """Replace the draft's values by flat buffers, and its narrow types by their bits."""
    buffers: dict[Value, Value] = {}

    def flat(load: Load, visit: Visit) -> Load:
        value = load.value
        buffer = buffers.setdefault(value, _buffer(len(buffers), narrow.storage(value.dtype)))
        offset = row_major.flatten([*map(visit, load.index)], value.shape)
        return Load(buffer, (offset,), visit(load.mask))

    def rule(term: Term, visit: Visit) -> Any:
        if isinstance(term, Load):
            bits = flat(term, visit)
            element = _decoded(bits, term.value.dtype)
            # A masked load gives zero bits, which is not zero in a type that has none.
            lacks_zero = term.value.dtype is DType.float8_e8m0fnu
            return expr.select(bits.mask, element, 0) if lacks_zero else element
        if isinstance(term, Cast) and _is_emulated(term.to):
            return _decoded(encoded(expr.cast(visit(term.operand), term.dtype), term.to), term.to)
        return None if isinstance(term, Expr) or term.reads_memory else term

    target = flat(draft.target, lambda term: rewrite(term, rule))
    body = rewrite(draft.body, rule)
    if draft.op is None and not isinstance(node, Sort):
        body = encoded(body, node.output.dtype)
    kernel = replace(draft, target=target, body=body, buffers=tuple(buffers.values()))
    return Launch(_with_fewest_loops(_renumbered(kernel)), tuple(buffers), node)


@lru_cache(maxsize=1024)
def _with_fewest_loops(kernel: Kernel) -> Kernel:
    free = len(kernel.indices) - kernel.sequential_loops
    terms = (kernel.target, _with_merged_reductions(kernel.body))
    merged, (target, body) = _merge(kernel.indices[:free], terms)
    indices = (*merged, *kernel.indices[free:])
    loops = [*indices, *(index for r in reductions_in(target, body) for index in r.over)]
    sizes = [kernel.skipped, *(index.extent for index in loops)]
    variables = variables_of(target, body, *sizes, 0 if kernel.needed is None else kernel.needed)
    symbols = tuple(sorted((v for v in variables if isinstance(v, Symbol)), key=str))
    return _renumbered(replace(kernel, indices=indices, target=target, body=body, symbols=symbols))


def _is_emulated(dtype: DType) -> bool:
    return narrow.storage(dtype) is not dtype


def _decoded(bits: Expr, dtype: DType) -> Expr:
    return narrow.decode(bits, dtype) if _is_emulated(dtype) else bits


def encoded(x: Expr, dtype: DType) -> Expr:
    return narrow.encode(x, dtype) if _is_emulated(dtype) else x


def combined(kernel: Kernel, update: Expr) -> Expr:
    """Return what a scatter stores: the update, combined with what is there."""
    if kernel.op is None or kernel.stored is None:
        return update
    return encoded(
        expr.apply(kernel.op, _decoded(kernel.target, kernel.stored), update), kernel.stored
    )


def offset_of(load: Load) -> Dim:
    return load.index[0]


def _dims_in(terms: Sequence[Any]) -> list[Dim]:
    found = walk(*terms, enter=lambda term: isinstance(term, Expr) or term.reads_memory)
    return [term.children[0] for term in found if isinstance(term, Load | Position)]


def _merge(indices: Sequence[Index], terms: tuple[Any, ...]) -> tuple[list[Index], tuple[Any, ...]]:
    """Make one loop of each two neighbours that every access steps through as one."""
    merged = list(indices[:1])
    for inner in indices[1:]:
        outer = merged[-1]
        steps = [
            (dims.stride_along(d, outer), dims.stride_along(d, inner)) for d in _dims_in(terms)
        ]
        if all(small is not None and big == small * inner.extent for big, small in steps):
            merged[-1] = Index(outer.number, outer.extent * inner.extent)
            terms = tuple(substitute(term, {outer: 0, inner: merged[-1]}) for term in terms)
        else:
            merged.append(inner)
    return merged, terms


def _with_merged_reductions(body: Expr) -> Expr:
    def rule(term: Term, visit: Visit) -> Any:
        if not isinstance(term, Reduction):
            return None if isinstance(term, Expr) or term.reads_memory else term
        children = tuple(map(visit, term.children))
        over = by_falling_stride(term.over, term.body) if isinstance(term, Reduce) else term.over
        return term.rebind(*_merge(over, children))

    return rewrite(body, rule)


def stride_in(x: Expr, indices: Sequence[Index]) -> Callable[[Index], float]:
    """Return about how far each index steps through the main tensor that `x` reads."""
    offsets = [row_major.flatten(load.index, load.value.shape) for load in expr.loads_in(x)]
    widest = max(offsets, key=lambda at: len(variables_of(at) & set(indices)), default=0)

    def stride(index: Index) -> float:
        step = dims.stride_along(widest, index)
        return math.inf if step is None or step == 0 else abs(dims.estimate(step))

    return stride


def by_falling_stride(indices: Sequence[Index], x: Expr) -> list[Index]:
    """Order loops so that the innermost walks through the memory of `x` most closely."""
    return sorted(indices, key=stride_in(x, indices), reverse=True)


def _renumbered(kernel: Kernel) -> Kernel:
    """Number the indices, bound ones too, in order of appearance."""
    bound = (index for r in reductions_in(kernel.target, kernel.body) for index in r.over)
    old = dict.fromkeys([*kernel.indices, *bound])
    new = {index: Index(number, index.extent) for number, index in enumerate(old)}

    def rule(term: Term, visit: Visit) -> Any:
        if isinstance(term, Reduction):
            return term.rebind([new[index] for index in term.over], [*map(visit, term.children)])
        return new[term] if isinstance(term, Index) else None

    target, body = rewrite(kernel.target, rule), rewrite(kernel.body, rule)
    return replace(
        kernel, indices=tuple(map(new.__getitem__, kernel.indices)), target=target, body=body
    )
