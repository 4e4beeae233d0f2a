"""Chooses the nodes that planish claims, and groups them into as few parts as it can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from planish.errors import ModelError, PlanishError
from planish.executable.guards import NeedsExampleError
from planish.executable.signature import Port
from planish.export.driver import host_needs
from planish.frontends.files import Files
from planish.frontends.onnx.model import Graph, Model, Node
from planish.frontends.onnx.source import OnnxSource
from planish.frontends.onnx.support import check_support
from planish.integrations.onnxruntime.provider.api import Api, Runtime
from planish.integrations.onnxruntime.provider.graphs import GraphReader, untyped
from planish.ir.dtypes import DType

_FIRST_PASSING_CAPTURES = 32
"""An earlier ONNX Runtime may not give a part the values that only its nested graphs use."""
_CANNOT_SPLIT = "1.23.0"
"""Between a plug-in's nodes and its own it puts copies, for which it then has no kernel."""


class Claim(NamedTuple):
    handles: Sequence[int]
    """ONNX Runtime's nodes."""
    model: Model


def claims_in(runtime: Runtime, graph: int) -> list[Claim]:
    """A nested graph comes before its parent. It is left alone if the parent can be had whole."""
    partitioner, parent = _Partitioner(runtime, graph), runtime.get(Api.Graph_GetParentNode, graph)
    if parent and runtime.version >= _FIRST_PASSING_CAPTURES and partitioner.known(parent):
        return []
    claims = partitioner.claims()
    if runtime.release == _CANNOT_SPLIT:
        is_whole = claims and len(claims[0].handles) == runtime.get(Api.Graph_GetNumNodes, graph)
        return claims if is_whole and not parent else []
    return claims


class _Partitioner:
    def __init__(self, runtime: Runtime, graph: int) -> None:
        self._runtime, self._graph = runtime, graph
        self._reader = reader = GraphReader(runtime, graph)
        self._port, self._weight = cache(reader.port), cache(reader.weight)
        self._empty = Model(Graph((), (), {}, (), {}), reader.opsets(), {}, Files(None), {})

    def known(self, handle: int) -> Node | None:
        """Return None unless planish has the node's operator, and all those nested in it."""
        with suppress(ModelError):
            node = self._reader.node(handle)
            check_support(replace(self._empty, graph=Graph((), (), {}, [node], {})))
            return node
        return None

    def _read(self, handle: int) -> Node | None:
        """Return None also for types that planish lacks, and for another provider's node."""
        if self._runtime.text(Api.Node_GetEpName, handle) or not (node := self.known(handle)):
            return None
        ports = map(self._port, filter(None, (*node.uses, *node.outputs)))
        return node if all(port.containers or _is_numeric(port) for port in ports) else None

    def claims(self) -> list[Claim]:
        reader, handles = self._reader, self._runtime.items(Api.Graph_GetNodes, self._graph)
        self._nodes = {handle: node for handle in handles if (node := self._read(handle))}
        lists = Api.Node_GetInputs, Api.Node_GetImplicitInputs
        self._uses = {x: [n for each in lists for n in reader.names(each, x) if n] for x in handles}
        self._makes = {x: [n for n in reader.names(Api.Node_GetOutputs, x) if n] for x in handles}
        self._outputs = reader.names(Api.Graph_GetOutputs, self._graph)
        accepted: dict[tuple[int, ...], Claim] = {}
        while True:
            groups, refused = self._groups(), set[int]()
            for group in groups:
                if group not in accepted:
                    model = self._model(group)
                    if culprits := {*self._culprits(group, model)}:
                        refused |= culprits
                    else:
                        accepted[group] = Claim(group, model)
            if not refused:
                return [accepted[group] for group in groups if accepted[group].model.graph.outputs]
            self._nodes = {x: node for x, node in self._nodes.items() if x not in refused}

    def _groups(self) -> list[tuple[int, ...]]:
        """Each node joins the first group that it can: one later for each detour on its way."""
        earliest: dict[str, tuple[int, bool]] = {}
        groups: dict[int, list[int]] = {}
        for handle, uses in self._uses.items():
            is_ours = handle in self._nodes
            before = (earliest[name] for name in uses if name in earliest)
            number = max((n + (was_ours and not is_ours) for n, was_ours in before), default=0)
            earliest.update(dict.fromkeys(self._makes[handle], (number, is_ours)))
            if is_ours:
                groups.setdefault(number, []).append(handle)
        return [*map(tuple, groups.values())]

    def _model(self, group: Sequence[int]) -> Model:
        made = dict.fromkeys(name for handle in group for name in self._makes[handle])
        outside = self._uses.keys() - group
        wanted = {*self._outputs, *(name for handle in outside for name in self._uses[handle])}
        used = dict.fromkeys(name for x in group for name in self._uses[x] if name not in made)
        weights = {name: self._weight(name) for name in used if self._reader.is_constant(name)}
        inputs = [self._port(name) for name in used if name not in weights]
        outputs = untyped([name for name in made if name in wanted])
        nodes = [self._nodes[handle] for handle in group]
        return replace(self._empty, graph=Graph(inputs, outputs, weights, nodes, {}))

    def _culprits(self, group: Sequence[int], model: Model) -> Iterator[int]:
        """Yield the nodes that keep a group from running as native code."""
        graph = model.graph
        edge = {port.name for port in (*graph.inputs, *graph.outputs)}
        awkward = {name for name in edge if not _crosses(self._port(name))}
        if self._runtime.version < _FIRST_PASSING_CAPTURES:
            direct = {name for node in graph.nodes for name in node.inputs}
            awkward |= {port.name for port in graph.inputs} - direct
        if awkward:
            yield from (x for x in group if awkward & {*self._uses[x], *self._makes[x]})
        elif graph.outputs and (reasons := _reasons_against(model)):
            named = [
                x for x in group if any(f"node {n!r}" in reasons for n in _labels(self._nodes[x]))
            ]
            yield from named or group


def _is_numeric(port: Port) -> bool:
    return port.dtype is not None and not port.dtype.hasobject


def _crosses(port: Port) -> bool:
    """ONNX Runtime packs elements that are narrower than a byte, and planish does not."""
    if port.dtype is None or not _is_numeric(port):
        return False
    return (dtype := DType.of(port.dtype)).bits >= 8 or dtype is DType.bool


def _labels(node: Node) -> Iterator[str]:
    yield node.label
    for graph in node.graphs:
        for inner in graph.nodes:
            yield from _labels(inner)


def _reasons_against(model: Model) -> str:
    try:
        graph, _ = OnnxSource(model, {}, None).build(None)
    except NeedsExampleError:
        return ""
    except PlanishError as error:
        return str(error)
    return "; ".join(host_needs(graph))
