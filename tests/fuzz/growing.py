"""Grows a random ONNX graph node by node. ONNX Runtime runs each on a few calls' inputs as it is
added, which tells whether it is valid and what shapes it gives."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from support.arrays import as_array
from support.peer import peer

SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 48, 67]
MOST_ELEMENTS = 30_000
LARGEST_FLOAT = 200
MOST_ERROR = 0.02
"""A result that may be further off would check nothing."""
OPSET = 21
_VIEWS = ("Transpose", "Reshape", "Split", "Slice", "Concat", "Identity")


class UnsuitableError(Exception):
    """A move does not suit the tensors that it picked."""


def require(condition):
    if not condition:
        raise UnsuitableError


@dataclass(frozen=True, eq=False)
class Sample:
    """A tensor of the graph, with its value in each call."""

    name: str
    values: tuple
    error: float = 0
    """What rounding may have done to it, over its largest magnitude. With none it is safe to
    compare, round or sort."""
    operators: tuple = ()
    """Those that led to it."""

    def __str__(self):
        return f"{self.name}, a {self.dtype} from {' '.join(self.operators)}"

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def shapes(self):
        return [x.shape for x in self.values]

    @property
    def shape(self):
        """None for a size that differs between calls."""
        return [
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)
        ]

    @property
    def peak(self):
        return max(float(np.abs(x.astype(float)).max(initial=0)) for x in self.values)

    def port(self, shape=None):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element, shape or [None] * self.rank)


def data(rng, dtype, shape):
    """Floats are sixteenths, whose sums and products do not round."""
    dtype, numbers = np.dtype(dtype), np.random.default_rng(rng.getrandbits(32))
    if dtype.kind == "f":
        return np.asarray(numbers.integers(-32, 33, shape) / 16).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(numbers.random(shape) < 0.5)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize == 1 else (-40, 40)
    return np.asarray(numbers.integers(max(low, np.iinfo(dtype).min), high + 1, shape), dtype)


def model_of(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "fuzz", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


class Grower:
    def __init__(self, seed, moves, sizes):
        """`sizes` are for the axes that moves add, such as a matmul's columns."""
        self.rng, self.moves, self.sizes = random.Random(seed), moves, sizes
        self.nodes, self.tensors, self.inputs = [], [], {}
        self.weights, self.samples = {}, {}
        self.depth, self._numbers = 0, itertools.count()
        self.depends_on_data = False
        pick = self.rng.choice
        self.calls = [
            {"a": pick([2, 3, 5, 16, 19]), "b": pick([4, 7, 17])},
            {"a": 1, "b": pick([1, 11, 34])},
            {"a": pick([0, 3, 4]), "b": pick([0, 2, 9])},
        ]

    def fresh(self):
        return f"t{next(self._numbers)}"

    def _note(self, name, values, error=0, operators=()):
        require(error <= MOST_ERROR)
        self.samples[name] = Sample(name, tuple(values), error, operators)
        return self.samples[name]

    def input(self, dtype, shape):
        shapes = ([call.get(size, size) for size in shape] for call in self.calls)
        sample = self._note(self.fresh(), [data(self.rng, dtype, each) for each in shapes])
        self.inputs[sample] = shape
        return sample

    def constant(self, value, dtype=None):
        array, name = as_array(value) if dtype is None else np.asarray(value, dtype), self.fresh()
        self.weights[name] = numpy_helper.from_array(array, name)
        return self._note(name, [array] * len(self.calls))

    def weight(self, dtype, *shape):
        """Now and then it is fed."""
        require(None not in shape and np.prod(shape) <= MOST_ELEMENTS)
        if self.rng.random() < 0.15:
            return self.input(dtype, list(shape))
        return self.constant(data(self.rng, dtype, shape))

    def add(self, operator, *inputs, outputs=1, exact=False, uses=(), **attributes):
        """`exact` says that the operator rounds nothing for so long as it is given sixteenths."""
        given = [x if x is None or isinstance(x, Sample) else self.constant(x) for x in inputs]
        names = [self.fresh() for _ in range(outputs)]
        node = helper.make_node(operator, [x.name if x else "" for x in given], names, **attributes)
        read = list(dict.fromkeys([*filter(None, given), *uses]))
        results = self._run(node, read)
        self.nodes.append(node)
        pairs = zip(names, zip(*results, strict=True), strict=True)
        operators = tuple(dict.fromkeys([*(op for x in read for op in x.operators), operator]))
        made = [
            self._note(name, xs, _error(operator, read, xs, exact), operators) for name, xs in pairs
        ]
        return made[0] if outputs == 1 else made

    def _run(self, node, read):
        outputs = [*map(helper.make_empty_tensor_value_info, node.output)]
        calls = [{x.name: x.values[n] for x in read} for n in range(len(self.calls))]
        try:
            session = peer(model_of([node], [x.port() for x in read], outputs))
            results = [session.run(None, feeds) for feeds in calls]
        except Exception as error:
            raise UnsuitableError from error
        for values in zip(*results, strict=True):
            require(len({x.ndim for x in values}) == 1)
            require(all(x.size <= MOST_ELEMENTS and max(x.shape, default=0) < 5000 for x in values))
            require(all(x.dtype.kind != "f" or (abs(x) <= LARGEST_FLOAT).all() for x in values))
        return results

    def grow(self, steps):
        """Add so many moves, each on one of the last few tensors."""
        for _ in range(steps):
            moves = (move for _ in range(10) for move in [self.rng.choice(self.moves)] * 3)
            any(map(self._try, moves))
        return self.tensors[-1]

    def make(self, move):
        """Add one move if it suits, or else any."""
        if not any(map(self._try, [move] * 6)):
            self.grow(1)

    def _try(self, move):
        count = len(self.nodes)
        try:
            made = move(self, self.rng.choice(self.tensors[-3:]))
        except UnsuitableError:
            del self.nodes[count:]
            return False
        self.tensors += made if isinstance(made, list) else [made]
        return True

    def subgraph(self, inputs, body):
        """Return the graph of `body(*inputs)`, its results, and the outer tensors that it uses."""
        outer, outside = (self.nodes, self.tensors), set(self.samples) - {x.name for x in inputs}
        self.nodes, self.tensors = [], [*self.tensors]
        self.depth += 1
        try:
            results = [self.add("Identity", x, exact=True) for x in body(*inputs)]
            nodes = self.nodes
        finally:
            self.nodes, self.tensors = outer
            self.depth -= 1
        given = outside | set(self.weights) | {x.name for x in self.inputs}
        uses = [self.samples[name] for name in sorted(names_read(nodes) & given)]
        ports = [[x.port() for x in each] for each in (inputs, results)]
        return helper.make_graph(nodes, self.fresh(), *ports), results, uses

    def stand_in(self, like):
        """Return an input for a subgraph."""
        return self._note(self.fresh(), like.values, like.error)

    def with_error(self, x, error):
        return self._note(x.name, x.values, x.error + error, x.operators)

    def finish(self, outputs):
        """Return the model, and the feeds of each call."""
        used = names_read(self.nodes) | {x.name for x in outputs}
        inputs = [x for x in self.inputs if x.name in used]
        model = model_of(
            self.nodes,
            [x.port(self.inputs[x]) for x in inputs],
            [x.port() for x in outputs],
            [tensor for name, tensor in self.weights.items() if name in used],
        )
        return model, [{x.name: x.values[n] for x in inputs} for n in range(len(self.calls))]


def names_read(nodes):
    inner = (a.g.node for node in nodes for a in node.attribute if a.HasField("g"))
    return {name for node in nodes for name in node.input}.union(*map(names_read, inner))


def _error(operator, read, values, exact):
    dtype = values[0].dtype
    if dtype.kind != "f":
        return 0
    inherited = max((x.error for x in read), default=0)
    floats = [each for x in read if x.dtype.kind == "f" for each in x.values]
    is_small = all(abs(x).max(initial=0) < 8 or dtype != np.float16 for x in values)
    if exact and not inherited and is_small and all((x * 16 % 1 == 0).all() for x in floats):
        return 0
    gain = max([1, *(x.peak for x in read if x.error)]) / max(1, Sample("", values).peak)
    # Every engine computes float16 in float32, and rounds only the result.
    steps = 0 if operator in _VIEWS else 1 if dtype == np.float16 else 4
    return inherited * max(1, gain) * (1 if exact else 1.5) + steps * float(np.finfo(dtype).eps)
