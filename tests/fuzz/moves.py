"""The ways to add to a graph. Each takes the grower and a tensor, and returns what it made."""

import numpy as np
from fuzz.growing import SIZES, data, require
from onnx import helper

FLOATS = ["float32"] * 4 + ["float16", "float64"]
TYPES = [*FLOATS, "int64", "int32", "int8", "uint8", "uint16", "bool"]
MOVES = []


def move(function):
    MOVES.append(function)
    return function


def is_float(x):
    return x.dtype.kind == "f"


def cast(g, x, dtype):
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), exact=True)


def floats(g, x):
    if is_float(x):
        return x
    x = (
        cast(g, x, "float32")
        if x.peak <= 8
        else cast(g, g.add("Mod", x, number(g, x, 7)), "float32")
    )
    return cast(g, x, g.rng.choice(FLOATS))


def number(g, like, value):
    require(like.dtype.kind != "b" and (value >= 0 or like.dtype.kind != "u"))
    return g.constant(value, like.dtype)


def axis_of(g, x):
    require(x.rank)
    return g.rng.randrange(-x.rank, x.rank)


def some_axes(g, x):
    require(x.rank)
    return g.rng.sample(range(x.rank), g.rng.randint(1, x.rank))


def twin(g, x):
    return g.rng.choice([y for y in (x, *g.tensors) if (y.shapes, y.dtype) == (x.shapes, x.dtype)])


def partner(g, x):
    """Return something that is likely to broadcast with `x`."""
    if (roll := g.rng.random()) < 0.4:
        return twin(g, x)
    if roll < 0.6:
        return g.rng.choice([y for y in (x, *g.tensors) if y.dtype == x.dtype])
    shape = [size if size and g.rng.random() < 0.6 else 1 for size in x.shape]
    return g.weight(x.dtype, *shape[g.rng.randint(0, x.rank) :])


def size_of(g, x, axis):
    return g.add("Gather", g.add("Shape", x), axis)


def positions(g, x, axis, shape):
    """Return indices along an axis: constant, or computed from its size."""
    least = min(each[axis] for each in x.shapes)
    require(least and None not in shape)
    if g.rng.random() < 0.5:
        return g.constant(data(g.rng, "int64", shape) % (2 * least) - least)
    return g.add("Mod", g.weight("int64", *shape), size_of(g, x, axis))


def squashed(g, x):
    return g.add("Tanh", x) if is_float(x) and x.peak > 8 else x


# Elementwise

_SMOOTH = "Tanh Sigmoid Erf Sin Cos Softplus Softsign Elu Selu HardSigmoid HardSwish Gelu Mish Atan"


@move
def smooth(g, x):
    return g.add(g.rng.choice([*_SMOOTH.split(), "Exp", "LeakyRelu", "Asinh"]), floats(g, x))


@move
def of_positive(g, x):
    x = floats(g, x)
    positive = g.add("Add", g.add("Abs", x), number(g, x, 0.5))
    operator = g.rng.choice(["Log", "Sqrt", "Reciprocal", "Pow", "Div"])
    if operator == "Pow":
        return g.add(operator, positive, number(g, x, g.rng.choice([2, 3, 0.5, -1, 1.5])))
    return g.add(operator, *[partner(g, x)] * (operator == "Div"), positive)


@move
def plain(g, x):
    return g.add(
        g.rng.choice(["Abs", "Neg", "Relu", "Not", "BitwiseNot", "Identity"]), x, exact=True
    )


@move
def stepped(g, x):
    require(not x.error)
    return g.add(g.rng.choice(["Floor", "Ceil", "Round", "Sign"]), x, exact=True)


@move
@move
def binary(g, x):
    names = {"b": "And Or Xor", "f": "Add Sub Mul Max Min"}
    operators = names.get(x.dtype.kind, "Add Sub Mul Max Min BitwiseAnd BitwiseOr BitwiseXor")
    pair = g.rng.sample([x, partner(g, x)], 2)
    return g.add(g.rng.choice(operators.split()), *pair, exact=True)


@move
def divide_integers(g, x):
    require(x.dtype.kind in "iu")
    divisor = number(g, x, g.rng.choice([1, 2, 3, 8, -3]))
    if g.rng.random() < 0.5:
        divisor = g.add("BitwiseOr", partner(g, x), number(g, x, 1))
        require(all((each != -1).all() for each in divisor.values))
    operator = g.rng.choice(["Div", "Mod"])
    return g.add(operator, x, divisor, **{"fmod": g.rng.randint(0, 1)} if operator == "Mod" else {})


