"""Compiles the update of a KV cache so that one kernel serves a copy and a change in place.

A cache is an input that a result repeats, with some rows added or replaced. Kernels take the
capacity of each, and the count of rows to fill, as sizes. `runtime/cpu/kv_cache.py` chooses those.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from planish.backends.kernel import Launch, launches
from planish.executable.cpu.code import CacheGroup
from planish.ir import dims, expr
from planish.ir.dims import Dim, Index, Shape, Symbol
from planish.ir.expr import TRUE, Expr, Load, Value, loads_in
from planish.ir.graph import Append, Compute, Scatter, Segment
from planish.ir.reductions import Dot, anchor_of
from planish.ir.terms import substitute
from planish.rewrite.rewriter import replace_loads


def caches_of(segment: Segment) -> list[CacheGroup]:
    """CacheGroup of one form share their sizes, so that equal layers still compile once."""
    readers = Counter(value for node in segment.nodes for value in node.inputs)
    anchors = (anchor_of(node.body) for node in segment.nodes)
    # A product's operands have been laid out on the strength of their strides.
    multiplied = {x.value for dot in anchors if isinstance(dot, Dot) for x in loads_in(dot)}
    inputs, results = set(segment.inputs), set(segment.results) - multiplied
    groups: dict[tuple[int, object], list[tuple[Value, Value]]] = defaultdict(list)
    for node in () if segment.prepares else segment.nodes:
        if isinstance(node, Scatter) and node.output in results:
            cache = _repeated(node)
            if cache is not None and cache in inputs and readers[cache] == 1:
                axis = node.axis if isinstance(node, Append) else 0
                form = cache.dtype, cache.shape, node.output.shape
                groups[axis, form].append((cache, node.output))
    names = ("old_capacity", "new_capacity", "filled")
    return [
        CacheGroup(tuple(pairs), axis, *(Symbol(f"{name}{number}", False) for name in names))
        for number, ((axis, _), pairs) in enumerate(groups.items())
    ]


def _repeated(node: Scatter) -> Value | None:
    """Return the tensor that a scatter starts from, if it could as well write into that."""
    cache = node.body
    if not (isinstance(cache, Load) and cache.index == node.axes and cache.index):
        return None
    is_whole = cache.mask is TRUE and cache.value.shape == node.output.shape
    is_read_again = any(load.value is cache.value for load in loads_in(*node.terms[1:]))
    fits = cache.value.dtype is node.output.dtype and (is_whole or isinstance(node, Append))
    return cache.value if fits and not is_read_again else None


def launches_of(segment: Segment, caches: Sequence[CacheGroup]) -> Iterator[tuple[int, Launch]]:
    """Yield every launch, with the place of its node."""
    padded: dict[Value, Value] = {}
    group_of: dict[Value, CacheGroup] = {}
    for group in caches:
        for cache, updated in group.pairs:
            group_of[updated] = group
            for value, capacity in ((cache, group.old_capacity), (updated, group.new_capacity)):
                padded[value] = replace(value, shape=with_item(value.shape, group.axis, capacity))
    plain = {new: old for old, new in padded.items()}

    def moved(load: Load) -> Expr | None:
        return Load(padded[load.value], load.index, load.mask) if load.value in padded else None

    for place, node in enumerate(segment.nodes):
        if not padded.keys().isdisjoint(node.inputs):
            node = replace_loads(node, moved)
        if isinstance(node, Scatter) and node.output in group_of:
            parts = _fill(node, group_of[node.output]), node
            output, unused = padded[node.output], expr.const(0, node.body.dtype)
            found = [launches(replace(x, output=output, body=unused))[-1] for x in parts]
        else:
            found = launches(node)
        for launch in found:
            yield place, replace(launch, values=tuple(plain.get(v, v) for v in launch.values))


def _fill(node: Compute, group: CacheGroup) -> Append:
    """Return a node whose updates are the last `filled` rows of what `node` starts from."""
    shape, axis = node.output.shape, group.axis
    index = dims.fresh_indices(with_item(shape, axis, group.filled))
    target = with_item(index, axis, shape[axis] - group.filled + index[axis])
    pairs = zip(node.axes, target, strict=True)
    element = substitute(node.body, {old: new for old, new in pairs if isinstance(old, Index)})
    parts = (dims.indices_in(index), target, element, TRUE, None, axis)
    return Append(node.output, node.body, *parts, origins=node.origins)


def with_item(shape: Shape, axis: int, item: Dim) -> Shape:
    return (*shape[:axis], item, *shape[axis + 1 :])
