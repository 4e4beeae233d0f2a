"""Replaces layers with their quantised nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnx import GraphProto, NodeProto

from planish.quantization.onnx.draft import Draft
from planish.quantization.onnx.layers import Layer

Replacements = Mapping[Layer, Sequence[NodeProto]]


def spliced(draft: Draft, replacements: Replacements) -> Draft:
    by_output = {layer.output: nodes for layer, nodes in replacements.items()}

    def edit(graph: GraphProto) -> Iterator[NodeProto]:
        merger = _Merger()
        for node in graph.node:
            new = by_output.get("".join(node.output[:1]))
            yield from [node] if new is None else merger.merged(new)

    return draft.edited(edit)


class _Merger:
    """Layers that share a tensor quantise it once, and not at all if it has just been decoded."""

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}
        self._made: dict[object, Sequence[str]] = {}

    def merged(self, nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
        for original in nodes:
            node = NodeProto()
            node.CopyFrom(original)
            node.input[:] = [self._aliases.get(name, name) for name in node.input]
            key = (
                node.op_type,
                *node.input,
                *(each.SerializeToString() for each in node.attribute),
            )
            if key in self._made and original is not nodes[-1]:
                self._aliases.update(zip(node.output, self._made[key], strict=True))
                continue
            self._made[key] = node.output[:]
            if node.op_type == "DequantizeLinear":
                self._made["QuantizeLinear", *node.output, *node.input[1:]] = node.input[:1]
            yield node
