"""Each case takes variables by name and returns symbols. Only make_data.py imports this."""

import itertools

import mxnet as mx
import numpy as np

F, internal, rng = mx.sym, mx.sym._internal, np.random.default_rng(0)
PARAMETERS = {}


def noise(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def weight(*shape, positive=False):
    name = f"p{len(PARAMETERS)}"
    PARAMETERS[name] = np.abs(noise(*shape)) if positive else noise(*shape)
    return F.var(name)


def feeds(rows, height, width):
    return {
        "x": noise(rows, 4, height, width),
        "steps": noise(height, rows, 12),
        "a": noise(rows + 1, 6),
        "b": noise(rows + 1, 6),
        "t": np.float32([0, 1, -1, 0.5, -0.5, -2.5, 1.5, 7, 0.3]),
        "ids": rng.uniform(-3, 8, (rows + 1, 3)).astype(np.float32),
        "lengths": np.float32([3, 1][:rows]),
    }


CALLS = [feeds(2, 7, 6), feeds(1, 5, 8)]


def each(names, *inputs, **attributes):
    operators = [getattr(internal if name[0] == "_" else F, name) for name in names.split()]
    return [operator(*inputs, **attributes) for operator in operators]


def unary(t):
    return each(
        "abs sqrt exp expm1 log log1p log2 log10 erf sin cos tan sinh cosh tanh floor ceil trunc "
        "arcsin arccos arctan arcsinh arccosh arctanh negative fix relu sigmoid softsign square "
        "rsqrt reciprocal degrees radians round rint logical_not sign hard_sigmoid identity "
        "BlockGrad make_loss zeros_like ones_like Dropout",
        t,
    )


def activations(x):
    return [
        *(F.Activation(x, k) for k in ("relu", "sigmoid", "tanh", "softrelu", "softsign")),
        *(F.LeakyReLU(x, act_type=k, slope=0.1) for k in ("leaky", "elu", "selu", "gelu")),
        *(F.LeakyReLU(x, weight(n), act_type="prelu") for n in (1, 4)),
        F.clip(x, -0.5, 1),
        F.contrib.div_sqrt_dim(x),
        F.LogisticRegressionOutput(x, x),
    ]


BINARY = (
    "mul div mod hypot power maximum minimum equal not_equal greater greater_equal lesser "
    "lesser_equal logical_and logical_or logical_xor"
)


def binary(t):
    names = " ".join(f"broadcast_{name}" for name in f"add sub {BINARY}".split())
    return each(names, t.reshape((-1, 1)), t.reshape((1, -1)))


def scalars(t):
    names = " ".join(f"_{n}_scalar" for n in f"plus minus rminus rdiv rmod rpower {BINARY}".split())
    whole = F.cast(t * 3, "int32")
    return [*each(names, t, scalar=1.5), whole * 3 - 1, whole / 2, F.cast(t, "float16") + 0.5]


def elementwise(a, b):
    return [
        *each("elemwise_add elemwise_sub elemwise_mul elemwise_div _maximum _greater add_n", a, b),
        F.where(a > 0, a, b),
        F.amp_cast(a, "float16"),
        F.SoftmaxOutput(F.stack(a, b, axis=1), F.stack(b, a, axis=1)),
        F.where(F.sum(a, axis=1) > 0, a, b),
    ]


def reshapes(x):
    forward = [
        (0, -1),
        (-1, 0, 0),
        (-2,),
        (0, -3, -2),
        (-3, -3),
        (0, -4, 2, -1, -2),
        (0, -4, -1, 1, 0, 0, 1),
    ]
    return [
        *(F.reshape(x, shape) for shape in forward),
        *(F.reshape(x, shape, reverse=True) for shape in [(-1, 0), (-2, -3), (-1, 2, 0, 0)]),
        F.reshape_like(x, F.transpose(x)),
        F.reshape_like(F.flatten(x), x, lhs_begin=-1, rhs_begin=1, rhs_end=4),
    ]


def rearranging(x):
    row = F.slice_axis(x, 2, 0, 1)
    return [
        F.squeeze(F.expand_dims(x, -2), 3),
        F.transpose(x, (0, 2, 3, 1)),
        F.swapaxes(x, 1, 3),
        F.reverse(x, (1, 3)),
        F.concat(x, x * 2, dim=-1),
        F.stack(x, -x, axis=1),
        F.split(x, 2),
        F.split(x, 4, squeeze_axis=True),
        F.split_v2(x, (1, 3), axis=2),
        F.tile(x, (2, 1)),
        F.tile(row, (2, 1, 1, 1, 1)),
        F.repeat(x, 2, 1),
        F.repeat(row, 2),
        F.broadcast_axis(row, 2, 3),
        F.broadcast_to(row, (0, 0, 2, 0)),
        F.broadcast_like(row, x),
        F.broadcast_like(row, x, lhs_axes=(2,), rhs_axes=(3,)),
        *(
            F.pad(x, mode, (0, 0, 0, 0, 1, 2, 3, 0), 1.5)
            for mode in ("constant", "edge", "reflect")
        ),
        F.space_to_depth(F.depth_to_space(x, 2) + F.depth_to_space(-x, 2) * 2, 2),
        F.depth_to_space(x, 2),
    ]


def slices(x):
    small = F.slice(x, (None, 1, 2, None), (None, 3, -1, 4))
    return [
        small,
        F.slice(x, (0, None, -1), (1, None, 0), (None, -1, -2)),
        F.slice_axis(x, -1, -3, None),
        F.slice_like(x, small),
        F.slice_like(x, small, axes=(-1, 1)),
        F.Crop(x, small, offset=(1, 2)),
        F.Crop(x, h_w=(2, 3), center_crop=True),
    ]


def creation(x):
    return [
        F.broadcast_add(x, F.ones((1, 4, 1, 1)) + F.zeros((1, 4, 1, 1)) + F.full((1, 4, 1, 1), 2)),
        F.arange(1, 8, 1.5, repeat=2),
        F.arange(4, dtype="int32"),
        F.contrib.arange_like(x, axis=2, start=2, step=0.5),
        F.contrib.arange_like(x),
        *each("shape_array size_array", x),
    ]


def indexing(a, ids):
    first = F.slice_axis(ids, 1, 0, 1)
    return [
        F.Embedding(ids, weight(5, 2), 5, 2),
        *(F.take(a, ids, 1, mode) for mode in ("clip", "wrap")),
        *(F.pick(a, first.reshape(-1), mode=mode) for mode in ("clip", "wrap")),
        F.pick(a, first, axis=1, keepdims=True),
        F.one_hot(ids, 4, 2, -1),
        F.gather_nd(weight(9, 9, 2), F.abs(F.slice_axis(ids, 0, 0, 2))),
    ]


def reductions(x):
    return [
        *each("sum mean prod max min max_axis", x, axis=(1, -1)),
        *each("sum norm", x),
        F.mean(x, axis=1, exclude=True, keepdims=True),
        F.norm(x, 1, axis=2),
        F.argmax(x, 1),
        F.argmin(x, -1, keepdims=True),
        F.cumsum(x, 2),
        *(F.topk(x, 2, 2, kind) for kind in ("value", "indices", "both")),
        F.topk(x, is_ascend=True, dtype="int32"),
        *each("sort argsort", x, axis=1),
    ]


def softmaxes(x, a, ids):
    lengths = F.cast(F.clip(F.slice_axis(ids, 1, 0, 1), 0, 6), "int32").reshape(-1)
    return [
        *each("softmax log_softmax softmin", x, axis=1, temperature=2),
        F.softmax(a, lengths, use_length=True),
        *(F.SoftmaxActivation(x, mode) for mode in ("instance", "channel")),
    ]


def products(x, a):
    batch = F.reshape(x, (-3, 0, 0))
    return [
        F.FullyConnected(a, weight(3, 6), weight(3), 3),
        F.FullyConnected(x.swapaxes(1, 3), weight(2, 4), num_hidden=2, no_bias=True, flatten=False),
        F.FullyConnected(F.slice(x, (None, 0, 0, 0), (None, 4, 2, 2)), weight(3, 16), weight(3), 3),
        F.dot(a, weight(6, 2, 3)),
        F.dot(x, x, transpose_a=True).sum(axis=(1, 2)),
        F.dot(a, weight(2, 3, 6), transpose_b=True),
        F.batch_dot(batch, batch, transpose_a=True),
        F.batch_dot(x, x, transpose_b=True),
        F.linalg.gemm2(x, x, transpose_b=True, alpha=0.5),
    ]


def convolutions(x):
    def layer(operator, shape, filters, data=x, **attributes):
        # oneDNN, which MXNet uses for float32, refuses some deconvolutions.
        dtype = "float64" if operator is F.Deconvolution else "float32"
        inputs = [F.cast(each, dtype) for each in (data, weight(*shape), weight(filters))]
        return operator(*inputs, kernel=shape[2:], num_filter=filters, no_bias=False, **attributes)

    fixed = F.slice(x, (None, None, 0, 0), (None, None, 4, 5))
    return [
        layer(F.Convolution, (3, 4, 3, 2), 3, stride=(2, 1), pad=(1, 2)),
        layer(F.Convolution, (6, 2, 3, 3), 6, num_group=2, dilate=(2, 1), pad=(1, 1)),
        layer(F.Convolution, (4, 1, 3, 3), 4, num_group=4),
        layer(F.Convolution, (2, 4, 3), 2, x.reshape((0, 0, -1)), stride=2),
        layer(F.Convolution, (2, 4, 1, 2, 2), 2, x.expand_dims(2)),
        layer(F.Deconvolution, (4, 3, 3, 3), 3, stride=(2, 2), pad=(1, 0), adj=(1, 0)),
        layer(F.Deconvolution, (4, 1, 4, 4), 2, stride=(2, 2), num_group=2),
        layer(F.Deconvolution, (4, 2, 3, 3), 2, fixed, stride=(2, 2), target_shape=(8, 9)),
    ]


def pools(x):
    kinds = itertools.product(["max", "avg", "sum"], ["valid", "full"])
    window = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    return [
        *(F.Pooling(x, **window, pool_type=kind, pooling_convention=way) for kind, way in kinds),
        F.Pooling(x, **window, pool_type="avg", pooling_convention="full", count_include_pad=False),
        F.Pooling(x, (2, 2), "max", pooling_convention="full", stride=(2, 2), pad=(1, 1)),
        *(F.contrib.AdaptiveAvgPooling2D(x, size) for size in (2, (3, 4))),
        F.Pooling(x, (2, 2), "lp", p_value=2),
        F.Pooling(x, (2, 2), stride=(1, 1), layout="NHWC"),
        *(F.Pooling(x, (1, 1), kind, global_pool=True) for kind in ("max", "avg", "sum")),
    ]


def resizing(x):
    twice = F.UpSampling(x, scale=2, sample_type="nearest")
    return [
        twice,
        F.UpSampling(twice, x, scale=1, sample_type="nearest"),
        F.UpSampling(
            x, weight(4, 1, 4, 4), scale=2, sample_type="bilinear", num_filter=4, num_args=2
        ),
        F.contrib.BilinearResize2D(x, height=9, width=4),
        F.contrib.BilinearResize2D(x, height=9, width=4, align_corners=False),
        F.contrib.BilinearResize2D(x, scale_height=1.5, scale_width=0.5),
        F.contrib.BilinearResize2D(x, twice, mode="like"),
    ]


def normalisations(x):
    def statistics():
        return [weight(4), weight(4), weight(4), weight(4, positive=True)]

    return [
        F.BatchNorm(x, *statistics()),
        F.BatchNorm(x, *statistics(), fix_gamma=False, eps=0.1),
        F.BatchNorm(x.swapaxes(1, 3), *statistics(), fix_gamma=False, axis=-1),
        F.contrib.SyncBatchNorm(x, *statistics(), key="key"),
        F.LayerNorm(x, weight(4), weight(4), axis=1),
        F.InstanceNorm(x, weight(4), weight(4)),
        F.GroupNorm(x, weight(2), weight(2), 2),
        *(F.L2Normalization(x, mode=mode) for mode in ("instance", "channel", "spatial")),
        F.LRN(x, 0.3, nsize=3),
    ]


def sequences(steps, lengths):
    given = {"sequence_length": lengths, "use_sequence_length": True}
    return [
        *each("SequenceMask SequenceLast SequenceReverse", steps, **given),
        *each("SequenceLast SequenceReverse", steps),
        F.SequenceMask(steps.swapaxes(0, 1), **given, value=-1, axis=1),
    ]


def recurrent(steps):
    def layers(mode, gates, count, ways):
        size = gates * 2 * ways * (12 + 4 * count + (count - 1) * 2 * ways)
        state = F.tile(F.slice(steps, (0, None, 0), (1, None, 2)), (count * ways, 1, 1))
        return F.RNN(
            steps,
            weight(size) / 2,
            *[state] * (1 + (mode == "lstm")),
            state_size=2,
            num_layers=count,
            bidirectional=ways == 2,
            mode=mode,
            state_outputs=True,
        )

    return [
        layers("lstm", 4, 2, 2),
        layers("gru", 3, 2, 1),
        layers("rnn_tanh", 1, 1, 2),
        layers("rnn_relu", 1, 1, 1),
    ]


def attention(steps):
    c, queries = F.contrib, F.slice(steps, (0, None, 0), (3, None, 6))
    own = c.interleaved_matmul_selfatt_qk(steps, heads=2)
    cross = c.interleaved_matmul_encdec_qk(queries, steps, heads=2)
    return [
        own,
        c.interleaved_matmul_selfatt_valatt(steps, F.softmax(own), heads=2),
        c.interleaved_matmul_encdec_valatt(steps, F.softmax(cross), heads=2),
    ]


CASES = [
    *(unary, activations, binary, scalars, elementwise, reshapes, rearranging, slices, creation),
    *(indexing, reductions, softmaxes, products, convolutions, pools, resizing, normalisations),
    *(sequences, recurrent, attention),
]
