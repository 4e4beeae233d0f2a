"""Kernel fusion: decides which values are stored, and inlines the others into their users.

Nodes are visited last to first, so that all the uses of a value are known when it is judged.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from typing import Any

from planish.ir import dims
from planish.ir.dims import Index
from planish.ir.expr import TRUE, Cast, Check, Expr, Fault, Load, Select, Value, loads_in
from planish.ir.graph import Compute, Graph, Map, Node, Scatter
from planish.ir.reductions import Attend, Dot, Reduction, anchor_of, fits_a_head, reductions_in
from planish.ir.terms import Term, Visit, rewrite, variables_of, walk
from planish.numerics import narrow
from planish.rewrite.analysis import cost_of, has_checks
from planish.rewrite.uses import Uses

_MOST_NODES = 48
"""The most nodes in one kernel, which bounds the time to compile it."""
_MOST_LEVELS = 100
"""The greatest depth of one kernel's expression, which is walked recursively."""
_LEVELS_OF_EMULATED_CAST = 30
_MOST_LEVELS_OF_LOAD = 40
_MOST_NESTED_DIVISIONS = 8
"""A load's index and mask may double in length with each gather and each division."""
_RECOMPUTE_BUDGET = 24
"""What may be computed again for each element, in the units of `cost_of`."""
_ALMOST_FREE = 2
_MOST_COST_OF_DECODING = 6
_MOST_RECOMPUTATIONS = 4
_FEWEST_ROWS = 8
_LONG_AXIS = 4096
_SMALL_BATCH = 3
"""Very long rows, such as whole images, are taken to be so few for each size that varies."""
_SMALL_TENSOR = 1 << 16


class _Place(enum.Enum):
    """Where in a kernel a load is."""

    top = enum.auto()
    reduced = enum.auto()
    staged = enum.auto()
    """In an operand of attention, which is read once for each tile of queries."""
    multiplied = enum.auto()
    """In an operand of a matmul, which is read many times."""


@dataclass(eq=False)
class _Kernel:
    root: Compute
    members: list[Compute]
    anchored: bool
    row_indices: list[frozenset[Index]] = field(default_factory=list)
    """What each of its plain reductions depends on."""
    quantizes: bool = False
    """Whether it already quantises a matmul's result. A second such value is best stored."""


@dataclass(frozen=True)
class _Use:
    kernel: _Kernel
    load: Load
    place: _Place
    loops: frozenset[Index]
    """The load runs once for each value of these."""
    spent: int = field(default=0, compare=False)
    """The cost of what is already recomputed on the way here."""
    level: int = field(default=0, compare=False)
    """How far down in the kernel's expression it may be."""

    @property
    def is_once(self) -> bool:
        """Whether it runs no more often than the value has elements."""
        count, size = dims.extent_of(self.loops), self.load.value.size
        return dims.at_most(count, size) or dims.estimate(count) <= dims.estimate(size)


def fuse(graph: Graph) -> Graph:
    return _Fuser(graph).run()


