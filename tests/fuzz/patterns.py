"""Moves that spell what one pass looks for, which plain random moves seldom or never do."""

import math
from unittest import mock

import numpy as np
from fuzz import growing, moves
from fuzz.growing import data, require
from fuzz.moves import cast, floats, is_float, number, swapped


def variance_by_moments(g, x):
    x = floats(g, x)
    require(x.dtype != "float16" and all(each.size for each in x.values))
    axes = sorted(moves.some_axes(g, x))
    mean, of_squares = (g.add("ReduceMean", y, axes) for y in (x, g.add("Mul", x, x)))
    return g.add("Sub", of_squares, g.add("Mul", mean, mean))


def last_row(g, x):
    require(x.rank > 1 and all(each.size for each in x.values))
    return g.add("Gather", moves.smooth(g, moves.dense(g, x)), -1, axis=-2, exact=True)


def widened_attention(g, x):
    require(x.rank > 1 and is_float(x) and x.peak <= 4)
    halves = (cast(g, moves.twin(g, x), "float16") for _ in range(3))
    query, key, value = (cast(g, each, "float32") for each in halves)
    scores = g.add("MatMul", g.add("Mul", query, number(g, query, 0.125)), swapped(g, key))
    return cast(g, g.add("MatMul", g.add("Softmax", scores), value), "float16")


def _exact_dense(g, x):
    """Every scale is a power of two, so nothing rounds and the result can be quantised again."""
    require(x.rank > 1)
    left = g.add("DequantizeLinear", *moves.quantised(g, x))
    codes = g.constant(data(g.rng, "int8", (x.shape[-1] or 1, g.rng.choice(g.sizes))))
    y = g.add("MatMul", left, g.add("DequantizeLinear", codes, 1 / 256))
    y = g.add("Add", y, g.weight("float32", y.shape[-1]))
    y = g.add("Relu", y) if g.rng.random() < 0.5 else y
    return g.with_error(y, -y.error)


def quantised_layers(g, x):
    return _exact_dense(g, _exact_dense(g, x))


def affine_weights(g, x):
    require(x.rank > 1 and x.dtype == "float32" and x.shape[-1])
    shape = [16, x.shape[-1]]
    codes = g.add("BitwiseAnd", g.constant(data(g.rng, "uint8", shape)), g.constant(np.uint8(15)))
    scaled = g.add("Mul", cast(g, codes, "float32"), g.weight("float32", 1, shape[1]))
    return g.add("MatMul", x, swapped(g, g.add("Sub", scaled, g.weight("float32", 1, shape[1]))))


def quantised_view(g, x):
    require(x.rank > 1 and x.dtype == "float32" and not x.error)
    y = swapped(g, g.add("MatMul", x, g.weight(x.dtype, x.shape[-1], 8)))
    return moves.quantised(g, g.with_error(y, -y.error))[0]


def growing_cache(g, x):
    require(x.rank and x.shape[-1])
    cache = g.input(x.dtype, [*x.shape[:-2], "b", x.shape[-1]] if None not in x.shape[:-2] else [])
    return g.add("Concat", cache, x, axis=-2, exact=True)


def long_group_norm(g, x):
    image = g.input("float32", [1, 8, g.rng.choice([24, 40]), g.rng.choice([31, 32])])
    return moves.normalise_groups(g, moves.convolve(g, image))


def resized_image(g, x):
    return moves.resize(g, g.input("float32", [1, 4, g.rng.choice([5, 8]), g.rng.choice([9, 16])]))


def shared_operand(g, x):
    """With `precision=`, both a float32 value and its 16-bit copy are stored."""
    y = moves.smooth(g, x)
    require(y.dtype == "float32")
    return [y, g.add("Add", moves.dense(g, y), g.add("ReduceMax", y, [-1]))]


