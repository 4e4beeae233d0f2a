"""Cuts a functional graph into the parts that planish compiles and the nodes between them.

Views and arithmetic on sizes cost nothing, so PyTorch repeats those that are needed outside a part.
That way every result has eager mode's strides, and shares memory with what it would there.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from planish.frontends.torch.decompositions import draws_random_numbers
from planish.frontends.torch.packed_matmuls import packed_matmuls
from planish.frontends.torch.reader import NodeError, check_node, tensors_of
from planish.frontends.torch.tensors import declared_shape, traced_size
from planish.integrations.torch.counters import read_counters, stack_counters, write_counters
from planish.integrations.torch.options import Options, describe
from planish.integrations.torch.part import Part

_ON_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "empty_strided")
_ON_INPUTS = ("copy_", "set_", "resize_storage_bytes_")
_MOST_HOISTED = 1 << 16
"""In elements. Weights that are kept off the GPU must not all come at once."""


def compile_parts(module: Any, weights: Mapping[int, Any], options: Options) -> Callable[..., Any]:
    """Return the graph as a function of a tuple. `weights` are some of its items, by place."""
    arguments = module.graph.find_nodes(op="placeholder")
    held = {arguments[at]: x for at, x in weights.items() if _has_fixed_shape(arguments[at])}
    cutter = _Cutter(held | _literals(module), options)
    stack_counters(module.graph)
    _hoist_host_work(module.graph)
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    runs = [(device, list(nodes)) for device, nodes in groupby(calls, cutter.device_for)]
    if not options.fallback:
        cutter.report()
    parts = [part for device, nodes in runs if device for part in cutter.parts(nodes, device)]
    cutter.report()
    run: Callable[..., Any] = _joined(module, parts).forward
    return run


def _literals(module: Any) -> dict[Any, Any]:
    """Return the tensors that the model makes with `torch.tensor`. They count as weights."""
    copy = torch.ops.aten.lift_fresh_copy.default
    nodes = module.graph.find_nodes(op="get_attr")
    fresh = [node for node in nodes if all(user.target is copy for user in node.users)]
    return {node: operator.attrgetter(node.target)(module) for node in fresh}


def _hoist_host_work(graph: Any) -> None:
    """Move small work on the CPU, and its copies to a GPU, ahead of the parts that it would cut."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if all(x.is_cpu for x in tensors_of(*calls)):
        return
    early = dict.fromkeys(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    transfers = []
    for node in calls:
        if not early.keys() >= set(node.all_input_nodes) or not _is_small_and_pure(node):
            continue
        if all(x.is_cpu for x in tensors_of(node)):
            early[node] = None
        elif _is_pytorchs_job(node) and _crosses_devices(node):
            transfers.append(node)
    moved = [node for node in (*early, *transfers) if node.op != "placeholder"]
    first = next(n for n in graph.nodes if n not in early and n not in transfers)
    for node in moved:
        first.prepend(node)


def _is_small_and_pure(node: Any) -> bool:
    is_small = all(traced_size(x.numel()) <= _MOST_HOISTED for x in tensors_of(node))
    return is_small and not node.is_impure() and not draws_random_numbers(node.target)


def _has_fixed_shape(node: Any) -> bool:
    traced = node.meta.get("val")
    is_tensor = isinstance(traced, torch.Tensor)
    return is_tensor and all(isinstance(size, int) for size in declared_shape(traced))


def _maker(node: Any) -> Any:
    """Return the node that computes this one, which may be one of its several results."""
    return _maker(node.args[0]) if node.target is operator.getitem else node


def _is_free(node: Any) -> bool:
    return getattr(_maker(node).target, "is_view", False) or not tensors_of(node)


def _is_pytorchs_job(node: Any) -> bool:
    """These are no failure: they use PyTorch's generator, its storages, or two devices.

    A functional graph changes its inputs only at its end, and mostly with `copy_`.
    """
    if node.target in (read_counters, write_counters):
        return True
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_transfer = name in ("_to_copy", "copy") and _crosses_devices(node)
    return is_transfer or name in _ON_STORAGE + _ON_INPUTS or draws_random_numbers(node.target)


def _crosses_devices(node: Any) -> bool:
    return len({x.device for x in tensors_of(node, *node.all_input_nodes)}) > 1


class _Cutter:
    def __init__(self, weights: Mapping[Any, Any], options: Options) -> None:
        self._weights, self._options = weights, options
        self._faults: dict[str, BaseException | None] = {}
        self._devices: dict[Any, Any] = {}
        self._latest: Any = None

    def report(self) -> None:
        if self._faults:
            cause = next(filter(None, self._faults.values()), None)
            self._options.fall_back("; ".join(self._faults), cause)

    def device_for(self, node: Any) -> Any:
        """Return where planish would compute a node, or None if PyTorch must."""
        maker = _maker(node)
        if maker is not node:
            self._latest = self._devices.get(maker)
        else:
            self._latest = self._devices[node] = self._own_device(node)
        return self._latest

    def _own_device(self, node: Any) -> Any:
        if _is_pytorchs_job(node):
            return None
        try:
            if node.target in packed_matmuls() and not self._options.reads_packed_weights:
                raise NodeError(node, "its weights stay packed only with the option 'freeze'")
            check_node(node)
        except NodeError as error:
            self._note(error)
            return None
        results = tensors_of(node)[:1]
        devices = {x.device for x in (*results, *tensors_of(*node.all_input_nodes)) if not x.is_cpu}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            self._note(NodeError(node, f"tensors on {sorted(map(str, devices))} are not supported"))
            return None
        if devices:
            return devices.pop()
        # Numbers, which Dynamo may keep as CPU tensors, should not cut a GPU's part in two.
        is_number = not any(x.ndim for x in results)
        return self._latest if is_number and self._latest else torch.device("cpu")

    def _note(self, error: NodeError) -> None:
        is_operator = isinstance(error.node.target, torch._ops.HigherOrderOperator)
        if is_operator or not _is_free(error.node):
            self._faults.setdefault(str(error), error.__cause__)

    def parts(self, nodes: Sequence[Any], device: Any) -> Iterator[Part]:
        """Compile a run of nodes, less any that turn out not to be readable."""
        pending = [nodes]
        while pending:
            nodes = pending.pop()
            results, repeated = _boundary(nodes)
            if not results:
                continue
            try:
                yield Part(nodes, results, repeated, device, self._weights, self._options)
            except NodeError as error:
                self._note(error)
                at = nodes.index(error.node)
                pending += [[n for n in nodes[at:] if _maker(n) is not error.node], nodes[:at]]
            except Exception as error:
                reason = f"{len(nodes)} operators from {nodes[0].target} on ({describe(error)})"
                self._faults[reason] = error


def _boundary(nodes: Sequence[Any]) -> tuple[list[Any], set[Any]]:
    """Return the nodes that a part must give back, and the free ones that PyTorch repeats."""
    inside, results, repeated = set(nodes), [], set()
    for node in reversed(nodes):
        if any(user not in inside or user in repeated for user in node.users):
            if _is_free(node):
                repeated.add(node)
            else:
                results.append(node)
    return results[::-1], repeated


def _joined(module: Any, parts: Sequence[Part]) -> Any:
    """Return a module that calls the parts, and runs every other node as it is.

    Its hundreds of arguments stay in one tuple, from which each part picks its own.
    """
    graph = torch.fx.Graph()
    arguments, new = graph.placeholder("arguments"), dict[Any, Any]()
    places = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}

    def value_of(node: Any) -> Any:
        if node not in new:
            new[node] = graph.call_function(operator.getitem, (arguments, places[node]))
        return new[node]

    starts = {part.nodes[0]: part for part in parts}
    replaced = {node for part in parts for node in part.nodes if node not in part.repeated}
    copies = {copy for part in parts for copy in part.copies}
    # Constants go first, for a part may need one that comes after its own first node.
    for node in sorted(module.graph.nodes, key=lambda n: n.op != "get_attr"):
        if part := starts.get(node):
            others = [n for n in part.reads if n not in places]
            function = part.as_function([*places, *others])
            call = graph.call_function(function, (arguments, *map(value_of, others)))
            for place, result in enumerate(part.results):
                new[result] = graph.call_function(operator.getitem, (call, place))
        if node in copies and node.users:
            new[node] = value_of(node.args[0])
        elif not (node in replaced or node in copies or node in places):
            new[node] = graph.node_copy(node, value_of)
    return torch.fx.GraphModule(module, graph)
