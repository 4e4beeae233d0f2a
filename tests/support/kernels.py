"""Small models that between them use every schedule, and the sizes to call each with."""

from support.built import Built, weight

from planish.ir import expr
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, reduction, views
from planish.ops.nn import activations, normalization, pooling

SAME = [linear.Window(3, 1, 1, 1, 1)] * 2
HALVING = [linear.Window(3, 2, 1, 1, 1)] * 2


def windows(size, stride=1, dilation=1, pad=0):
    return [linear.Window(size, stride, dilation, pad, pad)] * 2


def between_layers(layer):
    """Give a layer channels-last data on both sides, as it has inside a network."""

    def graph(x):
        y = layer(views.transpose(x, [0, 3, 1, 2]))
        return views.transpose(activations.activate(activations.relu, y), [0, 2, 3, 1])

    return graph


def relu(x):
    return activations.activate(activations.relu, x)


def dense(x, width, seed=1):
    matmul = linear.matmul(x, weight(x, x.shape[-1], width, seed=seed))
    return elementwise.apply(Op.add, matmul, weight(x, width, seed=seed))


def conv(x, filters, windows=SAME, groups=1, seed=1):
    shape = (filters, x.shape[1] // groups, *(window.size for window in windows))
    result = linear.conv(x, weight(x, *shape, seed=seed), windows, groups)
    return linear.add_bias(result, weight(x, filters, seed=seed))


def causal_attention(q, k, v):
    scores = linear.matmul(q, views.transpose(k, [0, 2, 1]))
    masked = q.graph.map(
        scores.shape,
        q.dtype,
        lambda *i: expr.select(expr.at_most(i[2], i[1]), scores[i] * 0.125, -60000),
    )
    return linear.matmul(reduction.softmax(masked, [-1]), v)


def norms(x):
    scale, bias = weight(x, 12), weight(x, 12, seed=2)
    return [
        normalization.layer_norm(x, [3], weight(x, 37), weight(x, 37, seed=2), 1e-5)[0],
        normalization.rms_norm(x, [3], weight(x, 37), 1e-5),
        normalization.group_norm(x, 3, scale, bias, 1e-5),
        normalization.instance_norm(x, scale, bias, 1e-5),
    ]


def grouped_convolutions(x, w):
    return [conv(x, 40, groups=2), conv(x, 24, HALVING, groups=24), linear.conv(x, w, SAME, 3)]


def equal_convolutions(x, a, b):
    """One kernel serves them all, so none may keep another's weights."""
    return [conv(x, 32), conv(x, 32, seed=2), linear.conv(x, a, SAME), linear.conv(x, b, SAME)]


def network(x):
    """A convolutional stem and an inverted residual, then a transformer block over the pixels."""
    point = [linear.Window(1, 1, 1, 0, 0)] * 2
    x = pooling.pool(Op.max, relu(conv(x, 16, HALVING)), HALVING)
    inner = relu(conv(relu(conv(x, 48, point, seed=2)), 48, groups=48))
    x = elementwise.apply(Op.add, x, conv(inner, 16, point, seed=3))
    tokens = views.transpose(views.reshape(x, [x.shape[0], 16, x.shape[2] * x.shape[3]]), [0, 2, 1])
    normal = normalization.layer_norm(tokens, [2], weight(x, 16), None, 1e-5)[0]
    mixed = causal_attention(*(dense(normal, 16, seed) for seed in (4, 5, 6)))
    hidden = activations.activate(activations.gelu, dense(mixed, 40))
    return reduction.softmax(dense(reduction.mean(hidden, [1], keep=False), 10), [-1])


_HEADS = [3, "n", 24]
_FILTERS = [32, 32, 3, 3]
MODELS = {
    "matmul": (
        Built(lambda x, w: [dense(x, 83), linear.matmul(x, w)], x=["n", 803], w=[803, 35]),
        [{"n": 1}, {"n": 45}],
    ),
    "attention": (Built(causal_attention, q=_HEADS, k=_HEADS, v=_HEADS), [{"n": 3}, {"n": 150}]),
    "norms": (Built(norms, x=[2, 12, "n", 37]), [{"n": 1}, {"n": 9}]),
    "grouped convolutions": (
        Built(grouped_convolutions, x=[2, 24, "n", 11], w=[15, 8, 3, 3]),
        [{"n": 9, "seed": 0}, {"n": 9, "seed": 1}],
    ),
    "equal convolutions": (
        Built(equal_convolutions, x=[1, 32, 18, 17], a=_FILTERS, b=_FILTERS),
        [{"seed": 0}, {"seed": 1}],
    ),
    "network": (Built(network, x=["n", 3, 33, 30]), [{"n": 1}, {"n": 3}]),
}
