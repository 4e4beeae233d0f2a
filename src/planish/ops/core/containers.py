"""Sequences, optionals and maps. Those whose items are known at build time are folded away."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from planish.errors import ModelError
from planish.ir import dims, host
from planish.ir.dims import Dim
from planish.ir.dtypes import Container, DType
from planish.ir.forms import Form, Pattern, form_of, tensor_form
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import axis_of, require_rank, same_size
from planish.ops.core import control, views

_MOST_KNOWN_ITEMS = 1024


@dataclass(frozen=True, eq=False)
class _Known(Tensor):
    """A container, and what it holds."""

    items: Sequence[Tensor]


def _items(x: Tensor) -> list[Tensor] | None:
    return list(x.items) if isinstance(x, _Known) else None


def _holding(x: Tensor, items: Sequence[Tensor]) -> Tensor:
    return _Known(x.graph, x.value, items) if len(items) <= _MOST_KNOWN_ITEMS else x


def _sequence_form(x: Tensor) -> Form:
    form = form_of(x.value)
    if form.containers[:1] != (Container.sequence,):
        raise ModelError(f"expected a sequence, not {form}")
    return form


def _with_item(form: Form, item: Tensor) -> Form:
    joined = form.join(form_of(item.value).inside(Container.sequence))
    if joined is None:
        raise ModelError(f"a {form} cannot hold {form_of(item.value)}")
    return joined


def _is_within(position: Dim, count: int, *, or_end: bool = False) -> TypeGuard[int]:
    """Any other position is left for the run to use, or to refuse."""
    return isinstance(position, int) and -count <= position < count + or_end


def sequence(graph: Builder, dtype: DType, items: Sequence[Tensor] = ()) -> Tensor:
    form = Form(dtype, (), (Container.sequence,))
    for x in items:
        form = _with_item(form, x)
    return _holding(graph.call("pack", items, form)[0], items)


def length(x: Tensor) -> Tensor:
    _sequence_form(x)
    if (items := _items(x)) is not None:
        return x.graph.constant(len(items), DType.int64)
    return x.graph.call("length", [x], tensor_form(DType.int64, ()))[0]


def item(x: Tensor, position: Dim) -> Tensor:
    form, items = _sequence_form(x), _items(x)
    if items is not None and _is_within(position, len(items)):
        return items[position]
    return x.graph.call("item", [x, position], form.opened())[0]


def insert(x: Tensor, new: Tensor, position: Dim | None = None) -> Tensor:
    """With no position, at the end."""
    form, items = _with_item(_sequence_form(x), new), _items(x)
    [result] = x.graph.call("insert", [x, new] + ([] if position is None else [position]), form)
    if items is None or not (position is None or _is_within(position, len(items), or_end=True)):
        return result
    return _holding(result, host.insert(items, new, position))


def erase(x: Tensor, position: Dim) -> Tensor:
    [result], items = x.graph.call("erase", [x, position], _sequence_form(x)), _items(x)
    if items is None or not _is_within(position, len(items)):
        return result
    return _holding(result, host.erase(items, position))


def join(x: Tensor, axis: int, *, new_axis: bool) -> Tensor:
    """Concatenate the items, or stack them."""
    form, items = _sequence_form(x).opened(), _items(x)
    if items and len(form.shapes) == 1 and form.dtype is not DType.string:
        return views.stack(items, axis) if new_axis else views.concat(items, axis)

    def joined(shape: Pattern) -> Pattern:
        along = axis_of(axis, len(shape) + new_axis)
        return (*shape[:along], None, *shape[along + 1 - new_axis :])

    form = form.with_shapes(map(joined, form.shapes))
    return x.graph.call("join", [x], form, axis=axis, new_axis=int(new_axis))[0]


def split(x: Tensor, axis: int, sizes: Tensor, *, keep_axis: bool) -> Tensor:
    """`sizes` is that of each part, or a scalar: that of all but the last."""
    axis = axis_of(axis, x.rank)
    require_rank(sizes, 0, 1)
    each = _part_sizes(x.shape[axis], sizes)
    if each and x.dtype is not DType.string:
        parts = views.split(x, axis, each)
        return sequence(
            x.graph, x.dtype, [p if keep_axis else views.squeeze(p, [axis]) for p in parts]
        )
    shape = (*x.shape[:axis], *[None] * keep_axis, *x.shape[axis + 1 :])
    form = tensor_form(x.dtype, shape).inside(Container.sequence)
    return x.graph.call("split", [x, sizes], form, axis=axis, keep_axis=int(keep_axis))[0]


def _part_sizes(total: Dim, sizes: Tensor) -> list[Dim] | None:
    """Return the size of each part if it is known how many there are."""
    known = sizes.graph.known_sizes(sizes)
    if sizes.rank == 1:
        few = isinstance(sizes.size, int) and sizes.size <= _MOST_KNOWN_ITEMS
        return sizes.graph.sizes(sizes) if few else None
    if known is None or not dims.at_most(1, known[0]):
        return None
    count = dims.ceildiv(total, known[0])
    if not isinstance(count, int) or count > _MOST_KNOWN_ITEMS:
        return None
    return [dims.minimum(known[0], total - known[0] * part) for part in range(count)]


def map_over(
    body: Callable[..., Sequence[Tensor]], first: Tensor, others: Sequence[Tensor]
) -> list[Tensor]:
    """Apply `body` to each item. Of `others`, it gets a sequence's item, and a tensor whole."""
    graph = first.graph
    count = graph.sizes(length(first), signed=False)[0]
    for x in others:
        if form_of(x.value).containers:
            other = graph.sizes(length(x), signed=False)[0]
            same_size(graph, count, other, "the lengths of the sequences")

    def results(index: Dim) -> Sequence[Tensor]:
        return body(
            *(item(x, index) if form_of(x.value).containers else x for x in (first, *others))
        )

    def step(index: Dim, *so_far: Tensor) -> control.LoopStep:
        return control.LoopStep([*map(insert, so_far, results(index))])

    with graph.nested():  # Only to learn the types.
        dtypes = [x.dtype for x in results(graph.symbol())]
    return control.loop(graph, count, [sequence(graph, dtype) for dtype in dtypes], step)[0]


