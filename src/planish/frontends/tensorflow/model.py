"""Reads a frozen graph or a SavedModel into the inputs, outputs and nodes of one computation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from planish.errors import InputError, ModelError
from planish.executable.signature import Port
from planish.frontends.dataflow.model import Function, Model, Node, Use
from planish.frontends.dataflow.source import check_support
from planish.frontends.files import Files
from planish.frontends.formats import SAVED_MODEL, SAVED_MODEL_START, saved_model_in
from planish.frontends.limits import check_part_count, check_size
from planish.frontends.tensorflow.checkpoints import Checkpoint, restored_keys
from planish.frontends.tensorflow.effects import VARIABLES, WRITES
from planish.frontends.tensorflow.graphs import Body, NodeDef, reachable, read_graph
from planish.frontends.tensorflow.messages import DamagedError, Message
from planish.frontends.tensorflow.registry import REGISTRY
from planish.frontends.tensorflow.state import with_variables
from planish.frontends.tensorflow.tensors import dtype_named, read_shape, type_name
from planish.ir.dtypes import Array

_EFFECTS = ("Save", "Restore", "MergeV2Checkpoints", *WRITES)
"""How the names of operators that save, restore or train begin."""
_NO_RESULTS = ("NoOp", "Assert", "PrintV2", "Placeholder", "Summary", "SummaryV2")
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_FIRST_WITH_SCALAR_SHAPES = 22
"""In graphs of earlier versions, a placeholder's empty shape means that it may have any."""


@dataclass(frozen=True)
class _Signature:
    inputs: Mapping[str, Message] = field(default_factory=dict)
    outputs: Mapping[str, Message] = field(default_factory=dict)


def load(path: Path, outputs: Sequence[str] | None, files: Files) -> Model:
    if path.is_dir():
        path = saved_model_in(path) or path / SAVED_MODEL
    data = files.read(path, "model file")
    try:
        if bytes(data[:2]) == SAVED_MODEL_START:
            return _saved_model(
                Message(data), outputs, Checkpoint(path.parent / "variables", files)
            )
        return _frozen_graph(Message(data), outputs)
    except DamagedError as error:
        raise ModelError(
            f"the model file {str(path)!r} is truncated or damaged, or is neither a binary "
            f"GraphDef nor a {SAVED_MODEL}: {error}"
        ) from None


def _frozen_graph(graph: Message, outputs: Sequence[str] | None) -> Model:
    def refuse(name: str) -> Array:
        raise ModelError(f"the graph is not frozen: the variable {name!r} has no value")

    return _Reader(graph, read_graph(graph), _Signature(), refuse).model(outputs)


def _saved_model(saved: Message, outputs: Sequence[str] | None, checkpoint: Checkpoint) -> Model:
    metas = saved.messages(2)
    serving = [meta for meta in metas if meta.message(1).strings(4) == ["serve"]] or metas
    if not serving:
        raise DamagedError("it has no graph")
    if len(serving) > 1:
        tags = [meta.message(1).strings(4) for meta in metas]
        raise ModelError(f"the SavedModel has no one graph tagged 'serve'; its tags are {tags}")
    [meta] = serving
    graph, restorer = meta.message(2), meta.message(3).string(3)
    body = read_graph(graph)
    keys = cache(lambda: restored_keys(body, restorer) if restorer else {})
    initialised = _set_on_loading(meta, body)

    def value(name: str) -> Array:
        if name in initialised:
            raise ModelError(f"the variable {name!r} is set by the init op, which is not supported")
        if name not in keys():
            raise ModelError(f"the variable {name!r} is not saved, or is saved in partitions")
        return checkpoint.read(keys()[name])

    return _Reader(graph, body, _signature(meta, outputs), value).model(outputs)


def _set_on_loading(meta: Message, body: Body) -> set[str]:
    """Return the variables that the init op may write, after they have been restored."""
    signature = Message(meta.entries(5).get(_INIT_SIGNATURE, memoryview(b"")))
    roots = [Message(info).string(1) for info in signature.entries(2).values()]
    for key, collection in meta.entries(4).items():
        roots += Message(collection).message(1).strings(1) if key in _INIT_COLLECTIONS else []
    run = reachable([body.use(x).label for x in roots], lambda name: body.find(name).sources)
    writers = filter(body.library.has_effect, map(body.find, run))
    return {body.origin(name).label for node in writers for name in node.inputs}


def _signature(meta: Message, outputs: Sequence[str] | None) -> _Signature:
    offered = {name: each for name, each in meta.entries(5).items() if not name.startswith("__")}
    names = ["serving_default"] if "serving_default" in offered else sorted(offered)
    if len(names) == 1:
        signature = Message(offered[names[0]])
        ports = (sorted(signature.entries(number).items()) for number in (1, 2))
        return _Signature(*({key: Message(info) for key, info in each} for each in ports))
    if outputs is None:
        raise ModelError(
            f"the SavedModel has no signature named 'serving_default', but {names}; "
            "name the tensors that you want in `outputs`"
        )
    return _Signature()


