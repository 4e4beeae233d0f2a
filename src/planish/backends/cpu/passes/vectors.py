"""Two passes that help vector loops: one avoids gathers, and one precomputes gather indices."""

from __future__ import annotations

from planish.backends.cpu.pieces import pieces_of
from planish.ir import dims, expr, row_major
from planish.ir.dims import Dim, Index
from planish.ir.expr import TRUE, Expr, Load, loads_in
from planish.ir.graph import Graph, Map
from planish.ir.reductions import Attend, anchor_of
from planish.ir.terms import substitute, variables_of
from planish.rewrite.rewriter import Rewriter, replace_loads

_SHORTEST_ROW = 16
_FEWEST_REUSES = 16


def transpose_gathered_operands(graph: Graph) -> Graph:
    """Copy small operands that vectors would have to gather, such as a depthwise filter or the
    statistics of a group of channels, so that they run along the kernel's last axes."""
    rewriter = Rewriter(graph)

    def relaid(node: Map) -> Map:
        anchor = anchor_of(node.body)
        if isinstance(anchor, Attend):
            return _with_bias_along_queries(node, anchor, rewriter)
        if anchor is not None or rewriter.is_weight(node.body):
            return node
        axes = dims.indices_in(node.axes)
        tails = (axes[-count:] for count in range(1, len(axes) + 1))
        last = next((t for t in tails if dims.estimate(dims.extent_of(t)) >= _SHORTEST_ROW), axes)
        [position] = dims.fresh_indices([dims.extent_of(last)])
        reads = dims.estimate(node.output.size * dims.extent_of(node.loops))

        def copied(load: Load) -> Expr | None:
            if not isinstance(position, Index) or loads_in(*load.children) or load.mask is not TRUE:
                return None
            offset = substitute(
                row_major.flatten(load.index, load.value.shape), row_major.spread(position, last)
            )
            if dims.stride_along(dims.recombine(offset), position) in (0, 1):
                return None
            others = [i for i in (*axes, *node.loops) if i in load.variables and i not in last]
            order = [*dict.fromkeys(others), *last]
            is_small = dims.estimate(dims.extent_of(order)) * _FEWEST_REUSES <= reads
            is_reduced = not load.variables.isdisjoint(node.loops)
            return (
                rewriter.staged(order, load)
                if is_small and (rewriter.is_weight(load) or not is_reduced)
                else None
            )

        return replace_loads(node, copied)

    return rewriter.replace_maps(relaid)


def precompute_indices(graph: Graph) -> Graph:
    """Store the source column of each pixel of a resized row, for all rows to share."""
    rewriter = Rewriter(graph)

    def tabulated(node: Map) -> Map:
        axes = dims.indices_in(node.axes)
        if len(axes) < 2 or node.body.loops or rewriter.is_weight(node.body):
            return node
        last, rows = axes[-1], dims.estimate(dims.extent_of(axes[:-1]))
        if rows < _FEWEST_REUSES or dims.estimate(last.extent) < _SHORTEST_ROW:
            return node

        def place(position: Dim, size: Dim) -> Dim:
            if dims.indices_in(variables_of(position)) != (last,) or not _resamples(position, last):
                return position
            return expr.computed(rewriter.staged([last], expr.position(position)), size)

        def through_tables(load: Load) -> Expr:
            offset = dims.recombine(row_major.flatten(load.index, load.value.shape))
            if dims.stride_along(offset, last) == 1:  # A flattened tensor, read in order.
                return load
            if _is_in_runs(load, last):
                return load
            return Load(load.value, tuple(map(place, load.index, load.value.shape)), load.mask)

        return replace_loads(node, through_tables)

    return rewriter.replace_maps(tabulated)


def _is_in_runs(load: Load, index: Index) -> bool:
    """Tell whether splitting its loop leaves a long run, as between the borders of a padded row."""
    longest = max(pieces_of(load, index), key=lambda piece: dims.estimate(piece.length))
    part, at = longest.of(load, index)
    is_long = 2 * dims.estimate(longest.length) >= dims.estimate(index.extent)
    if not (is_long and isinstance(part, Load) and isinstance(at, Index)):
        return False
    return dims.stride_along(row_major.flatten(part.index, part.value.shape), at) == 1


def _resamples(position: Dim, index: Index) -> bool:
    """A reshape divides too, but leaves long runs that vectors can follow."""

    def breaks_runs(atom: dims.Atom) -> bool:
        if isinstance(atom, dims.FloorDiv | dims.Mod) and dims.stride_along(atom.left, index) == 1:
            is_wrapped = atom.left is not index and not isinstance(atom.right, int)
            return is_wrapped or dims.estimate(atom.right) < _SHORTEST_ROW // 2
        return isinstance(atom, dims.Binary | expr.Computed) and index in atom.variables

    return not loads_in(position) and any(map(breaks_runs, dims.atoms_of(position)))


def _with_bias_along_queries(node: Map, attend: Attend, rewriter: Rewriter) -> Map:
    """A stored mask or bias is transposed once, for all the heads and layers that share it."""
    batch, rows, _ = attend.roles(dims.indices_in(node.axes))
    [key] = attend.over

    def transposed(load: Load) -> Expr | None:
        if key not in load.variables or load.variables.isdisjoint(rows):
            return None
        if load.mask is not TRUE or loads_in(*load.children):
            return None
        along, place, load = _without_repeats(load, key)
        order = [index for index in (*batch, along, *rows) if index in load.variables]
        return substitute(rewriter.staged(order, load), {along: place})

    return replace_loads(node, transposed)


def _without_repeats(load: Load, key: Index) -> tuple[Index, Dim, Load]:
    """Keys may share a bias, as those of an image's row do. Return an index for the distinct ones,
    what it stands for, and the load in terms of it."""
    axis, *others = (axis for axis, i in enumerate(load.index) if key in variables_of(i))
    place, size = load.index[axis], load.value.shape[axis]
    [distinct] = dims.fresh_indices([size])
    is_shared = dims.indices_in(variables_of(place)) == (key,) and dims.at_most(
        size + 1, key.extent
    )
    if others or not is_shared or not isinstance(distinct, Index):
        return key, key, load
    return (
        distinct,
        place,
        Load(load.value, (*load.index[:axis], distinct, *load.index[axis + 1 :]), TRUE),
    )
