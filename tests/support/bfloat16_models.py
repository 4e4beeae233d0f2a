"""Small bfloat16 models that between them reach every path of a matmul unit."""

import ml_dtypes
from support.built import Built, weight
from support.kernels import HALVING, between_layers, causal_attention, conv, dense, relu

from planish.ops.core import linear, views


def built(function, **shapes):
    return Built(function, **{name: (ml_dtypes.bfloat16, x) for name, x in shapes.items()})


def fed(a, b, w):
    return [linear.matmul(a, b), linear.matmul(a, views.transpose(w, [1, 0]))]


def convolutions(x):
    stem = relu(conv(x, 40, HALVING))
    return [conv(stem, 33, HALVING), conv(stem, 20, groups=2), conv(stem, 40, groups=40)]


def attention(depth, width):
    return built(causal_attention, q=[2, "m", depth], k=[2, "n", depth], v=[2, "n", width])


_LENGTHS = [{"m": 5, "n": 1}, {"m": 70, "n": 131}, {"m": 33, "n": 64}, {"m": 2, "n": 9}]
MODELS = {
    "matmul": (
        built(lambda x: dense(relu(dense(x, 96)), 83), x=["n", 803]),
        [{"n": n} for n in (0, 1, 3, 16, 45)],
    ),
    "deep": (built(lambda x: linear.matmul(x, weight(x, 4500, 20)), x=[35, 4500]), [{}]),
    "fed": (
        built(fed, a=["m", "k"], b=["k", 50], w=[7, "k"]),
        [{"m": 34, "k": k} for k in (0, 1, 64, 77)],
    ),
    "fed weights": (built(fed, a=[6, 128], b=[128, 200], w=[200, 128]), [{}]),
    "convolutions": (built(convolutions, x=[2, 3, 19, "n"]), [{"n": 37}, {"n": 2}]),
    "winograd": (built(between_layers(lambda x: conv(x, 32)), x=[1, 17, 18, 32]), [{}]),
    "attention": (attention(64, 48), _LENGTHS),
    "odd heads": (attention(21, 5), _LENGTHS),
}