def row_assignments(g, x):
    """`y[a:b] = f(y[c:d])` a few times, as a Where over positions."""
    y = g.add("Neg", g.input("float32", [g.rng.choice([130, 160]), 128]), exact=True)
    for _ in range(g.rng.randint(2, 5)):
        axis = g.rng.randrange(2)
        at = g.add("Range", 0, moves.size_of(g, y, axis), 1)
        at = at if axis else g.add("Unsqueeze", at, [1])
        start, source = g.rng.randrange(120), g.rng.randrange(120)
        inside = g.add("And", g.add("GreaterOrEqual", at, start), g.add("Less", at, start + 3))
        line = g.add("Slice", y, [source], [source + 1], [axis], exact=True)
        y = g.add("Where", inside, g.add("Abs", line, exact=True), y, exact=True)
    return y


def scatters(g, x):
    for _ in range(3):
        x = g.add("Neg", x, exact=True) if g.rng.random() < 0.3 else x
        axis, shape = moves.axis_of(g, x), [min(each) for each in zip(*x.shapes, strict=True)]
        at = moves.positions(g, x, axis, shape)
        updates = g.add("GatherElements", x, at, axis=axis, exact=True)
        x = g.add("ScatterElements", x, at, updates, axis=axis, reduction="max", exact=True)
    return x


def late_writes(g, x):
    """Layers that each write a row to a cache, at a place that is fed."""
    cache, new = g.input("float32", [20, 4]), g.input("float32", [1, 4])
    for _ in range(2):
        new = g.add("MatMul", new, g.weight("float32", 4, 4))
        at = g.add("Mod", g.input("int64", [1, 1]), 20)
        cache = g.add("ScatterND", cache, at, new, exact=True)
    return cache


def cached_attention(g, x):
    cache, new = g.input("float32", [20, 4]), g.input("float32", [1, 4])
    return masked_attention(g, x, g.add("ScatterND", cache, [[3]], new, exact=True), -1e31)


def masked_attention(g, x, value=None, fill=-1e30):
    query, key = (g.input("float32", [20, 4]) for _ in range(2))
    value = value or g.input("float32", [20, 4])
    scores = g.add("MatMul", query, swapped(g, key), exact=True)
    keys = g.add("Range", 0, 20, 1)
    last = g.add("Add", g.add("Unsqueeze", keys, [1]), g.rng.randrange(3))
    with mock.patch.object(growing, "LARGEST_FLOAT", math.inf):
        scores = g.add("Where", g.add("LessOrEqual", keys, last), scores, fill, exact=True)
    return g.add("MatMul", g.add("Softmax", g.with_error(scores, -scores.error)), value)


def grouped_convolution(g, x):
    image = g.input("float32", [1, 8, 5, g.rng.choice([4, 7])])
    y = g.add("Conv", image, g.weight("float32", 8, 2, 3, 3), group=4)
    return moves.convolve(g, g.add("Relu", y))


