"""Builder, which collects a graph's nodes and guards, and Tensor, a value in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.executable.guards import Guards, NeedsExampleError, TrialExample
from planish.ir import dims, expr, row_major
from planish.ir.control import HostCall
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.dtypes import FLOAT8, Array, DType
from planish.ir.evaluator import Evaluator
from planish.ir.expr import FALSE, TRUE, Const, Expr, Load, Operand, Value
from planish.ir.forms import Form, boxed
from planish.ir.graph import Compute, Graph, Map, Node, ReadSizes, Requirement
from planish.ir.reductions import Reduce, Reduction
from planish.ir.requirements import holds
from planish.ir.terms import Term, Visit, rewrite, substitute, variables_of
from planish.ops.size_arithmetic import as_size, is_unwieldy, simplified

MOST_KNOWN_ELEMENTS = 32
"""Tensors up to this size carry their elements as expressions, so shape arithmetic vanishes."""

_MOST_TRACED_STEPS = 16
_MOST_READ_SIZES = 1 << 14
_CODE_TYPES = (DType.int8, DType.uint8, *FLOAT8)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value, and the builder that it belongs to. Indexing it gives an expression."""

    graph: Builder
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.value.shape)

    @property
    def size(self) -> Dim:
        return self.value.size

    @property
    def elements(self) -> tuple[Expr, ...] | None:
        """The elements in row-major order, if they are few and depend on sizes alone."""
        return self.graph.known.get(self.value)

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Expr:
        """Load an element; the index must be in range."""
        element = expr.load(self.value, index if isinstance(index, Sequence) else (index,))
        return self.graph.fold(element) if self.elements else element

    def __iter__(self) -> Iterator[Expr]:
        raise TypeError("a tensor is not iterable")

    def padded(self, index: Sequence[Dim], fill: Operand = 0) -> Expr:
        """Load an element, or give `fill` if the index is out of range."""
        return expr.branch(expr.in_range(index, self.shape), self[index], fill)


