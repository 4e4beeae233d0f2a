"""Tensors of strings, which stay on the host. Kernels move them as indices into a table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planish.errors import ModelError
from planish.ir import host
from planish.ir.dtypes import Container, DType
from planish.ir.forms import Form, form_of, tensor_form
from planish.ops.builder import Builder, Tensor
from planish.ops.checks import one_of, require_rank, same_size
from planish.ops.core import elementwise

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


def decode(table: Tensor, indices: Tensor) -> Tensor:
    form = Form(DType.string, form_of(indices.value).shapes)
    return table.graph.call("decode", [table, indices], form)[0]


def find(x: Tensor, table: Sequence[str]) -> Tensor:
    """Return where a sorted table has each string, or the table's size if it lacks it."""
    _check(x)
    return x.graph.call("find", [constant(x.graph, table), x], tensor_form(DType.int64, x.shape))[0]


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
    try:
        host.compile_pattern(pattern)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return x.graph.call("match_strings", [x], tensor_form(DType.bool, x.shape), pattern=pattern)[0]