class _Fuser(Uses):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.uses: dict[Value, dict[_Use, None]] = defaultdict(dict)
        inlined: dict[Value, Map] = {}
        self.inlined = inlined
        self.element = cache(lambda load: inlined[load.value].inlined(load))
        self.expansion_cost: dict[Value, int] = {}
        self.decoding_cost: dict[Value, int] = {}
        """The cost of each value that dequantises one 8-bit tensor, which is smaller than it."""
        self.after_anchor: set[Value] = set()
        self.statistics: set[Value] = set()
        self.indexing: set[Value] = set()
        """What some index, mask or check is made of."""
        self._classify_values()

    def _classify_values(self) -> None:
        """Classify values by what they are made of.

        An expansion, such as a mask, is bigger than its sources. A value after an anchor can be
        stored by a matmul's epilogue at no cost. A statistic is a reduction, or made of one.
        """
        for node in self.graph.nodes:
            if not isinstance(node, Map):
                continue
            full = _full_inputs(node)
            self._note_decoding(node, full)
            if anchor_of(node.body) is not None:
                self.after_anchor.add(node.output)
            elif reductions_in(node.body) or (full and self.statistics.issuperset(full)):
                self.statistics.add(node.output)
            elif has_checks(node.body):
                continue
            elif any(x in self.after_anchor and len(self.users[x]) == 1 for x in full):
                self.after_anchor.add(node.output)
            elif all(value in self.expansion_cost for value in full):
                cost = cost_of(node.body) + sum(self.expansion_cost[value] + 1 for value in full)
                if cost <= _RECOMPUTE_BUDGET // 2 and (node.output.shape or not node.loads):
                    self.expansion_cost[node.output] = cost

    def _note_decoding(self, node: Map, full: set[Value]) -> None:
        if len(full) != 1 or node.body.loops:
            return
        [source] = full
        if source in self.decoding_cost or (source.dtype.is_integer and source.dtype.bits == 8):
            cost = self.decoding_cost.get(source, 0) + cost_of(node.body)
            is_plain = not has_checks(node.body) and not any(loads_in(*x.index) for x in node.loads)
            if cost <= _MOST_COST_OF_DECODING and is_plain:
                self.decoding_cost[node.output] = cost

    def run(self) -> Graph:
        kept: list[Node | _Kernel] = []
        for node in reversed(self.graph.nodes):
            if not isinstance(node, Compute):
                kept.append(node)
                continue
            uses = list(self.uses.pop(node.output, ()))
            if isinstance(node, Map) and self._should_inline(node, uses):
                self._inline(node, uses)
            elif uses or node.output in self.pinned:
                kept.append(self._start_kernel(node))
        return self.graph.with_nodes(
            self._finish(item) if isinstance(item, _Kernel) else item for item in reversed(kept)
        )

    # The cost model

    def _should_inline(self, node: Map, uses: list[_Use]) -> bool:
        body, value = node.body, node.output
        if value in self.pinned or _is_too_deep(node, uses):
            return False
        if any(use.place is _Place.multiplied for use in uses):
            # Such as the weights of the expert that each token has chosen.
            is_picked = len(uses) == 1 and uses[0].is_once and _looks_up_floats(body)
            return is_picked or (isinstance(body, Load) and len(node.loads) == 1)
        at_run_time = any(use.kernel.root.output not in self.weights for use in uses)
        if value in self.weights and at_run_time and value not in self.expansion_cost:
            return False
        if [use.place for use in uses] == [_Place.staged] and self._looks_up_rows(body):
            return True  # Such as the pages of a KV cache.
        if self._is_quantized_result(value) and any(use.kernel.quantizes for use in uses):
            return False
        if value in self.statistics or anchor_of(body) is not None:
            return len({(use.kernel, use.load) for use in uses}) == 1 and self._fits(node, uses[0])
        if value in self.expansion_cost or value in self.decoding_cost:
            return not _is_shared_table(node, uses)
        is_piece = len(uses) == 1 and uses[0].load.mask is not TRUE and len(node.loads) == 1
        if is_piece and cost_of(body) <= _ALMOST_FREE and not has_checks(body):
            return value not in self.after_anchor
        if len(uses) == 1 and uses[0].is_once:
            return value not in self.after_anchor or not _belongs_in_epilogue(node, uses[0])
        return self._is_worth_recomputing(node, uses)

    def _looks_up_rows(self, x: Expr) -> bool:
        if not isinstance(x, Load) or x.mask is not TRUE or x.value in self.weights:
            return False
        return any(map(_is_gathered, x.index)) and isinstance(x.index[-1], Index)

    def _is_quantized_result(self, value: Value) -> bool:
        return value in self.after_anchor and value.dtype.is_integer and value.dtype.itemsize == 1

    def _is_worth_recomputing(self, node: Map, uses: list[_Use]) -> bool:
        """Tell whether a node is cheap, and reads no more than loading its result would."""
        full = _full_inputs(node)
        if node.output in self.after_anchor or len(full) > 1 or has_checks(node.body):
            return False
        is_shared = len({use.kernel for use in uses}) > 1
        if _narrows(node) and (is_shared or any(use.place is _Place.staged for use in uses)):
            return False
        if len(uses) > _MOST_RECOMPUTATIONS or not all(
            u.is_once or u.place is _Place.staged for u in uses
        ):
            return False
        budget = _ALMOST_FREE if is_shared else _RECOMPUTE_BUDGET
        return all(use.spent + cost_of(node.body) <= budget for use in uses)

    def _fits(self, node: Map, use: _Use) -> bool:
        """Tell whether a reduction can run inside the kernel of its one use."""
        kernel, load = use.kernel, use.load
        if not reductions_in(node.body) and use.is_once:
            return True
        if kernel.anchored or load.mask is not TRUE or not isinstance(kernel.root, Map):
            return False
        needs = frozenset(dims.indices_in(load.variables))
        if not needs <= set(kernel.root.axes) or any(_is_gathered(i) for i in load.index):
            return False
        if (anchor := anchor_of(node.body)) is not None:
            alone = use.place is _Place.top and not kernel.row_indices
            return (
                alone
                and node.output not in self.indexing
                and use.is_once
                and _keeps_roles(node, anchor, load)
            )
        count = dims.extent_of(needs)
        length = dims.floordiv(kernel.root.output.size, count)
        is_long = dims.estimate(length, _LONG_AXIS) >= _SMALL_TENSOR
        rows = dims.estimate(count, _SMALL_BATCH) if is_long else dims.estimate(count)
        nested = all(needs <= other or other <= needs for other in kernel.row_indices)
        is_small = not is_long and dims.estimate(kernel.root.output.size) < _SMALL_TENSOR
        parallel = rows >= _FEWEST_ROWS or is_small
        return nested and parallel and replace(use, loops=needs).is_once

    # Bookkeeping

    def _start_kernel(self, node: Compute) -> _Kernel:
        kernel = _Kernel(node, [node], anchored=False)
        axes, level = frozenset(dims.indices_in(node.axes)), _levels(node)
        self._record(kernel, node.body, _Place.top, axes, 0, level)
        if isinstance(node, Scatter):
            for term in node.terms[1:]:
                self._record(kernel, term, _Place.top, frozenset(node.over), 0, level)
        return kernel

    def _inline(self, node: Map, uses: list[_Use]) -> None:
        self.inlined[node.output] = node
        if node.output in self.indexing:
            self.indexing.update(node.inputs)
        recomputed = cost_of(node.body) if len(uses) > 1 else 0
        levels = _levels(node)
        for use in uses:
            if use.kernel.members[-1] is not node:
                use.kernel.members.append(node)
            use.kernel.quantizes |= self._is_quantized_result(node.output)
            element = self.element(use.load)
            loops = use.loops
            if node.output in self.statistics:
                loops = frozenset(dims.indices_in(use.load.variables))
            spent, level = use.spent + recomputed, use.level + levels
            self._record(use.kernel, element, use.place, loops, spent, level)

    def _record(
        self,
        kernel: _Kernel,
        root: Any,
        place: _Place,
        loops: frozenset[Index],
        spent: int,
        level: int,
    ) -> None:
        """Note each load in `root` as a use."""
        reductions: dict[Reduction, None] = {}

        def enter(term: Term) -> bool:
            if isinstance(term, Reduction):
                reductions[term] = None
            return term.reads_memory and not isinstance(term, Reduction)

        for term in walk(root, enter=enter):
            if isinstance(term, Load):
                self.uses[term.value][_Use(kernel, term, place, loops, spent, level)] = None
                self.indexing.update(inner.value for inner in loads_in(*term.children))
            elif isinstance(term, Check) and term.fault is not Fault.overflow:
                self.indexing.update(inner.value for inner in loads_in(term.ok))
        for reduction in reductions:
            needs = frozenset(dims.indices_in(reduction.variables))
            if isinstance(reduction, Attend):
                places = [_Place.reduced, _Place.staged] + [_Place.reduced] * len(reduction.bounds)
            elif isinstance(reduction, Dot):
                places = [_Place.multiplied if place is _Place.top else _Place.staged] * 2
            else:
                places = [_Place.reduced]
                kernel.row_indices.append(needs)
            kernel.anchored |= isinstance(reduction, Attend | Dot)
            for child, inner in zip(reduction.children, places, strict=True):
                self._record(kernel, child, inner, needs | set(reduction.over), spent, level)

    def _finish(self, kernel: _Kernel) -> Compute:
        def rule(term: Term, visit: Visit) -> Any:
            if isinstance(term, Load) and term.value in self.inlined:
                return visit(self.element(term))
            return None if term.reads_memory else term

        if len(kernel.members) == 1:
            return kernel.root
        origins = {name: None for node in reversed(kernel.members) for name in node.origins}
        node = kernel.root.with_terms(lambda term: rewrite(term, rule))
        return replace(node, origins=tuple(origins))


