"""Each case takes placeholders by name and returns tensors. Only make_data.py imports this."""

import inspect
import itertools

import numpy as np
import tensorflow as tf

raw, rng = tf.raw_ops, np.random.default_rng(0)
SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 1.5, 7, np.inf, -np.inf, np.nan])


def noise(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def feeds(rows, height, width, count):
    """The sizes that differ between two calls are left open in the graph."""
    return {
        "x": noise(rows, height, width, 4),
        "volume": noise(rows, 3, height, 4, 2),
        "a": noise(rows + 1, 6),
        "b": noise(rows + 1, 6),
        "s": SPECIAL[:, None],
        "t": SPECIAL,
        "i": rng.integers(-20, 20, (rows + 1, 6), np.int32),
        "j": rng.choice(np.int32([-7, -2, 1, 3, 40]), (rows + 1, 6)),
        "ids": rng.integers(0, 4, (rows, 3), np.int32),
        "n": np.int32(count),
    }


CALLS = [feeds(2, 7, 6, 3), feeds(1, 4, 9, 0)]


class Twin:
    """A tensor that TensorFlow cannot compute on a CPU, and an equal one that it can."""

    def __init__(self, tensor, reference):
        self.tensor, self.reference = tensor, reference


def each(names, *inputs):
    """Apply the operators of these names; their first inputs are all that they need."""
    operators = [getattr(raw, name) for name in names.split()]
    parameters = [inspect.signature(operator).parameters for operator in operators]
    return [
        f(**dict(zip(keys, inputs, strict=False)))
        for f, keys in zip(operators, parameters, strict=True)
    ]


def channels_first(x, build):
    """`build` takes an image, a data_format, and a function that orders values for its axes."""
    moved = build(tf.transpose(x, [0, 3, 1, 2]), "NCHW", lambda h, w, rest=1: [rest, rest, h, w])
    usual = build(x, "NHWC", lambda h, w, rest=1: [rest, h, w, rest])
    return Twin(moved, tf.transpose(usual, [0, 3, 1, 2]))


def unary(t):
    return each(
        "Abs Neg Sqrt Rsqrt Square Reciprocal Inv Exp Expm1 Log Log1p Erf Erfc Sin Cos Tan Asin "
        "Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil Round Rint Sign IsNan IsInf "
        "IsFinite",
        t,
    )


def activations(a):
    return each("Relu Relu6 LeakyRelu Elu Selu Sigmoid Softplus Softsign Softmax LogSoftmax", a * 5)


def erfc_keeps_its_tail(a):
    points = tf.constant(np.linspace(1, 9, 65, dtype=np.float32)) + 0 * a[0, 0]
    return [tf.math.log(tf.math.erfc(points)), tf.nn.gelu(a), tf.nn.gelu(a, approximate=True)]


def binary(s, t):
    return each(
        "Add AddV2 Sub Mul RealDiv Div FloorDiv Pow Maximum Minimum SquaredDifference Atan2 "
        "MulNoNan Xdivy Xlogy Xlog1py Equal NotEqual Less LessEqual Greater GreaterEqual",
        s,
        t,
    )


def divisions(a, b):
    return each("FloorMod Mod TruncateMod TruncateDiv DivNoNan", a * 4, b) + each(
        "DivNoNan", a, b * 0
    )


def integers(i, j):
    return [
        *each("Div FloorDiv TruncateDiv FloorMod Mod TruncateMod Maximum SquaredDifference", i, j),
        *each("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", i, j),
        *each("Invert Sign Abs Square Round Relu ZerosLike OnesLike", i),
        tf.pow(i, 3),
        tf.reduce_mean(i, 1),
    ]


def logic(a, b):
    p, q = a > 0, b > 0
    return [
        *each("LogicalAnd LogicalOr", p, q),
        *each("All Any", p, [1]),
        ~p,
        tf.where(p[0], a, 1.0),
        tf.compat.v1.where(p[:, 0], a, b),
        tf.compat.v1.where(p, a, b),
        raw.ClipByValue(t=a, clip_value_min=-0.5, clip_value_max=0.25),
        tf.add_n([a, b, a]),
    ]


def casts(a):
    types = [tf.int32, tf.int64, tf.bool, tf.float16, tf.float64]
    halves = tf.cast(a, tf.float16) * tf.constant(1.5, tf.float16)
    return [*(tf.cast(a * 9, dtype) for dtype in types), halves, tf.bitcast(a, tf.int32)]


def constants(a):
    types = [tf.int8, tf.uint8, tf.int16, tf.int64, tf.uint32, tf.bfloat16, tf.float64, tf.bool]
    splats = [tf.cast(tf.constant(True if t == tf.bool else 3, t, [6]), tf.float32) for t in types]
    short = tf.compat.v1.constant([1.0, -2.0], shape=[6])
    return [a + c for c in (*splats, short, tf.cast(tf.constant(-5, tf.int64), tf.float32))]


def fake_quant(x):
    q, low, high = tf.quantization, np.float32([-1, 0.1, -2, -0.3]), np.float32([1, 2, -0.5, 0.7])
    return [
        q.fake_quant_with_min_max_args(x, -1.1, 1.7),
        q.fake_quant_with_min_max_args(x, -1, 1.3, num_bits=4, narrow_range=True),
        q.fake_quant_with_min_max_vars(x, 0.2, 1.5, num_bits=5),
        q.fake_quant_with_min_max_vars(x, 0.0, 0.0),
        q.fake_quant_with_min_max_vars_per_channel(x, low, high),
    ]


def sizes(x):
    n, h, w, c = tf.unstack(tf.shape(x))
    return [
        *(raw.Size(input=x), raw.Rank(input=x), *raw.ShapeN(input=[x, x[0]], out_type=tf.int64)),
        tf.reshape(x, [n, h * w, c]),
        tf.reshape(x, [-1, tf.reduce_prod(tf.shape(x)[2:])]),
        tf.fill([h // 2, w % 4 + 1, tf.cast(tf.cast(h, tf.float32) * 1.5, tf.int32)], 2.5),
        tf.range(1, h * 2, 3),
        tf.range(0.0, tf.cast(w, tf.float32), 0.5),
        raw.BroadcastArgs(s0=tf.shape(x), s1=[1, 4]),
        tf.ensure_shape(x, [None, None, None, 4]),
    ]


def fed_sizes(a, n):
    return [
        tf.zeros([n, 2]),
        a[:, n],
        a[:, n - 2],
        a[:, n : n + 2],
        tf.slice(a, [0, n], [n - 1, -1]),
    ]


def rearranging(x):
    return [
        tf.transpose(x, [2, 0, 3, 1]),
        tf.squeeze(tf.expand_dims(x, -2), [3]),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.tile(x, [1, 2, 1, 1]),
        tf.reverse(x, [1, -1]),
        tf.roll(x, [2, -5], [1, 2]),
        tf.concat([x, x * 2], -2),
        raw.Concat(concat_dim=3, values=[x, x]),
        tf.stack([x, -x], -1),
        *tf.unstack(x, axis=3),
        *tf.split(x, 2, 3),
        *tf.split(x, [1, -1, 2], 1),
        tf.slice(x, [0, 1, 2, 0], [1, -1, 2, -1]),
        *each("StopGradient Snapshot PreventGradient", x),
        *tf.identity_n([x, tf.debugging.check_numerics(x, "x")]),
    ]


def strided_slices(x):
    return [
        x[0],
        x[..., -1],
        x[:, None, 1:-1, ..., None, ::2],
        x[-1, ..., None, 1],
        x[:, ::-1, 4:0:-2],
        x[:, -100:100, 100:-100:-3],
        x[:, -100::-1],
        x[:, 3:1],
        x[None, ..., -3:, :-1],
        x[:, tf.shape(x)[1] - 1],
        tf.strided_slice(x, [1, 0], [2, 1], [1, 1], new_axis_mask=1, shrink_axis_mask=3),
        tf.strided_slice(x, [0, 1], [1, 2], [1, 1], ellipsis_mask=1, new_axis_mask=1, end_mask=2),
    ]


def padding(x):
    pads = [[0, 0], [1, 3], [2, 0], [0, 1]]
    block = tf.space_to_batch(
        x, [2, 3], tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [2, 3])[0]
    )
    return [
        *(tf.pad(x, pads, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
        tf.pad(x, pads, constant_values=2.0),
        block,
        tf.batch_to_space(block, [2, 3], [[0, 1], [2, 0]]),
        *(tf.linalg.band_part(x, *band) for band in [(-1, 0), (1, 2), (0, -1)]),
    ]


def gathers(x, ids):
    return [
        raw.Gather(params=noise(4, 2), indices=ids),
        tf.gather(x, ids, axis=-1),
        raw.GatherV2(params=x, indices=ids, axis=1, batch_dims=1),
        raw.GatherV2(params=x, indices=ids, axis=3, batch_dims=1),
        raw.GatherV2(params=x, indices=ids, axis=2, batch_dims=-1),
        tf.gather_nd(x[0], ids),
        tf.gather_nd(x[0], ids[:, :2]),
        tf.one_hot(ids - 1, 3),
        tf.one_hot(ids, 4, 5, -1, axis=0),
        tf.reverse_sequence(x, ids[:, 0], seq_axis=1, batch_axis=0),
    ]


def scatters(a, i):
    places, table = [[3], [0]], noise(5, 6)
    return [
        *each(
            "TensorScatterUpdate TensorScatterAdd TensorScatterMax TensorScatterMin",
            table,
            places,
            a[:2],
        ),
        tf.scatter_nd([[1], [1]], a[:2], [3, 6]),
        *each("UnsortedSegmentSum UnsortedSegmentProd", a, i % 4 - 1, 4),
        *each("UnsortedSegmentMax UnsortedSegmentMin", a, i % 4 - 1, 4),
        tf.tensor_scatter_nd_sub(table, places, a[:2]),
        tf.math.segment_sum(a[0], [0, 0, 2, 2, 2, 3]),
        tf.math.invert_permutation(tf.argsort(a[0])),
    ]


def diagonals(a):
    return [
        tf.eye(tf.shape(a)[0]),
        tf.eye(tf.shape(a)[0], 4),
        tf.linalg.diag(a, k=-1, padding_value=2),
        tf.linalg.diag(a, k=1, num_rows=8),
        tf.linalg.diag_part(a, k=2),
        raw.MatrixDiag(diagonal=a),
    ]


def losses(a, b):
    return [
        raw.SoftmaxCrossEntropyWithLogits(features=a, labels=tf.nn.softmax(b))[0],
        raw.SparseSoftmaxCrossEntropyWithLogits(features=a, labels=tf.argmax(b, 1))[0],
    ]


def sized_by_data(a, i):
    return [tf.where(a > 0), tf.boolean_mask(a, i > 0), *tf.unique(i[0] % 4)]


def reductions(x):
    return [
        *each("Sum Prod Max Min Mean EuclideanNorm", x, [1, -1]),
        raw.Mean(input=x, axis=2, keep_dims=True),
        raw.Sum(input=x, axis=tf.zeros([0], tf.int32)),
        tf.reduce_logsumexp(x),
        tf.nn.l2_loss(x),
        tf.argmax(x, 1),
        tf.argmin(x, -1, tf.int32),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        tf.math.cumprod(x, -1),
        *tf.math.top_k(x, 2),
        tf.argsort(x, 1),
    ]


def products(x, a, b):
    return [
        tf.matmul(a, b, transpose_a=True),
        tf.matmul(a, b, transpose_b=True),
        tf.matmul(x, noise(4, 3)),
        raw.BatchMatMul(x=x, y=x, adj_x=True),
        raw.BatchMatMulV3(x=x, y=x[:, :1], Tout=tf.float32, adj_y=True),
        tf.einsum("bhwc,cde->bdhe", x, noise(4, 2, 3)),
        tf.einsum("...i,...j->...ij", a, b),
        tf.tensordot(x, noise(4, 2), 1),
    ]


def convolutions(x, volume):
    return [
        tf.nn.bias_add(tf.nn.conv2d(x, noise(3, 3, 4, 5), 1, "SAME"), noise(5)),
        tf.nn.conv2d(x, noise(3, 2, 4, 5), [2, 3], "SAME"),
        tf.nn.conv2d(x, noise(2, 3, 4, 2), 2, "VALID"),
        tf.nn.conv2d(x, noise(3, 3, 4, 2), 1, "SAME", dilations=[2, 1]),
        tf.nn.conv2d(x, noise(3, 3, 4, 2), 2, [[0, 0], [1, 2], [0, 3], [0, 0]]),
        tf.nn.conv2d(x, noise(3, 3, 2, 6), 1, "SAME"),
        tf.nn.depthwise_conv2d(x, noise(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
        tf.nn.atrous_conv2d(x, noise(2, 2, 4, 3), 2, "SAME"),
        tf.nn.conv1d(x[0], noise(3, 4, 2), 2, "SAME"),
        tf.nn.conv3d(volume, noise(2, 3, 2, 2, 3), [1, 1, 2, 1, 1], "SAME"),
    ]


def transposed_convolutions(x, volume):
    n, h, w, _ = tf.unstack(tf.shape(x))
    return [
        tf.nn.conv2d_transpose(x, noise(3, 3, 2, 4), [n, h * 2, w * 2, 2], 2, "SAME"),
        tf.nn.conv2d_transpose(x, noise(4, 3, 2, 4), [n, h * 2 - 1, w * 3 - 1, 2], [2, 3], "SAME"),
        tf.nn.conv2d_transpose(x, noise(3, 2, 3, 4), [n, h * 2 + 2, w * 2, 3], 2, "VALID"),
        tf.nn.conv2d_transpose(x, noise(1, 1, 3, 4), [n, h * 2, w * 2, 3], 2, "SAME"),
        tf.nn.conv3d_transpose(volume, noise(2, 3, 2, 1, 2), [n, 6, h * 2, 8, 1], 2, "SAME"),
    ]


def pools(x, volume):
    kinds = itertools.product([tf.nn.max_pool, tf.nn.avg_pool], ["SAME", "VALID"])
    return [
        *(pool(y, 3, 2, padding) for pool, padding in kinds for y in (x, volume)),
        tf.nn.max_pool2d(x, 3, 1, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 1, 2, 1], padding="SAME"),
    ]


def normalisations(x):
    given = {
        "x": x,
        "scale": noise(4),
        "offset": noise(4),
        "mean": noise(4),
        "variance": noise(4) ** 2,
    }
    return [
        raw.FusedBatchNorm(**given, is_training=False)[0],
        raw.FusedBatchNormV3(**given, epsilon=0.01, is_training=False)[0],
        *raw.FusedBatchNormV3(**given)[:3],
        *raw.FusedBatchNormV3(**given, exponential_avg_factor=0.25)[1:3],
        tf.nn.lrn(x, 1, 2.0, 0.3, 0.75),
        tf.nn.l2_normalize(x, -1),
    ]


def nchw(x):
    w, depthwise, p = noise(3, 2, 4, 5), noise(3, 3, 4, 1), noise(4)
    builds = [
        lambda x, f, at: tf.nn.conv2d(x, w, at(2, 1), "SAME", f),
        lambda x, f, at: tf.nn.conv2d(x, w, 1, at([1, 0], [2, 1], [0, 0]), f, at(1, 2)),
        lambda x, f, at: tf.nn.depthwise_conv2d(x, depthwise, at(1, 1), "VALID", f),
        lambda x, f, at: tf.nn.max_pool2d(x, at(2, 3), at(2, 1), "SAME", f),
        lambda x, f, at: tf.nn.avg_pool2d(x, at(2, 3), at(2, 1), "SAME", f),
        lambda x, f, at: tf.nn.bias_add(x, p, f),
        lambda x, f, at: tf.nn.depth_to_space(x, 2, data_format=f),
        lambda x, f, at: tf.compat.v1.nn.fused_batch_norm(x, p, p, p, p * p, 0.1, f, False)[0],
    ]
    return [channels_first(x, build) for build in builds]


def _resized(name, x):
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = [[10, 3], tf.shape(x)[1:3] * 2]
    return [
        getattr(raw, name)(images=x[..., :1], size=size, **mode) for mode in modes for size in sizes
    ]


def resize_nearest(x):
    ties = raw.ResizeNearestNeighbor(images=x[:1, :2, :3, :1], size=[82, 1])
    return [*_resized("ResizeNearestNeighbor", x), ties]


def resize_bilinear(x):
    return _resized("ResizeBilinear", x)


def resize_bicubic(x):
    return _resized("ResizeBicubic", x)


def images(x):
    boxes = tf.reshape(x, [-1, 4])
    return [
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x[:, :4, :6], 2),
        tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 2, 1], [1, 2, 1, 1], "SAME"),
        tf.image.non_max_suppression(boxes, tf.reduce_sum(boxes, 1), 9, 0.2, 0.1),
    ]


def detections(x):
    boxes = tf.reshape(x, [-1, 4])[:8]
    scores, items = tf.reduce_sum(boxes, 1), tf.range(8) % tf.shape(x)[0]
    given = {"boxes": boxes, "scores": scores, "max_output_size": 9}
    given |= {"iou_threshold": 0.2, "score_threshold": 0.1}
    return [
        tf.image.crop_and_resize(x, abs(boxes), items, [3, 4], extrapolation_value=7),
        tf.image.crop_and_resize(x, abs(boxes), items, [1, 3], "nearest"),
        *raw.NonMaxSuppressionV4(**given),
        *raw.NonMaxSuppressionV5(**given, soft_nms_sigma=0.0, pad_to_max_output_size=True),
    ]


def shapes_at_their_edges(a, n):
    found = tf.squeeze(tf.where(tf.range(6) <= n))
    return [
        tf.gather(a, found, axis=1) * 2,
        tf.cond(n > 1, lambda: a, lambda: a[0]) + 1,
        tf.reshape(a[tf.shape(a)[0] :], [0, -1]),
        tf.range(0.0, tf.cast(n, tf.float32) / 10, 0.1),
    ]


def branches(a, n):
    doubled = tf.function(lambda x: (x * 2, tf.function(tf.tanh)(x)))
    return [
        *doubled(a),
        tf.cond(n > 1, lambda: a + 1, lambda: a[:1] * 3),
        tf.cond(tf.shape(a)[0] > 2, lambda: a, lambda: -a),
        *(tf.switch_case(k, [lambda: a, lambda: a * 2, lambda: a * 3]) for k in (n, n - 2, n - 1)),
    ]


def loops(a, n):
    weight, open_shape = noise(6, 6), [tf.TensorShape([]), tf.TensorShape([None, 6])]

    def grow(k, x):
        return k + 1, tf.concat([x, x[-1:] * 2], 0)

    return [
        *tf.while_loop(lambda k, x: k < n, lambda k, x: (k + 1, tf.tanh(x @ weight)), (0, a)),
        *tf.while_loop(lambda x: tf.reduce_sum(x * x) < 500, lambda x: [x * 2], [a]),
        *tf.while_loop(lambda k, x, y: k < n, lambda k, x, y: (k + 1, y, x + y), (0, a, a)),
        tf.while_loop(lambda k, x: k < n, grow, (0, a), tuple(open_shape))[1],
    ]


def tensor_lists(x):
    steps = tf.transpose(x[..., 0], [1, 0, 2])
    return [
        tf.map_fn(lambda row: row[::-1] * 2, x),
        tf.scan(lambda h, row: tf.tanh(h + row), steps),
    ]


def asserted(a):
    with tf.control_dependencies([tf.debugging.assert_less_equal(a, 100.0), tf.print(end="")]):
        return [a + 1]


CASES = [
    *(unary, activations, erfc_keeps_its_tail, binary, divisions, integers, logic, casts),
    *(constants, fake_quant, sizes, fed_sizes, rearranging, strided_slices, padding, gathers),
    *(scatters, sized_by_data, reductions, products, convolutions, transposed_convolutions, pools),
    *(normalisations, nchw, resize_nearest, resize_bilinear, resize_bicubic, images, branches),
    *(loops, tensor_lists, asserted, diagonals, losses, detections, shapes_at_their_edges),
]
