"""Serialises an ONNX model for a saved program. Its keys are the file format: never rename one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from planish.executable.saved import schema
from planish.executable.saved.schema import Document
from planish.executable.signature import Port
from planish.frontends.files import Files
from planish.frontends.onnx.model import Function, Graph, Model, Node, Reference


def store(model: Model) -> Document:
    about = model.about
    return {
        "graph": _store_graph(model.graph),
        "opsets": [*model.opsets.items()],
        "functions": [
            {
                "domain": domain,
                "name": name,
                "overload": overload,
                "body": _store_graph(function.body),
                "opsets": [*function.opsets.items()],
                "defaults": schema.store_attributes(function.defaults, _store_special),
            }
            for (domain, name, overload), function in model.functions.items()
        ],
        "about": {stored: about[name] for stored, name in _ABOUT.items()},
        "metadata": [*about["custom_metadata_map"].items()],
    }


def restore(model: Document) -> Model:
    functions = {
        (function["domain"], function["name"], function["overload"]): Function(
            _restore_graph(function["body"]),
            dict(function["opsets"]),
            schema.restore_attributes(function["defaults"], _SPECIAL),
        )
        for function in model["functions"]
    }
    about = {name: model["about"][stored] for stored, name in _ABOUT.items()}
    about["custom_metadata_map"] = dict(model["metadata"])
    graph = _restore_graph(model["graph"])
    return Model(graph, dict(model["opsets"]), functions, Files(None), about)


def _store_graph(graph: Graph) -> Document:
    return {
        "inputs": schema.store_ports(graph.inputs),
        "outputs": schema.store_ports(graph.outputs),
        "weights": [*graph.weights.items()],
        "captures": [*graph.captures.items()],
        "nodes": [
            {
                "name": node.label,
                "domain": node.domain,
                "operator": node.operator,
                "overload": node.overload,
                "inputs": node.inputs,
                "outputs": node.outputs,
                "attributes": schema.store_attributes(node.attributes, _store_special),
            }
            for node in graph.nodes
        ],
    }


def _restore_graph(graph: Document) -> Graph:
    nodes = [
        Node(
            label=node["name"],
            domain=node["domain"],
            operator=node["operator"],
            overload=node["overload"],
            inputs=node["inputs"],
            outputs=node["outputs"],
            attributes=schema.restore_attributes(node["attributes"], _SPECIAL),
        )
        for node in graph["nodes"]
    ]
    return Graph(
        inputs=schema.restore_ports(graph["inputs"]),
        outputs=schema.restore_ports(graph["outputs"]),
        weights=dict(graph["weights"]),
        nodes=nodes,
        captures=dict(graph["captures"]),
    )


def _store_special(value: Any) -> Document | None:
    match value:
        case Graph():
            return {"graph": _store_graph(value)}
        case Port():
            return {"type": schema.store_port(value)}
        case Reference():
            return {"reference": value.name}
    return None


_SPECIAL: Mapping[str, Callable[[Any], Any]] = {
    "graph": _restore_graph,
    "type": schema.restore_port,
    "reference": Reference,
}
_ABOUT = {
    "producer": "producer_name",
    "domain": "domain",
    "version": "version",
    "description": "description",
    "graph_name": "graph_name",
    "graph_description": "graph_description",
}