def _is_shared_table(node: Map, uses: list[_Use]) -> bool:
    """Tell whether it joins tables into one that several kernels broadcast, as of rotary angles."""
    is_joined = isinstance(node.body, Select) and len(node.loads) > 1
    is_broadcast = all(use.place is _Place.top and not use.is_once for use in uses)
    return is_joined and is_broadcast and len({use.kernel for use in uses}) > 1


def _belongs_in_epilogue(node: Map, use: _Use) -> bool:
    """Tell whether an operation should stay in the epilogue of the matmul that it follows.

    Attention would compute it again for each tile. Another matmul's epilogue is short of
    registers for the vectors of a second bias or norm, such as that of a ResNet's skip connection.
    """
    if use.place is _Place.staged:
        return True
    large = [value for value in node.inputs if value.size == node.output.size]
    is_scaling = len(large) == 1 and _full_inputs(node) == {*large} != {*node.inputs}
    return is_scaling and use.kernel.anchored and use.place is _Place.top


def _is_too_deep(node: Map, uses: list[_Use]) -> bool:
    levels, divisions = _levels(node), max(map(_divisions, node.loads), default=0)
    return any(
        len(use.kernel.members) >= _MOST_NODES
        or use.level + levels > _MOST_LEVELS
        or use.load.height > _MOST_LEVELS_OF_LOAD
        or (divisions > 0 and _divisions(use.load) > max(0, _MOST_NESTED_DIVISIONS - divisions))
        for use in uses
    )


