"""Tensors of strings, which stay on the host. Kernels move them as indices into a table."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from planish.errors import ModelError
from planish.ir import expr, host_strings, row_major
from planish.ir.dims import Dim
from planish.ir.dtypes import Container, DType
from planish.ir.expr import Expr
from planish.ir.forms import Boxed, Form, form_of, tensor_form
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import one_of, require_rank, same_size
from planish.ops.core import elementwise, views

_TABLE = tensor_form(DType.string, [None]).inside(Container.optional)
"""Boxed, so that it binds no size and is dropped when nothing is decoded."""


def constant(graph: Builder, strings: Sequence[str]) -> Tensor:
    return graph.constant(np.array(strings, object))


def _check(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype is not DType.string:
            raise ModelError(f"expected strings, not {x.dtype}")


def encode(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a table, and the tensors as indices into it. They sort as the strings do; "" is 0."""
    forms = [tensor_form(DType.int64, x.shape) for x in tensors]
    table, *indices = tensors[0].graph.call("encode", tensors, _TABLE, *forms)
    return table, indices


@dataclass(frozen=True, eq=False)
class _Taken(Tensor):
    """Strings that come from row-major positions in another tensor. If they are only moved and
    looked up, they are never gathered on the host."""

    source: Tensor
    positions: Tensor


def decode(table: Tensor, indices: Tensor) -> Tensor:
    graph = table.graph
    [result] = graph.call(
        "decode", [table, indices], Form(DType.string, form_of(indices.value).shapes)
    )
    # A constant table may be far larger than what is taken from it.
    if graph.is_constant(table) or any(isinstance(x.value, Boxed) for x in (table, indices)):
        return result
    return _Taken(graph, result.value, table, indices)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`shape` must have as many elements."""
    if x.shape == tuple(shape):
        return x
    source, places = _origin(x)
    [result] = x.graph.call("reshape_strings", [x, *shape], tensor_form(DType.string, shape))
    return _Taken(x.graph, result.value, source, views.reshape(places, shape))


def positions(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Like `encode`, but cheaper: equal strings may have different indices, in no order."""
    graph, taken = tensors[0].graph, [*map(_origin, tensors)]
    sources = {source.value: source for source, _ in taken}
    if len(sources) == 1:
        return taken[0][0], [places for _, places in taken]
    *starts, total = accumulate((value.size for value in sources), initial=0)
    offsets, form = dict(zip(sources, starts, strict=True)), tensor_form(DType.string, [total])
    [joined] = graph.call("flatten_strings", [*sources.values()], form)
    return joined, [
        elementwise.pointwise(lambda at: at + offsets[source.value], places)
        for source, places in taken
    ]


def _origin(x: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(x, _Taken):
        return x.source, x.positions
    return x, x.graph.map(x.shape, DType.int64, lambda *i: row_major.flatten(i, x.shape))


def find(x: Tensor, keys: Sequence[str]) -> Tensor:
    """Return where `keys` has each string, or their count if they lack it.

    All the searches of one source, such as those of a table's columns, share one host call.
    """
    _check(x)
    graph, (source, places) = x.graph, _origin(x)
    if source.value not in graph.vocabularies:
        table, form = graph.weight(np.array([], object)), tensor_form(DType.int64, source.shape)
        graph.vocabularies[source.value] = table, graph.call("find", [table, source], form)[0]
    table, found = graph.vocabularies[source.value]
    words = [*dict.fromkeys([*graph.array(table), *keys])]
    graph.extend(table, np.array(words, object))
    own = {key: at for at, key in enumerate(keys)}
    numbers = [*(own.get(word, len(keys)) for word in words), len(keys)]
    renumbered, flat = graph.weight(np.array(numbers, np.int64)), views.reshape(found, [found.size])

    def element(*index: Dim) -> Expr:
        word = expr.minimum(flat[expr.computed(places[index], flat.size)], len(words))
        return renumbered[expr.computed(word, len(numbers))]

    return graph.map(x.shape, DType.int64, element)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert numbers to strings, or strings to numbers."""
    if x.dtype is dtype:
        return x
    if dtype is DType.string:
        wide = elementwise.cast(x, x.dtype.compute)
        return x.graph.call("format_numbers", [wide], tensor_form(dtype, x.shape))[0]
    read = dtype if dtype is DType.uint64 else DType.int64 if dtype.is_integer else DType.float64
    [numbers] = x.graph.call("parse_numbers", [x], tensor_form(read, x.shape), dtype=read.name)
    return elementwise.cast(numbers, dtype)


def concatenate(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    shape = elementwise.broadcast_shapes(a.graph, a.shape, b.shape)
    return a.graph.call("concatenate_strings", [a, b], tensor_form(DType.string, shape))[0]


def equal(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    shape = elementwise.broadcast_shapes(a.graph, a.shape, b.shape)
    return a.graph.call("equal_strings", [a, b], tensor_form(DType.bool, shape))[0]


def split(x: Tensor, delimiter: str, most_splits: int) -> list[Tensor]:
    """Return the parts, padded with "", and their counts. No delimiter means white space."""
    _check(x)
    forms = tensor_form(DType.string, (*x.shape, None)), tensor_form(DType.int64, x.shape)
    return x.graph.call("split_strings", [x], *forms, delimiter=delimiter, most_splits=most_splits)


def normalize(x: Tensor, stopwords: Sequence[str], case: str, *, case_sensitive: bool) -> Tensor:
    """Drop the stop words from one row, and change the case of the rest."""
    _check(x)
    require_rank(x, 1, 2)
    one_of("case", case, "lower", "upper", "none")
    if x.rank == 2:
        same_size(x.graph, x.shape[0], 1, "the count of rows and 1")
    return x.graph.call(
        "normalize_strings",
        [x, constant(x.graph, stopwords)],
        tensor_form(DType.string, (*x.shape[:-1], None)),
        case=case,
        case_sensitive=int(case_sensitive),
    )[0]


def full_match(x: Tensor, pattern: str) -> Tensor:
    """`pattern` is in RE2's syntax."""
    _check(x)
    with _patterns_checked():
        host_strings.compile_pattern(pattern)
    return x.graph.call("match_strings", [x], tensor_form(DType.bool, x.shape), pattern=pattern)[0]


def tokenize(
    x: Tensor, pattern: str, separators: Sequence[str], shortest: int, padding: str, *, mark: bool
) -> Tensor:
    """Add an axis of tokens: the longest matches of `pattern`, or what lies between `separators`.

    With `mark`, each string's tokens stand between the control characters STX and ETX.
    """
    _check(x)
    listed = json.dumps(list(separators))
    with _patterns_checked():
        host_strings.token_finder(pattern, listed, shortest)
    return x.graph.call(
        "tokenize",
        [x],
        tensor_form(DType.string, (*x.shape, None)),
        pattern=pattern,
        separators=listed,
        shortest=shortest,
        padding=padding,
        mark=int(mark),
    )[0]


@contextmanager
def _patterns_checked() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(str(error)) from None