@move
def compare(g, x):
    y = partner(g, x)
    require(not x.error and not y.error)
    mask = g.add(g.rng.choice(["Less", "Equal", "GreaterOrEqual"]), x, y)
    return g.rng.choice([mask, g.add("Where", mask, partner(g, x), twin(g, x), exact=True)])


@move
def choose(g, x):
    masks = [y for y in g.tensors if y.dtype == bool]
    mask = g.rng.choice(masks) if masks else g.weight("bool", *x.shape[-1:])
    return g.add("Where", mask, x, partner(g, x), exact=True)


@move
def clip(g, x):
    return g.add("Clip", x, g.rng.choice([None, number(g, x, 0)]), number(g, x, 6), exact=True)


@move
def convert(g, x):
    to = np.dtype(g.rng.choice(TYPES))
    if is_float(x) and to.kind != "f":
        require(not x.error and x.peak < 127)
        x = g.add("Abs", x, exact=True) if to.kind == "u" else x
    return cast(g, x, to)


# Views


@move
def transpose(g, x):
    require(x.rank > 1)
    return g.add("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank), exact=True)


@move
def reshape(g, x):
    axis = axis_of(g, x) % x.rank
    if g.rng.random() < 0.5 and x.rank < 5:
        middle = g.rng.sample([g.rng.choice([2, 3, 4, 8]), -1], 2)
        after = axis + 1
    else:
        middle, after = [-1], axis + 2
    # docs/onnx.md says how a size of 0 that data decides departs from the specification.
    require(all(each.size for each in x.values) or not g.depends_on_data)
    ends = g.add("Shape", x, end=axis), g.add("Shape", x, start=after)
    return g.add("Reshape", x, g.add("Concat", ends[0], middle, ends[1], axis=0), exact=True)


@move
def change_rank(g, x):
    if 1 in x.shape and g.rng.random() < 0.5:
        return g.add("Squeeze", x, [x.shape.index(1)], exact=True)
    if x.rank > 3:
        return g.add("Flatten", x, axis=axis_of(g, x), exact=True)
    return g.add("Unsqueeze", x, [g.rng.randint(0, x.rank)], exact=True)


@move
def take_slice(g, x):
    axis, half = axis_of(g, x), None
    windows = [(1, 999, 1), (0, -1, 2), (-1, -999, -1), (0, 5, 1), (-3, 2**62, 1), (6, 0, -2)]
    start, end, step = ([part] for part in g.rng.choice(windows))
    if g.rng.random() < 0.3:
        half = g.add("Div", size_of(g, x, [axis]), [2])
    return g.add(
        "Slice",
        x,
        *g.rng.choice([(half or start, end), (start, half or end)]),
        [axis],
        step,
        exact=True,
    )


@move
def concat(g, x):
    parts = [x, *(twin(g, x) for _ in range(g.rng.randint(1, 2)))]
    return g.add("Concat", *parts, axis=axis_of(g, x), exact=True)


@move
def split(g, x):
    count = g.rng.randint(2, 3)
    return g.add("Split", x, axis=axis_of(g, x), num_outputs=count, outputs=count, exact=True)


@move
def pad(g, x):
    axis, mode = axis_of(g, x), g.rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
    ends = [g.rng.randint(0, 3), g.rng.randint(0, 3)]
    require(mode == "constant" or all(shape[axis] > max(ends) for shape in x.shapes))
    fill = g.rng.choice([None, g.constant(1, x.dtype)])
    return g.add("Pad", x, ends, fill, [axis], mode=mode, exact=True)


@move
def repeat(g, x):
    require(x.rank)
    if g.rng.random() < 0.5:
        return g.add("Tile", x, [g.rng.choice([1, 1, 2, 3]) for _ in x.shape], exact=True)
    return g.add("Expand", x, g.add("Shape", g.rng.choice(g.tensors)), exact=True)


@move
def triangle(g, x):
    return g.add("Trilu", x, g.rng.randint(-2, 2), upper=g.rng.randint(0, 1), exact=True)


@move
def count_up(g, x):
    require(x.rank)
    steps = g.add("Range", 0, size_of(g, x, -1), 1)
    return g.add("Add", x, cast(g, steps, x.dtype), exact=True)


# Indexing


@move
def gather(g, x):
    axis, shape = axis_of(g, x), g.rng.sample(SIZES[:8], g.rng.randint(0, 2))
    return g.add("Gather", x, positions(g, x, axis, shape), axis=axis, exact=True)


@move
def by_elements(g, x):
    axis = axis_of(g, x)
    noise = g.add("Expand", g.weight("int64", *(size or 1 for size in x.shape)), g.add("Shape", x))
    require(all(shape[axis] for shape in x.shapes))
    at = g.add("Mod", noise, size_of(g, x, axis))
    if g.rng.random() < 0.5:
        return g.add("GatherElements", x, at, axis=axis, exact=True)
    how = g.rng.choice(["add", "max", "min", "none"])
    return g.add("ScatterElements", x, at, twin(g, x), axis=axis, reduction=how, exact=True)


@move
def depend_on_data(g, x):
    require(not x.error and x.rank)
    g.depends_on_data = True
    places = g.add("Transpose", g.add("NonZero", x))
    return g.add("GatherND", twin(g, x), places, exact=True)


@move
def order(g, x):
    axis = axis_of(g, x)
    least = min(shape[axis] for shape in x.shapes)
    require(least and not x.error and all(each.size for each in x.values))
    if g.rng.random() < 0.5:
        last = g.rng.randint(0, 1)
        return g.add(g.rng.choice(["ArgMax", "ArgMin"]), x, axis=axis, select_last_index=last)
    count, largest = [g.rng.randint(1, least)], g.rng.randint(0, 1)
    return g.add("TopK", x, count, axis=axis, largest=largest, outputs=2, exact=True)


# Reductions and matmuls


@move
@move
def reduce(g, x):
    names = ["Sum", "Max", "Min", "L1", *["Mean", "L2", "SumSquare", "LogSumExp"] * is_float(x)]
    name, axes = g.rng.choice(names), some_axes(g, x)
    # ONNX Runtime sums integers in floats, and has its own idea of what nothing reduces to.
    require(is_float(x) or x.peak < 100)
    require(all(each.size for each in x.values) or name == "Sum")
    is_exact, keep = name in names[:4], g.rng.randint(0, 1)
    return squashed(g, g.add(f"Reduce{name}", x, axes, keepdims=keep, exact=is_exact))


@move
def scan(g, x):
    ways = {"reverse": g.rng.randint(0, 1), "exclusive": g.rng.randint(0, 1)}
    return squashed(g, g.add("CumSum", x, axis_of(g, x), exact=True, **ways))


@move
def softmax(g, x):
    return g.add(g.rng.choice(["Softmax", "LogSoftmax"]), floats(g, x), axis=axis_of(g, x))


@move
def normalise(g, x):
    x = floats(g, x)
    require(x.rank > 1 and all(each.size for each in x.values))
    name, count = g.rng.choice([("Layer", 2), ("Instance", 2), ("Batch", 4)])
    axis = g.rng.randint(1, x.rank - 1)
    shape = x.shape[axis:] if name == "Layer" else x.shape[1:2]
    weights = [g.weight(x.dtype, *shape) for _ in range(count)]
    weights[3:] = [g.add("Abs", each) for each in weights[3:]]
    where = {"axis": axis} if name == "Layer" else {}
    return g.add(f"{name}Normalization", x, *weights, epsilon=0.5, **where)


@move
def normalise_groups(g, x):
    require(is_float(x) and x.rank > 2 and x.shape[1] and all(each.size for each in x.values))
    count = g.rng.choice([n for n in (1, 2, 3, 8, 32) if x.shape[1] % n == 0])
    groups = g.add("Reshape", x, [0, count, -1], exact=True)
    weights = [g.weight(x.dtype, count) for _ in range(2)]
    normal = g.add("InstanceNormalization", groups, *weights, epsilon=0.5)
    return g.add("Reshape", normal, g.add("Shape", x), exact=True)


def swapped(g, x):
    require(x.rank > 1)
    return g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2], exact=True)