def upsampled_convolution(g, x):
    image, taps = g.input("float32", [1, 8, 12, g.rng.choice([11, 12])]), g.rng.choice([3, 5])
    doubled = g.add("Resize", image, None, g.constant(np.float32([1, 1, 2, 2])), exact=True)
    return g.add("Conv", doubled, g.weight("float32", 4, 8, taps, taps), pads=[taps // 2] * 4)


def joined_activation(g, x):
    require(x.rank and is_float(x))
    return g.add("Concat", g.add("Tanh", x), x, axis=-1)


def residual_and_norm(g, x):
    total = g.add("Add", *(g.input("float32", [3, 16]) for _ in range(2)))
    return [total, g.add("LayerNormalization", total, g.weight("float32", 16))]


def joined_projections(g, x):
    rows = g.input("float32", [3, 4, 8])
    pieces = [g.add("MatMul", y, g.weight("float32", 8, 8)) for y in (rows, g.add("Tanh", rows))]
    pieces.insert(g.rng.randrange(3), rows)
    joined = g.add("Concat", *pieces, axis=g.rng.randrange(3), exact=True)
    return g.add("MatMul", joined, g.weight("float32", joined.shape[-1], 4))


def rotated_heads(g, x):
    heads = g.add("Split", g.input("float32", [2, 5, 4]), [3, 2], axis=1, outputs=2, exact=True)
    scaled = [g.add("Mul", g.add("Tanh", each), g.weight("float32", 4)) for each in heads]
    return g.add("MatMul", scaled[0], swapped(g, scaled[1]))


def inverted_residual(g, x):
    wide = g.add("Conv", g.input("float32", [1, 2, 28, 28]), g.weight("float32", 32, 2, 1, 1))
    mixed = g.add("Conv", wide, g.weight("float32", 32, 1, 3, 3), group=32, strides=[2, 2])
    return g.add("Conv", mixed, g.weight("float32", 4, 32, 1, 1))


def relative_positions(g, x):
    query, key, value = (g.input("float32", [2, 6, 4]) for _ in range(3))
    table = g.add("Reshape", g.add("Tanh", g.weight("float32", 36, 2)), [6, 6, 2])
    scores = g.add(
        "Add", g.add("MatMul", query, swapped(g, key)), g.add("Transpose", table, perm=[2, 0, 1])
    )
    return g.add("MatMul", g.add("Softmax", scores), value)


def scaled_rows(g, x):
    y = g.add("Neg", g.input("float32", [5, 16]), exact=True)
    peak = g.add("ReduceMax", y, [1], keepdims=0, exact=True)
    return [peak, cast(g, g.add("Sub", y, g.add("Unsqueeze", peak, [1]), exact=True), "int8")]


def independent_trips(g, x):
    require(x.rank and is_float(x) and not x.error)
    trip, going, same = (g.stand_in(each) for each in (g.constant(0), g.constant(True), x))

    def body(trip, going, same):
        shifted = g.add("Sub", same, cast(g, trip, x.dtype), exact=True)
        return [going, same, g.add("Abs", shifted, exact=True)]

    graph, _, uses = g.subgraph([trip, going, same], body)
    return g.add("Loop", 3, True, x, body=graph, uses=uses, outputs=2)


PATTERNS = {
    "vectorize_loops": independent_trips,
    "fuse_depthwise": inverted_residual,
    "pack_biases": relative_positions,
    "fuse_row_scales": scaled_rows,
    "merge_sibling_maps": rotated_heads,
    "derive_key_ranges": masked_attention,
    "derive_cache_ranges": cached_attention,
    "fuse_reshaped_epilogues": grouped_convolution,
    "fold_upsampling": upsampled_convolution,
    "inline_into_only_user": joined_activation,
    "fuse_residual_norms": residual_and_norm,
    "allow_tf32": moves.dense,
    "stabilise_variance": variance_by_moments,
    "trim_unread": last_row,
    "recognise_attention": moves.attend,
    "narrow_widened_attention": widened_attention,
    "recognise_quantized_matmuls": moves.integer_matmul,
    "recognise_affine_weights": affine_weights,
    "keep_weights_quantized": moves.blocked_weights,
    "convert_quantized_activations": moves.integer_matmul,
    "recognise_appends": growing_cache,
    "concatenate_in_place": joined_projections,
    "find_state": growing_cache,
    "narrow_matmuls": moves.attend_in_heads,
    "shorten_requantization": quantised_layers,
    "choose_layouts": moves.convolve,
    "isolate_updates": row_assignments,
    "check_writes_first": late_writes,
    "update_in_place": scatters,
    "split_reductions": long_group_norm,
    "transpose_gathered_operands": long_group_norm,
    "precompute_indices": resized_image,
    "merge_sibling_matmuls": moves.attend_in_heads,
    "quantize_before_views": quantised_view,
    "remove_zero_points": moves.integer_matmul,
    "pack_quantized_weights": moves.blocked_weights,
    "transpose_keys": masked_attention,
    "fuse_gates": moves.gate,
    "fuse_mean_and_variance": long_group_norm,
    "fuse_narrow_copies": shared_operand,
}
"""For a pass, a move that is likely to give it work. Any random model does for the others."""
