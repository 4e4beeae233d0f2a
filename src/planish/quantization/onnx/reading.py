"""Reads an ONNX model into a draft, with one opset, no functions and unique names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from planish.errors import InputError, ModelError, PlanishError
from planish.executable.guards import NeedsExampleError
from planish.executable.saved.archive import is_archive
from planish.frontends import read
from planish.frontends.files import Files
from planish.frontends.formats import framework_of
from planish.frontends.onnx import wire
from planish.frontends.onnx.tensors import TensorReader
from planish.quantization.onnx.draft import (
    Draft,
    attribute_of,
    graphs_in,
    nodes_in,
    operator_of,
    opset_of,
    refill,
    subgraphs,
    uses_of,
)

_WITH_QDQ, _WITH_PLAIN_SOFTMAX, _WITH_NARROW_SCALES = 13, 13, 21
"""Opsets."""

_HIDDEN = "planish.unconverted"
"""ONNX Runtime has operators of its own in the standard domain, which the converter refuses."""


@dataclass(frozen=True)
class Original:
    given: object
    model: ModelProto
    """Without the data of its large tensors."""
    tensors: TensorReader
    paths: list[Path]
    """Its own file, and those of its weights."""
    size: int

    @property
    def is_old(self) -> bool:
        """Operators changed their meanings up to opset 13, and onnx's converter misses a few."""
        return opset_of(self.model) < _WITH_PLAIN_SOFTMAX


def open_original(model: object) -> Original:
    path, files = None, Files(None)
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model)).absolute()
        if is_archive(path) or framework_of(path):
            raise InputError(f"only ONNX models can be quantised, and {str(path)!r} is not one")
        files = Files(path)
        data = files.read(path, "model file")
    elif isinstance(model, bytes | bytearray | memoryview):
        data = memoryview(bytes(model))
    elif isinstance(model, ModelProto):
        try:
            data = memoryview(model.SerializeToString())
        except (EncodeError, ValueError):
            raise InputError("a model of over 2 GB must be given by its path") from None
    else:
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model)}")
    proto = wire.parse(data, f"the model file {str(path)!r}" if path else "the model")
    places = {x.value for t in _tensors(proto) for x in t.external_data if x.key == "location"}
    others = [path.parent / place for place in places - {wire.IN_PLACE}] if path else []
    size = len(data) + sum(other.stat().st_size for other in others if other.exists())
    return Original(model, proto, TensorReader(files, data), [path, *others] if path else [], size)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for body in (model.graph, *model.functions):
        for graph in graphs_in(body):
            yield from getattr(graph, "initializer", ())
            yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def draft_of(original: Original, least_opset: int) -> Draft:
    model = ModelProto()
    model.CopyFrom(original.model)
    for item in (*model.opset_import, *nodes_in(model.graph)):
        item.domain = "" if item.domain == "ai.onnx" else item.domain
    for graph in graphs_in(model.graph):
        _sort(graph)
    if model.ir_version < 4:  # Before that, every weight had to be an input too.
        for graph in graphs_in(model.graph):
            stored = {tensor.name for tensor in graph.initializer}
            refill(graph.input, (info for info in graph.input if info.name not in stored))
        model.ir_version = 4
    types = {tensor.data_type for tensor in _tensors(model)}
    if least_opset >= _WITH_QDQ and types & {TensorProto.FLOAT16, TensorProto.BFLOAT16}:
        least_opset = max(least_opset, _WITH_NARROW_SCALES)
    if opset_of(model) < _WITH_PLAIN_SOFTMAX <= least_opset:
        _mark_last_axes(model.graph, original)
    draft = Draft(_converted(model, least_opset))
    _rename_repeats(draft, draft.model.graph, {})
    for graph in graphs_in(draft.model.graph):
        _take_weights(draft, graph, original.tensors)
    return draft.pruned()


def _sort(graph: GraphProto) -> None:
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    needs = {
        place: [makers[name] for name in uses_of(node) if name in makers]
        for place, node in enumerate(nodes)
    }
    if any(source >= place for place, sources in needs.items() for source in sources):
        refill(graph.node, (nodes[place] for place in TopologicalSorter(needs).static_order()))


def _mark_last_axes(graph: GraphProto, original: Original) -> None:
    """Write a softmax's last axis as -1, or the converter would flatten it, hiding attention."""
    nodes = [node for node in graph.node if operator_of(node) in ("Softmax", "LogSoftmax")]
    with contextlib.suppress(NeedsExampleError, PlanishError):
        source = read(original.given, None, [node.output[0] for node in nodes])
        source.build(None)
        for node, port in zip(nodes, source.outputs, strict=True):
            if attribute_of(node, "axis", 1) + 1 == len(port.shape or ()):
                refill(node.attribute, [onnx.helper.make_attribute("axis", -1)])


def _converted(model: ModelProto, least_opset: int) -> ModelProto:
    opset = opset_of(model)
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        if opset < least_opset:
            model = _with_opset(model, least_opset)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise ModelError(
            f"onnx cannot convert the model from opset {opset} to {max(opset, least_opset)}, "
            f"which this scheme needs: {reason}"
        ) from None
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    return model


def _with_opset(model: ModelProto, opset: int) -> ModelProto:
    for node in nodes_in(model.graph):
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _HIDDEN
    model.opset_import.add(domain=_HIDDEN, version=1)
    declared = [*model.graph.output]
    model = onnx.version_converter.convert_version(model, opset)
    for node in nodes_in(model.graph):
        node.domain = "" if node.domain == _HIDDEN else node.domain
    refill(model.opset_import, (each for each in model.opset_import if each.domain != _HIDDEN))
    refill(model.graph.output, declared)
    for graph in graphs_in(model.graph):
        graph.ClearField("value_info")  # What the converter inferred, some of it before converting.
    return model


def _rename_repeats(draft: Draft, graph: GraphProto, outer: Mapping[str, str]) -> None:
    stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    own = [*(x.name for x in (*graph.input, *stored)), *(x for n in graph.node for x in n.output)]
    names = {**outer, **{name: draft.fresh(name) for name in dict.fromkeys(own) if name}}
    for item in (*graph.input, *graph.output, *graph.value_info, *stored):
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for inner in subgraphs(node):
            _rename_repeats(draft, inner, names)


def _take_weights(draft: Draft, graph: GraphProto, tensors: TensorReader) -> None:
    draft.weights |= {each.name: tensors.dense(each) for each in graph.initializer}
    draft.weights |= {each.values.name: tensors.sparse(each) for each in graph.sparse_initializer}
    graph.ClearField("initializer")
    graph.ClearField("sparse_initializer")
    outputs = {info.name for info in graph.output}

    def is_taken(node: NodeProto) -> bool:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                array = tensors.dense(attribute.t)
                if operator_of(node) == "Constant" and node.output[0] not in outputs:
                    draft.weights[node.output[0]] = array
                    return True
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(array))
        return False

    refill(graph.node, (node for node in graph.node if not is_taken(node)))
