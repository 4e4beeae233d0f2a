"""Seeded random graphs with awkward sizes, symbolic sizes and values that are used twice."""

import random

import numpy as np
from support.built import Built, weight

from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.scalar import Op
from planish.ops import (
    activations,
    elementwise,
    indexing,
    linear,
    ordering,
    padding,
    pooling,
    reduction,
    scans,
    scatter,
    views,
)

SIZES = [1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 33, 48, 67]
MOST_ELEMENTS = 60_000


def random_graph(seed, dtype="float32", steps=9):
    """Return a source and the sizes to call it with: `source.check(*calls)`."""
    rng = random.Random(seed)
    shape = [rng.choice(["a", "b", *rng.sample(SIZES, 3)]) for _ in range(rng.randint(1, 4))]
    while dims.product(n if isinstance(n, int) else 19 for n in shape) > MOST_ELEMENTS // 3:
        shape.pop()
    calls = [{"a": rng.choice([2, 3, 5, 16, 19]), "b": rng.choice([1, 4, 7, 17])}]
    calls += [
        {"a": 1, "b": rng.choice([1, 11])},
        {"a": rng.choice([0, 3]), "b": rng.choice([0, 2])},
    ]
    calls = calls if {"a", "b"} & set(shape) else calls[:1]
    source = Built(
        lambda x, y: _Grower(seed, [x, y]).grow(steps), x=(dtype, shape), y=(dtype, shape)
    )
    return source, calls


