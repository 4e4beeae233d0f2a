"""Reads a symbol and its parameters into the inputs, outputs and nodes of one computation."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from planish.errors import InputError, ModelError
from planish.executable.signature import Port
from planish.frontends.dataflow.model import Function, Model, Node, Use, needed_nodes
from planish.frontends.files import Files
from planish.frontends.mxnet.parameters import locate, read_parameters
from planish.frontends.mxnet.registry import DTYPES, REGISTRY
from planish.frontends.mxnet.symbols import VARIABLE, output_name, read_symbol
from planish.ir.dtypes import Array, DType
from planish.ops.checks import choice

_PARAMETER = re.compile(r".*_(weight|bias|gamma|beta|(moving|running)_(mean|var))")
_TYPED_BY_WEIGHT = ("Convolution", "Deconvolution", "FullyConnected")


def load(path: Path, outputs: Sequence[str] | None, files: Files) -> Model:
    symbol, parameters = locate(path)
    data = files.read(symbol, "symbol file")
    try:
        nodes, heads = read_symbol(data)
    except ModelError as error:
        raise ModelError(f"cannot read the symbol file {str(symbol)!r}: {error}") from None
    weights = read_parameters(parameters, files) if parameters else {}
    own = {output_name(nodes[use.label], use.output): use for use in heads}
    results = own if outputs is None else {name: _named(name, nodes, own) for name in outputs}
    if not results:
        raise ModelError("the model has no outputs")

    def define(label: str) -> Node:
        if label in weights and (label not in nodes or nodes[label].operator == VARIABLE):
            return Node(label, VARIABLE, attributes={"value": weights[label]})
        if label not in nodes or (
            nodes[label].operator == VARIABLE and _PARAMETER.fullmatch(label)
        ):
            place = repr(str(parameters)) if parameters else "a file named like NAME-0000.params"
            raise ModelError(f"the parameter {label!r} should be in {place}, but is not there")
        return _for_inference(nodes[label], nodes)

    needed = needed_nodes([*results.values()], (), define)
    free = {node.label for node in needed if node.operator == VARIABLE} - weights.keys()
    labels = [label for label in nodes if label in free]
    inputs = [Port(label, _dtype(nodes[label], needed, weights).numpy, None) for label in labels]
    main = Function(
        labels, [node for node in needed if node.label not in free], [*results.values()]
    )
    return Model(inputs, [], list(results), main, {})


def _named(name: str, nodes: Mapping[str, Node], own: Mapping[str, Use]) -> Use:
    """Take a name from `get_internals().list_outputs()`, or that of a node."""
    label, _, number = name.rpartition("_output")
    numbered = [int(number)] if re.fullmatch("[0-9]{1,9}", number) and label in nodes else []
    for node in (node for node in nodes.values() if name.startswith(node.label)):
        for output in (*range(len(REGISTRY.output_names.get(node.operator, "1"))), *numbered):
            if output_name(node, output) == name:
                return Use(node.label, output)
    if name not in nodes:
        raise InputError(f"the model has no tensor named {name!r}; its outputs are {list(own)}")
    return Use(name)


def _for_inference(node: Node, nodes: Mapping[str, Node]) -> Node:
    """Drop the inputs that inference does without, and add those that old files leave out."""
    inputs = list(node.inputs)
    if node.operator.endswith("Output") or node.operator == "Softmax":
        del inputs[1:]
    elif node.operator.startswith("BatchNorm") and len(inputs) == 3:
        inputs += [Use(f"{node.label}_moving_{moment}") for moment in ("mean", "var")]
    elif node.operator == "RNN" and all(nodes[x.label].operator == "_zeros" for x in inputs[2:]):
        del inputs[2:]  # Their batch size is left for MXNet to infer.
    return replace(node, inputs=inputs)


def _dtype(variable: Node, nodes: Sequence[Node], weights: Mapping[str, Array]) -> DType:
    """As MXNet infers it: what the file says, or that of the weights that meet it, or float32."""
    if isinstance(stated := variable.attributes.get("__dtype__"), int) and stated >= 0:
        return choice(f"the element type of {variable.label!r}", stated, DTYPES)
    for node in nodes:
        labels = [use.label for use in node.inputs]
        if node.operator in _TYPED_BY_WEIGHT and labels[:1] == [variable.label]:
            for label in weights.keys() & labels[1:2]:
                return DType.of(weights[label].dtype)
    return DType.float32