class Builder:
    """Collects nodes, and the guards under which they are equivalent to the model.

    `example` is the inputs of the call that this graph is for, if there has been one.
    """

    def __init__(self, example: Mapping[str, Any] | None = None) -> None:
        self.origin = ""
        """The name of the model's node that is being built."""
        self.known: dict[Value, tuple[Expr, ...]] = {}
        self.broadcasts: dict[Dim, frozenset[Dim]] = {}
        """For a size that is broadcast at run time, the sizes that it is made of."""
        self.guards = example.guards if isinstance(example, TrialExample) else Guards()
        self.symbols: list[Symbol] = []
        """Those that nodes bind, in the order in which they were made."""
        self.trips: tuple[Symbol, ...] = ()
        """The index of each loop around the nodes that are being built."""
        self.has_guessed_branch = False
        self.vocabularies: dict[Value, tuple[Tensor, Tensor]] = {}
        """For a tensor of strings, the table that it is looked up in, and where that has each."""
        self._example = example
        self._example_sizes: dict[Symbol, int] = {}
        self._input_symbols: set[Symbol] = set()
        self._inputs: list[Value] = []
        self._constants: dict[Value, Array] = {}
        self._nodes: list[Node] = []
        self._requirements: dict[Expr, Requirement] = {}
        self._producers: dict[Value, Node] = {}
        self._readers: dict[Symbol, ReadSizes] = {}

    # Sources

    def input(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        value = Value(dtype, tuple(shape), name)
        self._inputs.append(value)
        self._input_symbols |= variables_of(*shape)
        if self._example is not None:
            pairs = zip(shape, self._example[name].shape, strict=True)
            self._example_sizes |= {dim: size for dim, size in pairs if isinstance(dim, Symbol)}
        return Tensor(self, value)

    def boxed_input(self, name: str, form: Form) -> Tensor:
        self._inputs.append(boxed(form, name))
        return Tensor(self, self._inputs[-1])

    def weight(self, array: Array, name: str = "") -> Tensor:
        """Add a constant whose elements never become part of the code."""
        value = Value(DType.of(array.dtype), array.shape, name)
        self._constants[value] = array
        return Tensor(self, value)

    def constant(self, data: Any, dtype: DType | None = None, name: str = "") -> Tensor:
        """Add a constant; a small one may become literals."""
        tensor = self.weight(np.asarray(data, dtype.numpy if dtype else None), name)
        array = self._constants[tensor.value]
        if array.size <= MOST_KNOWN_ELEMENTS and tensor.dtype is not DType.string:
            self.known[tensor.value] = tuple(expr.const(x, tensor.dtype) for x in array.flat)
        elif array.ndim == 1 and tensor.dtype in _CODE_TYPES and not np.ptp(array.view(np.uint8)):
            # Symmetric quantisation still spells out a zero point for each channel.
            return self.map(array.shape, tensor.dtype, lambda _: expr.const(array[0], tensor.dtype))
        return tensor

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.value in self._constants

    def extend(self, table: Tensor, array: Array) -> None:
        """Give a constant vector more elements. Only host calls may read it."""
        self._constants[table.value], table.value.shape = array, array.shape

    def symbol(self, *, signed: bool = False) -> Symbol:
        """Return a new size, for a node to bind at run time."""
        self.symbols.append(Symbol(f"#{len(self.symbols)}", signed))
        return self.symbols[-1]

    def value_of(self, form: Form) -> Value:
        """Return a new value, with a new symbol for each size that varies."""
        if form.containers or len(form.shapes) > 1:
            return boxed(form)
        # No run gets an item out of an empty container, so any rank will do for that.
        [shape] = form.shapes or [(None,)]
        return Value(form.dtype, tuple(self.symbol() if size is None else size for size in shape))

    # Nodes

    def emit(self, node: Node) -> list[Tensor]:
        node = replace(node, origins=(self.origin,) if self.origin else ())
        self._nodes.append(node)
        self._producers |= dict.fromkeys(node.outputs, node)
        return [Tensor(self, value) for value in node.outputs]

    def call(
        self,
        function: str,
        arguments: Sequence[Tensor | Dim],
        *forms: Form,
        **attributes: int | str,
    ) -> list[Tensor]:
        """Call a function of `ir.host`, whose results have these forms."""
        given = tuple(x.value if isinstance(x, Tensor) else x for x in arguments)
        return self.emit(HostCall(tuple(map(self.value_of, forms)), function, given, attributes))

    def map(self, shape: Sequence[Dim], dtype: DType, element: Callable[..., Operand]) -> Tensor:
        """Make the tensor whose element at each index is `element(*index)`."""
        if dtype is DType.string:
            raise ModelError("this operator does not take strings")
        output = Value(dtype, tuple(shape))
        body = expr.as_expr(element(*dims.axes(shape)), dtype)
        if body.dtype is not dtype.compute:
            raise TypeError(f"a {body.dtype} expression for a {dtype} tensor")
        node = Map(output, body)
        if (elements := self._elements(node)) is not None:
            self.known[output] = elements
            if len(set(elements)) == 1:
                node = Map(output, elements[0])
        return self.emit(node)[0]

    def fold(self, x: Expr) -> Expr:
        """Replace the loads of known elements."""

        def known_element(term: Term, visit: Visit) -> Any:
            if isinstance(term, Load) and (elements := self.known.get(term.value)):
                at = row_major.flatten([visit(i) for i in term.index], term.value.shape)
                if isinstance(at, int) or len(set(elements)) == 1:
                    element = elements[at % len(elements) if isinstance(at, int) else 0]
                    return expr.select(visit(term.mask), element, 0)
            if isinstance(term, Reduce) and isinstance(term.extent, int):
                return visit(_unrolled(term)) if self._is_small_and_known(term) else None
            return None if term.reads_memory else term

        return rewrite(x, known_element)

    def _is_small_and_known(self, term: Reduce) -> bool:
        loads_known = all(load.value in self.known for load in expr.loads_in(term))
        return loads_known and dims.estimate(term.extent) <= MOST_KNOWN_ELEMENTS

    def _elements(self, node: Map) -> tuple[Expr, ...] | None:
        shape, dtype = node.output.shape, node.output.dtype
        static = [size for size in shape if isinstance(size, int)]
        if len(static) < len(shape) or dims.estimate(node.output.size) > MOST_KNOWN_ELEMENTS:
            return None
        if any(value not in self.known for value in node.inputs):
            return None
        elements = []
        for index in np.ndindex(*static):
            element = self.fold(node.inlined(Load(node.output, index, TRUE)))
            if element.reads_memory or isinstance(element, Reduction) or is_unwieldy(element):
                return None
            elements.append(simplified(expr.cast(element, dtype), self.presume_nonnegative))
        return tuple(elements)

    @contextmanager
    def nested(self, *trip: Symbol) -> Iterator[None]:
        """Collect the nodes of an inner graph; call `finish` before leaving."""
        outer = self._nodes, self._requirements, self.trips, self.vocabularies
        self.vocabularies = dict(self.vocabularies)
        self._nodes, self._requirements, self.trips = [], {}, (*self.trips, *trip)
        try:
            yield
        finally:
            self._nodes, self._requirements, self.trips, self.vocabularies = outer

    def finish(self, outputs: Sequence[Tensor], inputs: Sequence[Value] | None = None) -> Graph:
        """Return the graph: the model's, or with `inputs` a nested one."""
        return Graph(
            tuple(self._inputs if inputs is None else inputs),
            tuple(self._nodes),
            tuple(tensor.value for tensor in outputs),
            self._constants if inputs is None else {},
            tuple(self._requirements.values()),
        ).pruned()

    # Facts that are known only at run time

    def require(self, condition: Expr, message: str, *shown: Dim | Shape) -> None:
        """Make it an error if a condition on sizes fails. `message` has a {} for each shown."""
        if condition is FALSE:
            raise ModelError(Requirement(condition, message, shown).explain())
        if condition is not TRUE and condition not in self._requirements:
            place = f"node {self.origin!r}: ".replace("{", "{{").replace("}", "}}")
            requirement = Requirement(condition, place * bool(self.origin) + message, shown)
            self._requirements[condition] = requirement
            if isinstance(self._example, TrialExample):
                self._example.required[condition] = len(self.guards.conditions)

    def decide(self, condition: Expr, *, likely: bool) -> bool | None:
        """Settle a condition on sizes; a call for which it is otherwise gets another graph.

        Returns None if it depends on data, for then nothing can be assumed.
        """
        if isinstance(condition, Const):
            return bool(condition.value)
        if not condition.variables <= self._input_symbols:
            return None
        conditions = self.guards.conditions
        if condition not in conditions:
            guess = likely if self._example is None else holds(condition, self._example_sizes)
            conditions[condition] = guess
        return conditions[condition]

    def static(self, dim: Dim) -> int:
        """Return a size as a number; a call with another gets another graph."""
        if isinstance(dim, int):
            return dim
        if read := dim.variables - self._input_symbols:
            return self.static(substitute(dim, {size: self._fed_size(size) for size in read}))
        if self._example is None:
            raise NeedsExampleError
        size = dims.evaluate(dim, self._example_sizes)
        self.guards.conditions[expr.equal(dim, size)] = True
        return size

    def _fed_size(self, symbol: Symbol) -> int:
        """Settle a size that is read at run time, if it comes from a few numbers that are fed."""
        node = self._readers.get(symbol)
        needed = self._needs(node.source) if node else set()
        fed = [value for value in self._inputs if value in needed]
        if node is None or any(dims.estimate(x.size) > MOST_KNOWN_ELEMENTS for x in fed):
            raise ModelError("a size that decides the graph's structure depends on data")
        return self.ints(Tensor(self, node.source))[node.symbols.index(symbol)]

    def presume_at_most(self, a: Dim, b: Dim) -> bool:
        """Tell whether a <= b is proved, assuming if need be that no input is empty."""
        if dims.at_most(a, b):
            return True
        nonempty = {size: size + 1 for size in variables_of(a, b) & self._input_symbols}
        return dims.is_nonnegative(substitute(b - a, nonempty)) and self.presume_nonnegative(b - a)

    def presume_nonnegative(self, dim: Dim) -> bool:
        """Assume that a dim is not negative, under a guard."""
        return bool(self.decide(expr.at_most(0, dim), likely=True))

    def clamp_size(self, dim: Dim) -> Dim:
        """Return `max(dim, 0)` in a canonical form."""
        return dim if self.presume_at_most(0, dim) else dims.maximum(dim, 0)

    def known_sizes(self, tensor: Tensor) -> list[Dim] | None:
        """Return the elements of an integer tensor as dims, if they need not be read."""
        if not tensor.dtype.is_integer:
            raise ModelError(f"sizes and indices must be integers, not {tensor.dtype}")
        known = [size for x in tensor.elements or () if (size := as_size(x)) is not None]
        return known if len(known) == tensor.size else None

    def sizes(self, tensor: Tensor, *, signed: bool = True) -> list[Dim]:
        """Return the elements of an integer tensor as dims, reading them at run time if need be."""
        if (known := self.known_sizes(tensor)) is not None:
            return known
        count = self.static(tensor.size)
        if count > _MOST_READ_SIZES:
            raise ModelError(f"a list of {count:,} sizes is past the limit of {_MOST_READ_SIZES:,}")
        source = self.map(tensor.shape, DType.int64, lambda *i: expr.cast(tensor[i], DType.int64))
        symbols = [self.symbol(signed=signed) for _ in range(count)]
        node = ReadSizes(source.value, tuple(symbols))
        self._readers |= dict.fromkeys(symbols, node)
        self.emit(node)
        flat = (row_major.unflatten(position, tensor.shape) for position in range(count))
        traced = (as_size(self._traced(tensor[index])) for index in flat)
        return [new if old is None else old for old, new in zip(traced, symbols, strict=True)]

    def _traced(self, element: Expr) -> Expr:
        """Inline a few of an element's producers: it may be known even if its tensor is not."""
        steps = iter(range(_MOST_TRACED_STEPS))

        def inlined(term: Term, visit: Visit) -> Any:
            node = self._producers.get(term.value) if isinstance(term, Load) else None
            if isinstance(term, Load) and isinstance(node, Map) and next(steps, None) is not None:
                return expr.cast(visit(self.fold(node.inlined(term))), term.value.dtype)
            return None if term.reads_memory and not isinstance(term, Reduction) else term

        return rewrite(element, inlined)

    def array(self, tensor: Tensor) -> Array:
        """Return the value of a tensor that decides structure, such as a list of axes.

        If it comes from inputs, a call that feeds other values gets another graph.
        """
        if tensor.value in self._constants:
            self.guards.weights |= {tensor.value.name}
            return self._constants[tensor.value]
        elements = tensor.elements
        if elements is not None and all(isinstance(x, Const) for x in elements):
            values = [x.value for x in elements if isinstance(x, Const)]
            return np.array(values, tensor.dtype.numpy).reshape([*map(self.static, tensor.shape)])
        evaluator = Evaluator(dict(self._constants), {})
        for node in self._ancestors(tensor.value, evaluator):
            for symbol in variables_of(*node.terms, *node.output.shape):
                if isinstance(symbol, Symbol):
                    evaluator.sizes[symbol] = self.static(symbol)
            evaluator.execute(node)
        result: Array = evaluator.tensors[tensor.value]
        return result

    def ints(self, tensor: Tensor) -> list[int]:
        return [int(x) for x in self.array(tensor).flat]

    def _needs(self, value: Value) -> set[Value]:
        """Return a value, and all that kernels compute it from."""
        needed, pending = {value}, [value]
        while pending:
            node = self._producers.get(pending.pop())
            if isinstance(node, Compute):
                pending += set(node.inputs) - needed
                needed.update(node.inputs)
        return needed

    def _ancestors(self, value: Value, evaluator: Evaluator) -> list[Compute]:
        """Return the nodes that `value` needs, in order, and give `evaluator` their inputs."""
        needed = self._needs(value)
        for source in needed:
            if source in self._inputs:
                evaluator.bind([source], [self._fed(source)])
            elif source in self._constants:
                self.guards.weights |= {source.name}
            elif not isinstance(self._producers.get(source), Compute):
                raise ModelError("a value that decides the graph's structure depends on data")
        nodes = (node for value, node in self._producers.items() if value in needed)
        return [node for node in nodes if isinstance(node, Compute)]

    def _fed(self, value: Value) -> Array:
        if self._example is None:
            raise NeedsExampleError
        return self.guards.assume_fed(value.name, self._example[value.name])


def _unrolled(term: Reduce) -> Expr:
    extents = [dims.estimate(index.extent) for index in term.over]
    first, *rest = (
        substitute(term.body, dict(zip(term.over, index, strict=True)))
        for index in np.ndindex(*extents)
    )
    for element in rest:
        first = expr.apply(term.op, first, element)
    return first
