"""Decoders of the feature preprocessing of ai.onnx.ml, and of TfIdfVectorizer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.frontends.onnx.registry import operator
from planish.frontends.onnx.scores import ML, either, rows_of
from planish.ir import expr
from planish.ir.dims import Dim
from planish.ir.dtypes import Array, DType
from planish.ir.expr import Expr, Fault
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import choice, one_of
from planish.ops.classical import lookup
from planish.ops.core import containers, creation, indexing, reduction, strings, views
from planish.ops.core.elementwise import cast, pointwise, same_value
from planish.ops.core.scatter import scatter

_FLOAT = DType.float32
_LISTED_TYPES = {"floats": np.float32, "int64s": np.int64, "strings": object, "tensor": None}


@operator("ArrayFeatureExtractor", domain=ML, strings=True)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if x.dtype is DType.string:
        table, [codes] = strings.positions([x])
        return strings.decode(table, array_feature_extractor(codes, indices))
    picked = indexing.gather(x, views.reshape(indices, [-1]), -1)
    return picked if x.rank > 1 else views.unsqueeze(picked, [0])


@operator("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    wide = x.dtype.compute if x.dtype.is_float else DType.float64
    return pointwise(lambda a: expr.cast(expr.cast(a, wide) > threshold, a.dtype), x)


@operator("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = cast(x, DType.float64 if x.dtype is DType.float64 else _FLOAT)
    settings = (x.graph.constant(each, x.dtype) for each in (offset, scale))
    return cast(pointwise(lambda a, minus, times: (a - minus) * times, x, *settings), _FLOAT)


@operator("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x if x.dtype.is_float else cast(x, _FLOAT)
    if p := choice("norm", norm, {"MAX": None, "L1": 1, "L2": 2}):
        return cast(reduction.normalize(x, [-1], p), _FLOAT)
    peak = reduction.reduce(Op.max, x, [-1])
    return cast(pointwise(lambda a, by: expr.select(expr.equal(by, 0), a, a / by), x, peak), _FLOAT)


@operator("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    old = expr.const(replaced_value_float if x.dtype.is_float else replaced_value_int64, x.dtype)
    new = x.graph.constant(imputed_value_floats or imputed_value_int64s, x.dtype)
    return pointwise(lambda a, b: expr.select(same_value(a, old), b, a), x, new)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """An input of another width than it is said to have is cut, or padded with zeros."""

    def fitted(x: Tensor, width: int) -> Tensor:
        rows = rows_of(views.flatten(x, 1) if x.rank > 2 else x)
        return x.graph.map((rows.shape[0], width), _FLOAT, lambda *i: rows.padded(i))

    return views.concat([fitted(*pair) for pair in zip(inputs, inputdimensions, strict=True)], 1)


@operator("OneHotEncoder", domain=ML, strings=True)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    categories = either(cats_int64s, cats_strings)
    places = lookup.place_in(_as_key(x), categories)

    def element(*index: Dim) -> Expr:
        place = places[index[:-1]]
        is_hot = expr.cast(expr.equal(place, index[-1]), _FLOAT)
        return is_hot if zeros else expr.check(place >= 0, is_hot, Fault.index_out_of_range)

    return x.graph.map((*x.shape, len(categories)), _FLOAT, element)


def _as_key(x: Tensor) -> Tensor:
    return x if x.dtype is DType.string else cast(x, DType.int64)


@operator("CategoryMapper", domain=ML, strings=True)
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    integers, texts = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if x.dtype is DType.string:
        return lookup.translate(x, texts, integers, default_int64)
    return lookup.translate(x, integers, texts, default_string)


@operator("LabelEncoder", domain=ML, strings=True)
def label_encoder_by_place(x: Tensor, *, classes_strings: Sequence[str], **defaults: Any) -> Tensor:
    places = range(len(classes_strings))
    return category_mapper(x, cats_int64s=places, cats_strings=classes_strings, **defaults)


@operator("LabelEncoder", since=2, domain=ML, strings=True)
def label_encoder(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    **lists: Any,
) -> Tensor:
    if sorted(name.partition("_")[0] for name in lists) != ["keys", "values"]:
        raise ModelError(f"it must have one list of keys and one of values, not {list(lists)}")
    keys, values = (
        np.array(lists[name], choice("a list of", name.partition("_")[2], _LISTED_TYPES))
        for name in sorted(lists)
    )
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    return lookup.translate(
        x, keys, values, default if default_tensor is None else default_tensor.item()
    )


@operator("ZipMap", domain=ML)
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Tensor:
    keys = x.graph.weight(either(classlabels_int64s, classlabels_strings))
    return containers.maps_of_rows(keys, rows_of(x))


@operator("DictVectorizer", domain=ML, boxes=True)
def dict_vectorizer(
    x: Tensor, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Tensor:
    keys, values = containers.entries(x)
    vocabulary = either(int64_vocabulary, string_vocabulary)
    return _spread(values, lookup.place_in(keys, vocabulary), len(vocabulary))


@operator("CastMap", domain=ML, boxes=True)
def cast_map(
    x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    types = {"TO_FLOAT": _FLOAT, "TO_INT64": DType.int64, "TO_STRING": DType.string}
    dtype, (keys, values) = choice("cast_to", cast_to, types), containers.entries(x)
    one_of("map_form", map_form, "DENSE", "SPARSE")
    values = (strings.cast if DType.string in (dtype, values.dtype) else cast)(values, dtype)
    if map_form == "SPARSE":
        return _spread(values, keys, max_map)
    return _spread(values, x.graph.map(keys.shape, DType.int64, lambda k: k), keys.size)


def _spread(values: Tensor, places: Tensor, width: Dim) -> Tensor:
    """Return one row with each value at its place, if it has one, and elsewhere 0 or ""."""
    if values.dtype is DType.string:
        table, [codes] = strings.encode([values])
        return strings.decode(table, _spread(codes, places, width))
    return scatter(
        creation.full(values.graph, (1, width), values.dtype, 0),
        values,
        lambda k: [0, places[k]],
        only=lambda k: expr.in_range([places[k]], [width]),
    )


@operator("TfIdfVectorizer", since=9, strings=True)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    one_of("mode", mode, "TF", "IDF", "TFIDF")
    pool = either(pool_int64s, pool_strings).tolist()
    grams = [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for at in range(start, end, length)
    ]
    columns = {
        gram: column
        for gram, column in zip(grams, ngram_indexes, strict=True)
        if min_gram_length <= len(gram) <= max_gram_length
    }
    width = max(ngram_indexes) + 1
    counts = lookup.count_ngrams(_as_key(x), columns, width, max_skip_count)
    if mode == "IDF":
        counts = pointwise(lambda count: expr.minimum(count, 1), counts)
    if mode != "TF" and weights:
        by_column = dict(zip(ngram_indexes, weights, strict=True))
        factors = x.graph.constant([by_column.get(column, 0) for column in range(width)], _FLOAT)
        counts = pointwise(lambda a, b: a * b, counts, factors)
    return counts