class _Grower:
    def __init__(self, seed, inputs):
        self.rng = random.Random(seed)
        self.inputs, self.tensors = inputs, list(inputs)

    def grow(self, steps):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.tensors) < steps + len(self.inputs):
            x = self.rng.choice(self.tensors[-3:])
            made = self.rng.choice(moves)(x) if x.rank else views.unsqueeze(x, [0])
            if made is not None and dims.estimate(made.size) <= MOST_ELEMENTS:
                self.tensors.append(made)
        inner = self.rng.sample(self.tensors[:-1], self.rng.randint(0, 2))
        return [self.tensors[-1], *inner]

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def static_axis(self, x):
        return self.rng.choice([a for a, n in enumerate(x.shape) if isinstance(n, int)] or [None])

    def weight(self, x, *shape):
        return weight(x, *shape, seed=self.rng.randrange(1000))

    def partner(self, x):
        return self.rng.choice([t for t in self.tensors if t.shape == x.shape])

    def squashed(self, x):
        return elementwise.apply(Op.tanh, x)

    def move_unary(self, x):
        choices = [activations.relu, activations.gelu, activations.sigmoid, activations.softplus]
        return activations.activate(self.rng.choice([*choices, abs]), x)

    def move_binary(self, x):
        op = self.rng.choice([Op.add, Op.sub, Op.max, Op.min])
        return elementwise.apply(op, x, self.partner(x))

    def move_scale(self, x):
        shape = [n if isinstance(n, int) and self.rng.random() < 0.5 else 1 for n in x.shape]
        return elementwise.apply(self.rng.choice([Op.mul, Op.add]), x, self.weight(x, *shape))

    def move_transpose(self, x):
        return views.transpose(x, self.rng.sample(range(x.rank), x.rank))

    def move_merge(self, x):
        a = self.axis(x)
        return views.reshape(x, [*x.shape[:a], dims.product(x.shape[a : a + 2]), *x.shape[a + 2 :]])

    def move_split_axis(self, x):
        a, factor = self.static_axis(x), self.rng.choice([2, 3, 4, 8])
        if a is None or x.shape[a] % factor or x.rank > 4:
            return None
        return views.reshape(x, [*x.shape[:a], x.shape[a] // factor, factor, *x.shape[a + 1 :]])

    def move_slice(self, x):
        window = self.rng.choice([(1, 1000, 1), (0, -1, 2), (-1, -1000, -1), (0, 5, 1)])
        return views.sliced(x, {self.axis(x): window})

    def move_concat(self, x):
        return views.concat([x, self.partner(x), x][: self.rng.randint(2, 3)], self.axis(x))

    def move_pad(self, x):
        ends = (self.rng.randint(0, 3), self.rng.randint(0, 3))
        return padding.pad(x, {self.axis(x): ends}, fill=self.rng.choice([0, 1.5]))

    def move_reduce(self, x):
        axes = self.rng.sample(range(x.rank), self.rng.randint(1, min(x.rank, 2)))
        op, keep = self.rng.choice([Op.add, Op.max]), self.rng.random() < 0.5
        return self.squashed(reduction.reduce(op, x, axes, keep=keep, after=lambda r: r * 0.125))

    def move_softmax(self, x):
        return reduction.softmax(x, [self.axis(x)], log=self.rng.random() < 0.3)

    def move_standardize(self, x):
        axes = self.rng.sample(range(x.rank), self.rng.randint(1, x.rank))
        return elementwise.cast(reduction.standardize(x, axes, 0.5), x.dtype)

    def move_dense(self, x):
        if not isinstance(x.shape[-1], int) or x.shape[-1] > 300:
            return None
        return self.squashed(linear.matmul(x, self.weight(x, x.shape[-1], self.rng.choice(SIZES))))

    def _swapped(self, x):
        return views.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def move_gram(self, x):
        if x.rank < 2 or dims.estimate(x.shape[-1]) > 300:
            return None
        return self.squashed(linear.matmul(x, self._swapped(self.squashed(self.partner(x)))))

    def move_attention(self, x):
        if x.rank < 2 or dims.estimate(x.size * x.shape[-2]) > 40 * MOST_ELEMENTS:
            return None
        scores = linear.matmul(self.squashed(x), self._swapped(self.partner(x)))
        masked = x.graph.map(
            scores.shape,
            x.dtype,
            lambda *i: expr.select(expr.at_most(i[-1], i[-2]), scores[i] * 0.125, -60000),
        )
        return linear.matmul(reduction.softmax(masked, [-1]), self.partner(x))

    def _windows(self, x, sizes):
        def window(size):
            stride, dilation = self.rng.randint(1, 2), self.rng.choice([1, 1, 2])
            reach = (size - 1) * dilation
            return linear.Window(size, stride, dilation, reach // 2, reach - reach // 2)

        return [window(size) for size in sizes]

    def move_conv(self, x):
        if x.rank not in (3, 4) or not isinstance(x.shape[1], int) or not 0 < x.shape[1] < 70:
            return None
        channels, sizes = x.shape[1], [self.rng.choice([1, 2, 3]) for _ in x.shape[2:]]
        groups = self.rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        filters = groups * self.rng.choice([1, 2] if groups > 2 else SIZES)
        filter_ = self.weight(x, filters, channels // groups, *sizes)
        return self.squashed(linear.conv(x, filter_, self._windows(x, sizes), groups))

    def move_pool(self, x):
        if x.rank not in (3, 4):
            return None
        windows = self._windows(x, [self.rng.choice([2, 3]) for _ in x.shape[2:]])
        return self.squashed(pooling.pool(self.rng.choice([Op.add, Op.max]), x, windows))

    def _positions(self, x, size, *shape):
        rng = np.random.default_rng(self.rng.randrange(1000))
        return x.graph.weight(rng.integers(-size, size, shape))

    def move_gather(self, x):
        a = self.static_axis(x)
        if a is None or x.shape[a] == 0:
            return None
        return indexing.gather(x, self._positions(x, x.shape[a], self.rng.choice(SIZES)), a)

    def move_scatter(self, x):
        a = self.static_axis(x)
        if a is None or x.shape[a] == 0:
            return None
        places = self._positions(x, x.shape[a], x.shape[a])
        op = self.rng.choice([None, Op.add, Op.max])
        return scatter.scatter(
            x, self.partner(x), lambda *i: views.with_item(i, a, places[i[a]]), op
        )

    def move_scan(self, x):
        total = scans.cumulative(Op.add, x, self.axis(x), reverse=self.rng.random() < 0.5)
        return self.squashed(elementwise.pointwise(lambda a: a * 0.125, total))

    def move_sort(self, x):
        """Sorted values, unlike their positions, do not jump when rounding differs."""
        a = self.axis(x)
        order = ordering.argsort(x, a, descending=self.rng.random() < 0.5)
        return indexing.gather_elements(x, order, a)

    def move_integers(self, _):
        x = self.rng.choice(self.inputs)
        to = self.rng.choice([DType.int8, DType.uint8, DType.int32, DType.int64])
        whole = elementwise.pointwise(lambda a: expr.cast(a * 50, to), x, dtype=to)
        return elementwise.pointwise(
            lambda a: expr.cast((a * a + 7) / 3 & 7, x.dtype) * 0.25, whole, dtype=x.dtype
        )
