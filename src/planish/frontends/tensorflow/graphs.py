"""Reads a GraphDef's nodes and functions, each only if something needs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.frontends.dataflow.model import Function, Node, Use, needed_nodes
from planish.frontends.limits import MOST_NESTING, TOO_DEEP
from planish.frontends.protobuf import text
from planish.frontends.scheduling import in_order
from planish.frontends.tensorflow.effects import BRANCHES, CALLS, CHECKS, LOOPS, WRITES
from planish.frontends.tensorflow.messages import DamagedError, Message
from planish.frontends.tensorflow.registry import REGISTRY
from planish.frontends.tensorflow.tensors import read_floats, read_shape, read_tensor, type_name

_HINTS = frozenset(
    [
        *("config", "config_proto", "executor_type", "parallel_iterations", "output_shapes"),
        *("use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y", "validate_indices"),
        *("dtype", "element_dtype", "shape_type", "index_type", "message", "N", "use_locking"),
    ]
)
"""Attributes that change no result, or that say what the inputs show anyway."""

_LIST, _STRING, _INT, _FLOAT, _BOOL, _TYPE, _SHAPE, _TENSOR, _FUNCTION = *range(1, 9), 10
_FUNCTION_LIST = 9

_SWITCHES = ("Switch", "RefSwitch")


@dataclass(frozen=True, eq=False)
class NodeDef:
    name: str
    operator: str
    inputs: Sequence[str]
    after: Sequence[str]
    """Its control edges."""
    message: Message

    @property
    def label(self) -> str:
        return self.name

    @property
    def sources(self) -> list[str]:
        """The names of the nodes that it reads or follows."""
        return [*(name.partition(":")[0] for name in self.inputs), *self.after]

    def attribute(self, name: str, default: Any = None) -> Any:
        data = self.message.entries(5).get(name)
        return default if data is None else _attribute(name, Message(data))


def _node_def(message: Message) -> NodeDef:
    edges = message.strings(3)
    inputs = [name for name in edges if not name.startswith("^")]
    after = [name[1:] for name in edges if name.startswith("^")]
    return NodeDef(message.string(1), message.string(2), inputs, after, message)


def _attribute(name: str, value: Message) -> Any:
    if _LIST in value:
        return _values(value.message(_LIST), _FUNCTION_LIST)
    for single in _values(value, _FUNCTION):
        return single
    raise ModelError(f"attribute {name!r} has no value of a kind that is supported")


def _values(value: Message, functions: int) -> list[Any]:
    """A list and a single value number their fields alike, but for that of functions."""
    return [
        *value.strings(_STRING),
        *value.ints(_INT),
        *read_floats(value, _FLOAT).tolist(),
        *map(bool, value.ints(_BOOL)),
        *map(type_name, value.ints(_TYPE)),
        *map(read_shape, value.messages(_SHAPE)),
        *map(read_tensor, value.messages(_TENSOR)),
        *(function.string(1) for function in value.messages(functions)),
    ]


class Body:
    """The nodes of the graph, or of one function."""

    def __init__(
        self,
        nodes: Sequence[Message],
        library: FunctionLibrary,
        parameters: Sequence[str] = (),
        results: Sequence[str] = (),
    ) -> None:
        self.library, self.parameters, self.results = library, parameters, results
        self.nodes: dict[str, NodeDef] = {}
        for node in map(_node_def, nodes):
            if not node.name or not node.operator:
                raise DamagedError("a node has no name or no operator")
            if self.nodes.setdefault(node.name, node) is not node:
                raise ModelError(f"two nodes are named {node.name!r}")
        self._switches = {name for name, node in self.nodes.items() if node.operator in _SWITCHES}

    def find(self, name: str) -> NodeDef:
        if name not in self.nodes:
            raise ModelError(f"{name!r} is used, but nothing defines it")
        return self.nodes[name]

    def use(self, reference: str) -> Use:
        """Read "node", "node:number" or, in a function, "node:output:number"."""
        name, *place = reference.split(":")
        number = place.pop() if place and place[-1].isascii() and place[-1].isdigit() else "0"
        outputs = REGISTRY.output_names.get(self.find(name).operator, ()) if place else ()
        if len(place) > 1 or len(number) > 9 or (outputs and place[0] not in outputs):
            raise ModelError(f"{reference!r} is not the name of a tensor")
        return Use(name, int(number) + (outputs.index(place[0]) if outputs else 0))

    def schedule(
        self,
        results: Sequence[Use],
        given: Collection[str],
        define: Callable[[str], Node],
        every_effect: bool = False,
    ) -> list[Node]:
        """Return the nodes that the results need, and the checks and writes that run with them.

        In a graph those are the ones that control edges lead to; in a function, all. Their order
        respects the control edges.
        """

        def earlier(name: str) -> list[str]:
            if name in given or self.find(name).operator == "NextIteration":
                return []
            return [x for x in self.nodes[name].sources if x in self.nodes and x not in given]

        roots = list(self.nodes) if every_effect else [use.label for use in results]
        run = reachable(roots, earlier).difference(given)
        nodes = [node for node in self.nodes.values() if node.name in run]
        effects = [Use(node.name) for node in nodes if self.library.has_effect(node)]
        needed = needed_nodes([*results, *effects], given, define)
        if not effects:
            return needed
        needs = {node: [*map(self.find, earlier(node.name))] for node in nodes}
        place = {node.name: number for number, node in enumerate(in_order(nodes, needs))}
        return sorted(needed, key=lambda node: place[node.label])

    def node(self, name: str) -> Node:
        node = self.find(name)
        inputs, guards = [*map(self.use, node.inputs)], self._guards(node)
        if node.operator == "NextIteration":
            raise ModelError(
                f"node {name!r} (NextIteration): a loop that is not a While is not supported; "
                "freeze the graph with lower_control_flow=False"
            )
        if node.operator in self.library.definitions:
            return Node(
                name, "PartitionedCall", inputs, {"f": node.operator}, [node.operator], guards
            )
        if node.operator not in REGISTRY.decoders:
            return Node(name, node.operator, inputs)
        try:
            if node.operator == "Assert" and inputs:
                return self._assertion(node)
            return Node(name, node.operator, inputs, *_attributes_and_calls(node), guards)
        except ModelError as error:
            raise type(error)(f"node {name!r} ({node.operator}): {error}") from None

    def _guards(self, node: NodeDef) -> list[Use]:
        """Return the control edges that put a node on one side of a Switch."""

        def is_pivot(other: NodeDef) -> bool:
            return other.operator == "Identity" and not self._switches.isdisjoint(other.sources[:1])

        def passed_on(name: str) -> Sequence[str]:
            return self.nodes[name].after if self.find(name).operator == "NoOp" else ()

        earlier = reachable(node.after, passed_on) if self._switches else ()
        return [Use(name) for name in sorted(earlier) if is_pivot(self.nodes[name])]

    def _assertion(self, node: NodeDef) -> Node:
        """Read an Assert, keeping only the constant text of its message.

        TensorFlow puts an Assert on the branch on which its own condition is false. That Switch is
        left out, as its condition may be any data.
        """
        condition, guards = self.use(node.inputs[0]), self._guards(node)
        origin = self.origin(node.inputs[0])
        if origin.label in self._switches and origin.output == 0:
            switch = self.nodes[origin.label]
            if len(switch.inputs) == 2 and self.origin(switch.inputs[0]) == self._flag(switch):
                pivots = ((x, self.find(self.nodes[x.label].sources[0])) for x in guards)
                guards = [x for x, other in pivots if self._flag(other) != self._flag(switch)]
                condition, guards = self.use(switch.inputs[0]), guards + self._guards(switch)
        data = filter(None, (self.nodes.get(self.origin(name).label) for name in node.inputs[1:]))
        texts = (x for x in data if x.operator == "Const" and x.attribute("dtype") == "string")
        message = " ".join(str(word) for x in texts for word in np.ravel(x.attribute("value"))[:1])
        return Node(node.name, "Assert", [condition], {"message": message.strip()}, guards=guards)

    def _flag(self, switch: NodeDef) -> Use | None:
        return self.origin(switch.inputs[1]) if len(switch.inputs) == 2 else None

    def origin(self, reference: str) -> Use:
        """Follow a tensor back through the nodes that only pass it on."""
        use = self.use(reference)
        for _ in self.nodes:
            node = self.nodes.get(use.label)
            if node is None or node.operator not in ("Identity", "Squeeze") or not node.inputs:
                break
            use = self.use(node.inputs[0])
        return use


def _attributes_and_calls(node: NodeDef) -> tuple[dict[str, Any], list[str]]:
    attributes, calls = {}, []
    for name, data in node.message.entries(5).items():
        is_type = name[:1].isupper()
        is_hint = is_type or name.startswith("_") or name in _HINTS
        if REGISTRY.takes(node.operator, name) or not is_hint:
            value = Message(data)
            attributes[name] = _attribute(name, value)
            calls += _functions_in(value)
    return attributes, calls


def _functions_in(value: Message) -> list[str]:
    functions = value.messages(_FUNCTION) + value.message(_LIST).messages(_FUNCTION_LIST)
    return [function.string(1) for function in functions]


class FunctionLibrary:
    def __init__(self, message: Message) -> None:
        self.definitions = {each.message(1).string(1): each for each in message.messages(1)}
        self._bodies: dict[str, Body] = {}
        self._has_effect: dict[str, bool] = {}

    def has_effect(self, node: NodeDef, depth: int = 0) -> bool:
        """Whether it checks something or writes to a variable, or calls a function that does."""
        if node.operator in self.definitions:
            names = [node.operator]
        elif node.operator in (*CALLS, *BRANCHES, *LOOPS):
            names = [
                x for data in node.message.entries(5).values() for x in _functions_in(Message(data))
            ]
        else:
            return node.operator in CHECKS or node.operator.startswith(WRITES)
        if depth > MOST_NESTING:
            raise ModelError(TOO_DEEP)
        for name in set(names) - self._has_effect.keys():
            self._has_effect[name] = False  # For a function that calls itself.
            inner = self.body(name).nodes.values()
            self._has_effect[name] = any(self.has_effect(each, depth + 1) for each in inner)
        return any(self._has_effect[name] for name in names)

    def body(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = self._read_body(name)
        return self._bodies[name]

    def _read_body(self, name: str) -> Body:
        if name not in self.definitions:
            raise ModelError(f"function {name!r} is called, but nothing defines it")
        definition = self.definitions[name]
        signature, returned = definition.message(1), definition.entries(4)
        parameters, outputs = ([each.string(1) for each in signature.messages(n)] for n in (2, 3))
        if not returned.keys() >= set(outputs):
            raise DamagedError(f"function {name!r} does not return all its outputs")
        results = [text(bytes(returned[output])) for output in outputs]
        return Body(definition.messages(3), self, parameters, results)

    def called_by(self, nodes: Sequence[Node]) -> Mapping[str, Function]:
        """Return the functions that these nodes call, and those that the functions call."""
        functions: dict[str, Function] = {}
        pending = [name for node in nodes for name in node.calls]
        while pending:
            if (name := pending.pop()) not in functions:
                body = self.body(name)
                results = [*map(body.use, body.results)]
                inner = body.schedule(results, body.parameters, body.node, every_effect=True)
                functions[name] = Function(body.parameters, inner, results)
                pending += [name for node in inner for name in node.calls]
        return functions


def read_graph(graph: Message) -> Body:
    if 1 not in graph:
        raise DamagedError("it has no nodes")
    return Body(graph.messages(1), FunctionLibrary(graph.message(2)))


def reachable(roots: Sequence[str], neighbours: Callable[[str], Sequence[str]]) -> set[str]:
    found, pending = set(roots), list(roots)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
