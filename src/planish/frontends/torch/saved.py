"""An exported model in a saved program. The names here are the file format: add, but never change.

Of PyTorch's, the file holds only public names: of operators, types, layouts and memory formats.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from planish.errors import ModelError
from planish.executable.saved import schema
from planish.executable.saved.schema import Document
from planish.frontends.torch.exported import Exported
from planish.frontends.torch.tensors import (
    declared_shape,
    is_dense,
    memory_order,
    stand_in,
    traced_size,
)

FUNCTIONS = {
    name: getattr(module, name)
    for module, names in {
        builtins: "round",
        math: "ceil floor trunc",
        operator: "abs add and_ eq floordiv ge getitem gt le lt mod mul ne neg or_ pos pow sub "
        "truediv",
        torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
    }.items()
    for name in names.split()
}
"""The operators that are Python's functions."""
_FUNCTION_NAMES = {function: name for name, function in FUNCTIONS.items()}

_NUMBERS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
}


def store(model: Exported) -> Document:
    given = {*model.inputs, *model.weights}
    return {
        "parameters": [
            (node.name, _store_result(node.meta["val"]))
            for node in model.graph.find_nodes(op="placeholder")
            if node.name in given
        ],
        "nodes": [
            store_call(node) | {"result": _store_result(node.meta.get("val"))}
            for node in model.calls
        ],
        # A reader that knows no variables must not take them for constants.
        "weights": [(k, x) for k, x in model.weights.items() if k not in model.updates],
        "variables": [(k, model.weights[k], new) for k, new in model.updates.items()],
        "inputs": [*model.inputs.items()],
        "outputs": [*model.outputs.items()],
        "ranges": [*model.ranges.items()],
    }


def restore(model: Document) -> Exported:
    graph, nodes = torch.fx.Graph(), dict[str, Any]()

    def add(name: str, node: Any, result: Any) -> None:
        node.name, node.meta["val"] = name, _restore_result(result)  # FX would rename "input".
        nodes[name] = node

    for name, result in model["parameters"]:
        add(name, graph.placeholder(name), result)
    for node in model["nodes"]:
        add(node["name"], restore_call(graph, node, nodes), node["result"])
    graph.output([nodes[name] for _, name in model["outputs"]])
    variables = model.get("variables", ())
    return Exported(
        graph=graph,
        weights=dict(model["weights"]) | {name: first for name, first, _ in variables},
        updates={name: new for name, _, new in variables},
        inputs=dict(model["inputs"]),
        outputs=dict(model["outputs"]),
        ranges=dict(model["ranges"]),
    )


def store_call(node: Any) -> Document:
    return {
        "name": node.name,
        "operator": _FUNCTION_NAMES.get(node.target) or str(node.target),
        "arguments": store_arguments(node.args),
        "keywords": schema.store_attributes(node.kwargs, _store_special),
    }


def restore_call(graph: Any, call: Document, nodes: Mapping[str, Any]) -> Any:
    """Add a node to a graph. `nodes` has the earlier ones, by their names."""
    target = FUNCTIONS.get(call["operator"]) or _named(torch.ops, call["operator"])
    keywords = {name: restore_arguments(value, nodes) for name, value in call["keywords"]}
    return graph.call_function(target, tuple(restore_arguments(call["arguments"], nodes)), keywords)


def store_arguments(arguments: Any) -> Any:
    return schema.store_attribute(arguments, _store_special)


def restore_arguments(stored: Any, nodes: Mapping[str, Any]) -> Any:
    return schema.restore_attribute(stored, {"node": nodes.__getitem__, **_SPECIAL})


def _store_result(traced: Any) -> Any:
    if isinstance(traced, list | tuple):
        return [*map(_store_result, traced)]
    if not isinstance(traced, torch.Tensor):
        return next((name for name, kinds in _NUMBERS.items() if isinstance(traced, kinds)), None)
    return {
        "dtype": _name_of(traced.dtype),
        "shape": declared_shape(traced),
        "example": [traced_size(size, unknown=2) for size in traced.shape],
        "order": memory_order(traced) if is_dense(traced) else None,
    }


def _restore_result(stored: Any) -> Any:
    if isinstance(stored, list):
        return [*map(_restore_result, stored)]
    if not isinstance(stored, dict):
        return stored and _NUMBERS[stored][0]()
    dtype = _named(torch, stored["dtype"])
    return stand_in(dtype, stored["shape"], stored["example"], stored["order"])


def _store_special(value: Any) -> Document | None:
    match value:
        case torch.fx.Node():
            return {"node": value.name}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"constant": _name_of(value)}
        case torch.device():
            return {"device": str(value)}
        case complex():
            return {"complex": repr(value)}
        case int() | str() | None:
            return None
    raise ModelError(f"a model with a {type(value).__name__} among its arguments cannot be saved")


def _name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _named(home: object, name: str) -> Any:
    try:
        return operator.attrgetter(name)(home)
    except AttributeError:
        lack = f"the saved program uses {name!r}, which PyTorch {torch.__version__} does not have"
        raise ModelError(lack) from None


_SPECIAL: Mapping[str, Any] = {
    "constant": partial(_named, torch),
    "device": torch.device,
    "complex": complex,
}
