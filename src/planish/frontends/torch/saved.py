"""An exported model in a saved program. The names here are the file format: add, but never change.

The graph is in the JSON schema that PyTorch keeps stable for .pt2 files. Nothing is pickled.
"""

from __future__ import annotations

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportGraphSignature
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from planish.errors import ModelError
from planish.frontends.torch.exported import Exported
from planish.saved.schema import Document


def store(model: Exported) -> Document:
    writer = serialize.GraphModuleSerializer(ExportGraphSignature([], []), [])
    try:
        module = writer.serialize(model.module)
    except Exception as error:
        raise ModelError(f"PyTorch cannot write the model's graph: {error}") from error
    for node in module.graph.nodes:
        node.metadata = {}  # Stack traces, with the paths of whoever exported it.
    return {
        "schema": schema.SCHEMA_VERSION,
        "graph": serialize._to_json_bytes(module),
        "weights": [*model.weights.items()],
        "inputs": model.inputs,
        "outputs": [*model.outputs.items()],
        "ranges": [*model.ranges.items()],
    }


def restore(model: Document) -> Exported:
    refusal = f"PyTorch {torch.__version__} cannot read the saved program's graph"
    if model["schema"][0] != schema.SCHEMA_VERSION[0]:
        raise ModelError(f"{refusal}, which is in version {model['schema'][0]} of its schema")
    ranges = {
        size: ValueRanges(-int_oo if low is None else low, int_oo if high is None else high)
        for size, (low, high) in model["ranges"]
    }
    try:
        stored = serialize._bytes_to_dataclass(schema.GraphModule, model["graph"])
        read = serialize.GraphModuleDeserializer().deserialize(stored, {}, {}, None, ranges)
    except Exception as error:
        raise ModelError(f"{refusal}: {error}") from error
    return Exported(
        module=read.graph_module,
        weights=dict(model["weights"]),
        inputs=model["inputs"],
        outputs=dict(model["outputs"]),
        ranges=dict(model["ranges"]),
    )