@move
@move
def dense(g, x):
    require(x.rank and (is_float(x) or x.peak < 1000))
    weight = g.weight(x.dtype, x.shape[-1], g.rng.choice(g.sizes))
    if x.rank == 2 and is_float(x) and g.rng.random() < 0.5:
        bias = g.weight(x.dtype, weight.shape[1])
        return squashed(g, g.add("Gemm", x, swapped(g, weight), bias, transB=1, alpha=0.5))
    return squashed(g, g.add("MatMul", x, weight, exact=True))


def projections(g, x, count):
    """Matmuls of one input, whose results are about as large as it is."""
    require(x.rank and is_float(x) and x.shape[-1])
    shape = x.shape[-1], g.rng.choice(g.sizes)
    weights = [g.constant(data(g.rng, x.dtype, shape) / 16) for _ in range(count)]
    return [g.add("MatMul", x, weight) for weight in weights]


@move
def project(g, x):
    return [
        g.add("Add", y, g.weight(x.dtype, y.shape[-1]), exact=True)
        for y in projections(g, x, g.rng.randint(1, 2))
    ]


@move
def gate(g, x):
    if g.rng.random() < 0.5:
        value, opening = projections(g, x, 2)
    else:
        value, opening = g.add("Split", *projections(g, x, 1), axis=-1, num_outputs=2, outputs=2)
    return g.add("Mul", value, g.add(g.rng.choice(["Gelu", "Sigmoid"]), opening))