def _levels(node: Compute) -> int:
    """Return how many levels a node puts above what it loads."""
    terms = walk(*node.terms, enter=lambda term: isinstance(term, Expr))
    emulated = sum(isinstance(x, Cast) and narrow.storage(x.to) is not x.to for x in terms)
    lowest = min((load.height for load in node.loads), default=0)
    return node.body.height - lowest + emulated * _LEVELS_OF_EMULATED_CAST


def _divisions(load: Load) -> int:
    """Return how deeply divisions, minima and maxima of indices nest in a load's index."""
    return max(map(_nesting, load.index), default=0)


def _nesting(dim: dims.Dim) -> int:
    nested = (
        atom
        for atom in dims.atoms_of(dim)
        if isinstance(atom, dims.Binary) and (atom.reads_memory or dims.indices_in(atom.variables))
    )
    return max((1 + max(map(_nesting, atom.children)) for atom in nested), default=0)


def _full_inputs(node: Map) -> set[Value]:
    """Return the inputs that are not broadcast."""
    axes = frozenset(dims.indices_in(node.axes))
    return {load.value for load in node.loads if axes <= load.variables}


def _narrows(node: Map) -> bool:
    return any(x.dtype.bits > node.output.dtype.bits >= 8 for x in _full_inputs(node))


def _looks_up_floats(x: Expr) -> bool:
    stored = x.result.value.dtype if isinstance(x, Check) and isinstance(x.result, Load) else None
    return stored is not None and stored.is_float and stored.bits >= 16


def _is_gathered(index: dims.Dim) -> bool:
    return not isinstance(index, int) and index.reads_memory


def _keeps_roles(node: Map, anchor: Dot | Attend, load: Load) -> bool:
    """Tell whether the anchor's batch, rows and columns stay apart when indexed as in `load`.

    Attention's columns must also stay a fixed few.
    """
    at = dict(zip(node.axes, load.index, strict=True))
    groups = [
        set(dims.indices_in(variables_of(*(at[axis] for axis in role))))
        for role in anchor.roles(dims.indices_in(node.axes))
    ]
    if isinstance(anchor, Attend) and not fits_a_head(groups[-1]):
        return False
    return all(a.isdisjoint(b) for a, b in combinations(groups, 2))