@dataclass(frozen=True)
class _Reader:
    graph: Message
    body: Body
    signature: _Signature
    variable: Callable[[str], Array]

    def model(self, wanted: Sequence[str] | None) -> Model:
        names = wanted or list(self.signature.outputs) or _final_tensors(self.body)
        if not names:
            raise ModelError("the model has no outputs")
        results = [*map(self._output, names)]
        signed = {self._fed_node(key): key for key in self.signature.inputs}
        placeholders = self._named("Placeholder")
        nodes = self.body.schedule(results, {*signed, *placeholders}, self._node)
        used = {use.label for uses in (results, *(node.uses for node in nodes)) for use in uses}
        inputs = {
            label: _port(key, type_name(info.integer(2)), read_shape(info.message(3)))
            for label, key in signed.items()
            if (label in used or wanted is None) and (info := self.signature.inputs[key])
        }
        inputs |= {
            name: self._placeholder(name) for name in placeholders if name in used - {*signed}
        }
        optional = [name for name in self._named("PlaceholderWithDefault") if name not in signed]
        overridable = {name: self._placeholder(name) for name in optional if name in used}
        main = Function([*inputs, *overridable], nodes, results)
        functions = self.body.library.called_by(nodes)
        model = Model([*inputs.values()], [*overridable.values()], names, main, functions)
        every_node = (node for each in (main, *functions.values()) for node in each.nodes)
        if not any(node.operator.startswith(WRITES) for node in every_node):
            return model
        check_support(model, REGISTRY)  # It bounds the calls that the analysis follows.
        variables = {x.label for x in nodes if self.body.nodes[x.label].operator in VARIABLES}
        return with_variables(model, variables)

    def _named(self, operator: str) -> list[str]:
        return [name for name, node in self.body.nodes.items() if node.operator == operator]

    def _node(self, name: str) -> Node:
        if self.body.find(name).operator in VARIABLES:
            return Node(name, "Const", attributes={"value": self.variable(name)})
        return self.body.node(name)

    def _output(self, name: str) -> Use:
        if name in self.signature.outputs:
            return self._tensor(name, self.signature.outputs[name])
        if name.partition(":")[0] not in self.body.nodes:
            own = list(self.signature.outputs) or _final_tensors(self.body)
            raise InputError(f"the model has no tensor named {name!r}; its outputs are {own}")
        return self.body.use(name)

    def _fed_node(self, key: str) -> str:
        label, output = self._tensor(key, self.signature.inputs[key])
        if output:
            raise ModelError(
                f"input {key!r} feeds output {output} of a node, which is not supported"
            )
        return label

    def _tensor(self, key: str, info: Message) -> Use:
        if not info.string(1):
            raise ModelError(f"{key!r} is a sparse or composite tensor, which is not supported")
        return self.body.use(info.string(1))

    def _placeholder(self, name: str) -> Port:
        node = self.body.nodes[name]
        dtype, shape = node.attribute("dtype"), node.attribute("shape")
        sizes = [] if shape is None else shape
        if not isinstance(sizes, list) or not all(isinstance(size, int) for size in sizes):
            raise DamagedError(f"the shape of {name!r} is not a shape")
        is_old = self.graph.message(4).integer(1) < _FIRST_WITH_SCALAR_SHAPES
        return _port(name, str(dtype), None if is_old and not shape else shape)


def _port(name: str, dtype: str, shape: Sequence[int] | None) -> Port:
    sizes = None if shape is None else tuple(size if size >= 0 else None for size in shape)
    try:
        check_size(sizes or ())
        return Port(name, dtype_named(dtype).numpy, sizes, _alias=f"{name}:0")
    except ModelError as error:
        raise ModelError(f"input {name!r}: {error}") from None


def _final_tensors(body: Body) -> list[str]:
    """Return what nothing uses, but for what only saves, trains, checks or reports."""
    users: dict[str, list[str]] = defaultdict(list)
    for node in body.nodes.values():
        for source in node.sources:
            users[source].append(node.name)

    def downstream(*prefixes: str) -> set[str]:
        roots = [name for name, node in body.nodes.items() if node.operator.startswith(prefixes)]
        return reachable(roots, users.__getitem__)

    tainted, fed = downstream(*_EFFECTS), downstream("Placeholder")
    final = [
        node
        for name, node in body.nodes.items()
        if not (users[name] or name in tainted or node.operator.endswith(_NO_RESULTS))
    ]
    final = [node for node in final if node.name in fed] or final
    return [
        node.name + f":{number}" * bool(number)
        for node in final
        for number in range(_output_count(node))
    ]


def _output_count(node: NodeDef) -> int:
    if re.search("FusedBatchNorm|Merge|CrossEntropy", node.operator):
        return 1  # The rest are by-products.
    listed = "T" if node.operator in ("IdentityN", "While", "StatelessWhile") else "Tout"
    if isinstance(types := node.attribute(listed), list):
        return len(types)
    count = node.attribute("num" if node.operator == "Unpack" else "num_split")
    if isinstance(count, int):
        check_part_count(count)
        return count
    return len(REGISTRY.output_names.get(node.operator, [""]))