@move
def attend_in_heads(g, x):
    require(x.rank in (2, 3))
    count, order = g.rng.choice([1, 2, 4]), [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank]

    def heads(y):
        require(y.shape[-1] % count == 0)
        split = g.add("Reshape", y, [0] * (x.rank - 1) + [count, y.shape[-1] // count], exact=True)
        return g.add("Transpose", split, perm=order, exact=True)

    query, key, value = map(heads, projections(g, x, 3))
    scores = g.add("MatMul", g.add("Mul", query, number(g, x, 0.25), exact=True), swapped(g, key))
    mixed = g.add("Transpose", g.add("MatMul", g.add("Softmax", scores), value), perm=order)
    return g.add("Reshape", mixed, [0] * (x.rank - 1) + [count * value.shape[-1]], exact=True)


@move
def attend(g, x):
    x = floats(g, x)
    require(x.peak <= 4)
    scores = g.add("MatMul", g.add("Mul", x, number(g, x, 0.125)), swapped(g, twin(g, x)))
    if g.rng.random() < 0.5:
        ones = g.add("Expand", number(g, x, 1), g.add("Shape", scores, start=-2))
        allowed = cast(g, g.add("Trilu", cast(g, ones, "float32"), upper=0), "bool")
        scores = g.add("Where", allowed, scores, number(g, x, -150))
    weights = g.add("Softmax", scores)
    return [*[weights][: g.rng.randint(0, 1)], g.add("MatMul", weights, twin(g, x))]


def window(g, x, sizes=(1, 2, 3, 3)):
    require(x.rank in (3, 4, 5) and all(each.size for each in x.values))
    shape = [g.rng.choice(sizes) for _ in x.shape[2:]]
    pads = [g.rng.randint(0, size - 1) for size in shape * 2]
    dilations = [g.rng.choice([1, 1, 1, 2]) for _ in shape]
    for each in x.shapes:
        for a, n in enumerate(each[2:]):
            # A window that steps over all of the input would hold nothing but padding.
            require(n >= dilations[a])
            require(n + pads[a] + pads[a + len(shape)] > (shape[a] - 1) * dilations[a])
    return {
        "kernel_shape": shape,
        "pads": pads,
        "dilations": dilations,
        "strides": [g.rng.choice([1, 1, 2]) for _ in shape],
    }


def filters_for(g, x):
    sliding = window(g, x)
    channels = x.shape[1]
    require(channels)
    groups = g.rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    count = groups * g.rng.choice([1, 2] if groups > 2 else g.sizes)
    return [count, channels // groups, *sliding["kernel_shape"]], sliding | {"group": groups}


@move
@move
def convolve(g, x):
    x = floats(g, x)
    shape, sliding = filters_for(g, x)
    bias = g.rng.choice([None, g.weight(x.dtype, shape[0])])
    if g.rng.random() < 0.25:
        weight = g.weight(x.dtype, x.shape[1], shape[0] // sliding["group"], *shape[2:])
        return squashed(g, g.add("ConvTranspose", x, weight, bias, **sliding))
    return squashed(g, g.add("Conv", x, g.weight(x.dtype, *shape), bias, **sliding))


@move
def pool(g, x):
    if g.rng.random() < 0.5:
        return g.add("MaxPool", x, exact=True, **window(g, x, (2, 3)))
    return g.add("AveragePool", x, count_include_pad=g.rng.randint(0, 1), **window(g, x, (2, 3)))


@move
def resize(g, x):
    require(x.rank == 4 and is_float(x) and all(each.size for each in x.values))
    scales = [1.0, 1.0, g.rng.choice([1, 2.0, 3.0]), g.rng.choice([2.0, 4.0])]
    y = g.add("Resize", x, None, scales, mode=g.rng.choice(["nearest", "linear"]))
    # A third is no float32, so a source position rounds in proportion to its size.
    rounding = max(shape[2] for shape in x.shapes) * float(np.finfo(np.float32).eps)
    return g.with_error(y, rounding if scales[2] == 3 else 0)


# Quantisation


def quantised(g, x):
    """Return codes, their scale and their zero point."""
    if x.dtype not in (np.int8, np.uint8):
        require(x.dtype == np.float32 and not x.error)
        zero = g.constant(data(g.rng, g.rng.choice(["int8", "uint8"]), ()))
        return g.add("QuantizeLinear", x, 1 / 16, zero), g.constant(1 / 16), zero
    return x, g.constant(1 / 64), g.constant(data(g.rng, x.dtype, ()))


@move
@move
def integer_matmul(g, x):
    codes, scale, zero = quantised(g, x)
    require(x.rank > 1)
    is_conv = x.rank > 2 and g.rng.random() < 0.5
    shape, sliding = filters_for(g, x) if is_conv else ([x.shape[-1], g.rng.choice(g.sizes)], {})
    weight = g.weight(g.rng.choice(["int8", "uint8"]), *shape)
    weight_zero = g.constant(data(g.rng, weight.dtype, ()) * g.rng.randint(0, 1))
    if g.rng.random() < 0.3:
        operator = "ConvInteger" if is_conv else "MatMulInteger"
        return g.add(operator, codes, weight, zero, weight_zero, **sliding)
    left = g.add("DequantizeLinear", codes, scale, zero)
    right = g.add("DequantizeLinear", weight, 1 / 256, weight_zero)
    return squashed(g, g.add("Conv" if is_conv else "MatMul", left, right, **sliding))


@move
def blocked_weights(g, x):
    require(x.rank and x.dtype == np.float32 and x.shape[-1])
    depth, width, block = x.shape[-1], g.rng.choice(g.sizes), g.rng.choice([4, 16, 32])
    dtype, blocks = g.rng.choice(["int8", "uint8"]), (-(-depth // block), width)
    scales = g.constant(data(g.rng, "float32", blocks) / 256)
    zeros = g.rng.choice([None, g.constant(data(g.rng, dtype, blocks))])
    codes = g.constant(data(g.rng, dtype, (depth, width)))
    weight = g.add("DequantizeLinear", codes, scales, zeros, axis=0, block_size=block)
    return squashed(g, g.add("MatMul", x, weight))


# Control flow


def like(g, x, steps):
    """Grow from `x`, and return the last tensor that has its type and its shapes."""
    g.tensors += [x] * 3
    g.grow(steps)
    return next(y for y in reversed(g.tensors) if (y.shapes, y.dtype) == (x.shapes, x.dtype))


@move
def branch(g, x):
    require(g.depth < 2)
    if x.rank and g.rng.random() < 0.5:
        condition = g.add("Greater", size_of(g, x, axis_of(g, x)), 3)
    else:
        condition = g.input("bool", [])
    (then, _, uses), (otherwise, _, more) = sides = [
        g.subgraph([], lambda: [like(g, x, 2)]) for _ in range(2)
    ]
    result = g.add("If", condition, then_branch=then, else_branch=otherwise, uses=uses + more)
    return g.with_error(result, sum(y.error for _, [y], _ in sides))


@move
def loop(g, x):
    require(g.depth < 2 and is_float(x))
    # What is carried changes from trip to trip, so nothing may round or compare it.
    carried = g.stand_in(g.add("Tanh", x))
    trip, going = g.stand_in(g.constant(0)), g.stand_in(g.constant(True))

    def body(trip, going, carried):
        following = g.add("Tanh", g.add("Add", like(g, carried, 2), cast(g, trip, x.dtype)))
        return [going, following, following]

    graph, results, uses = g.subgraph([trip, going, carried], body)
    trips = g.add("Add", g.add("Mod", g.weight("int64"), 3), 1)
    made = g.add("Loop", trips, True, g.add("Tanh", x), body=graph, uses=uses, outputs=2)
    return [g.with_error(y, 8 * results[1].error) for y in made]


_MATMULS = [dense, project, gate, attend, attend_in_heads, convolve, integer_matmul]
_BETWEEN = [smooth, binary, transpose, concat, softmax, normalise, normalise_groups, pool, resize]
LAYERS = [*_MATMULS * 2, blocked_weights, *_BETWEEN]
ALONG_ROWS = [order, scan, reduce, softmax, by_elements]