def optional(x: Tensor) -> Tensor:
    form = form_of(x.value).inside(Container.optional)
    return _holding(x.graph.call("optional", [x], form)[0], [x])


def nothing(graph: Builder, form: Form) -> Tensor:
    """Return an empty optional that could hold something of this form."""
    return _holding(graph.call("optional", [], form.inside(Container.optional))[0], [])


def has_content(x: Tensor) -> Tensor:
    """What is not an optional counts as a full one."""
    if not form_of(x.value).is_optional:
        return x.graph.constant(True)
    if (items := _items(x)) is not None:
        return x.graph.constant(bool(items))
    return x.graph.call("has_content", [x], tensor_form(DType.bool, ()))[0]


def content(x: Tensor) -> Tensor:
    form = form_of(x.value)
    if not form.is_optional:
        return x
    return (_items(x) or x.graph.call("content", [x], form.opened()))[0]


def maps_of_rows(keys: Tensor, rows: Tensor) -> Tensor:
    """Return a sequence that has for each row of a matrix a map from the keys to its elements."""
    same_size(keys.graph, keys.size, rows.shape[1], "the counts of keys and columns")
    kind = Container.string_map if keys.dtype is DType.string else Container.integer_map
    form = tensor_form(rows.dtype, ()).inside(kind).inside(Container.sequence)
    return keys.graph.call("zip_rows", [keys, rows], form)[0]


def entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys of a map in order, and their values."""
    form = form_of(x.value)
    if form.containers not in ((Container.string_map,), (Container.integer_map,)):
        raise ModelError(f"expected a map, not {form}")
    key = DType.string if Container.string_map in form.containers else DType.int64
    count = x.graph.symbol()
    forms = tensor_form(key, [count]), tensor_form(x.dtype, [count])
    keys, values = x.graph.call("entries", [x], *forms, keys=key.name, values=x.dtype.name)
    return keys, values
