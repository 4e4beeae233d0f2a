"""Stores a model in a saved program. The keys are the file format: add, but never change."""

from __future__ import annotations

from planish.executable.saved import schema
from planish.executable.saved.schema import Document
from planish.frontends.dataflow.model import Function, Model, Node, Use


def store(model: Model) -> Document:
    return {
        "inputs": schema.store_ports(model.inputs),
        "overridable": schema.store_ports(model.overridable),
        "outputs": model.outputs,
        "main": _store_function(model.main),
        "functions": [(name, _store_function(each)) for name, each in model.functions.items()],
    }


def restore(model: Document) -> Model:
    return Model(
        inputs=schema.restore_ports(model["inputs"]),
        overridable=schema.restore_ports(model["overridable"]),
        outputs=model["outputs"],
        main=_restore_function(model["main"]),
        functions={name: _restore_function(each) for name, each in model["functions"]},
    )


def _store_function(function: Function) -> Document:
    return {
        "parameters": function.parameters,
        "results": [(use.label, use.output) for use in function.results],
        "nodes": [
            {
                "name": node.label,
                "operator": node.operator,
                "inputs": [(use.label, use.output) for use in node.inputs],
                "attributes": schema.store_attributes(node.attributes),
                "calls": node.calls,
                "guards": [(use.label, use.output) for use in node.guards],
            }
            for node in function.nodes
        ],
    }


def _restore_function(function: Document) -> Function:
    nodes = [
        Node(
            label=node["name"],
            operator=node["operator"],
            inputs=[Use(label, output) for label, output in node["inputs"]],
            attributes=schema.restore_attributes(node["attributes"]),
            calls=node["calls"],
            guards=[Use(label, output) for label, output in node["guards"]],
        )
        for node in function["nodes"]
    ]
    results = [Use(label, output) for label, output in function["results"]]
    return Function(function["parameters"], nodes, results)
