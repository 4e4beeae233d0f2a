"""Keeps traces on disk, so that a second process need not run AOTAutograd.

The key is Dynamo's graph, with all else that tracing depends on. Only graphs made of PyTorch's own
functions are kept, for another library's might be traced differently tomorrow.
"""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import SymExprPrinter

from planish.executable.saved.objects import fingerprint
from planish.frontends.torch import saved
from planish.frontends.torch.comfy_kitchen import definition_of
from planish.integrations.torch.options import Options
from planish.integrations.torch.tracing import Trace
from planish.system.cache import Cache, key_of
from planish.system.versions import version_of

_LIBRARIES = ("torch", "einops", "builtins", "math", "operator", "_operator")
_OPAQUE = ("torch._dynamo", "torch._higher_order_ops", "torch._library", "torch._ops")
_PLAIN = (int, float, complex, str, type(None), type(...), torch.fx.Node)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_LITERAL = 1 << 12
_version_of = cache(version_of)


class _UncacheableError(Exception):
    pass


class TraceCache:
    """The entry for one graph. Make it before tracing, which changes what is known of sizes."""

    def __init__(self, graph: Any, example_inputs: Sequence[Any], options: Options) -> None:
        self._mode = TracingContext.get().fake_mode
        self._sizes, self._disk, self._key = self._mode.shape_env, Cache("torch"), None
        with suppress(_UncacheableError):
            self._key = key_of(
                *_settings(options), *_graph_text(graph, example_inputs, self._sizes)
            )
            self._first_new_guard = len(self._sizes.guards)

    def get(self) -> Trace | None:
        if self._key is None or (entry := self._disk.get(self._key)) is None:
            return None
        stored, size = json.loads(entry), cache(self._sizes.deserialize_symexpr)
        try:
            # Dynamo learns of each guard by its being evaluated.
            if not all(map(size, stored["guards"])):
                return None
            with self._sizes.suppress_guards():
                module = _restore(stored, cache(partial(self._restore_value, size)))
        except Exception:  # Such as a size that PyTorch can print but not read. Trace it again.
            return None
        return Trace(module, stored["weight_places"], stored["dynamic_axes"])

    def put(self, trace: Trace) -> None:
        if self._key is None or self._sizes.deferred_runtime_asserts:
            return
        guards = self._sizes.guards[self._first_new_guard :]
        with suppress(Exception):  # What cannot be written down is traced each time.
            stored = _store(trace.module) | {
                "guards": [SymExprPrinter().doprint(guard.expr) for guard in guards],
                "weight_places": trace.weight_places,
                "dynamic_axes": trace.dynamic_axes,
            }
            self._disk.put(self._key, json.dumps(stored).encode())

    def _restore_value(self, size: Any, text: str) -> Any:
        """Return what `_text_of` was given."""
        kind, *rest = json.loads(text)
        if kind == "several":
            return [self._restore_value(size, each) for each in rest]
        if kind != "tensor":
            return size(rest[0]) if kind == "symbolic" else rest[0]
        dtype, device, *layout = rest
        shape, strides, (offset, capacity) = ([*map(size, each)] for each in layout)
        with self._mode:
            memory = torch.empty(
                [capacity], dtype=operator.attrgetter(dtype[6:])(torch), device=device
            )
            return memory.as_strided(shape, strides, offset)


def _settings(options: Options) -> list[str]:
    """Return all the settings that decide how a function is taken apart."""
    backends, kinds = torch.backends, ("cpu", "cuda")
    attention = ("flash", "mem_efficient", "math", "cudnn")
    settings = [
        (fingerprint(), torch.__version__, torch.version.git_version, torch.get_default_dtype()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), options.reads_packed_weights),
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds],
        [getattr(backends.cuda, f"{kind}_sdp_enabled")() for kind in attention],
        (torch._C._get_sdp_priority_order(), backends.cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.cudnn.enabled, backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
        (backends.opt_einsum.enabled, backends.opt_einsum.is_available()),
        (torch.are_deterministic_algorithms_enabled(), backends.cpu.get_cpu_capability()),
    ]
    return [*map(repr, settings)]


def _graph_text(graph: Any, example_inputs: Sequence[Any], sizes: Any) -> list[str]:
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
    if sizes is None or not is_plain or not all(x.layout is torch.strided for x in tensors):
        raise _UncacheableError
    storages = [x.untyped_storage()._cdata for x in tensors]
    first_holder = {storage: place for place, storage in reversed([*enumerate(storages)])}
    facts = [
        [
            (first_holder[storage], x.requires_grad)
            for storage, x in zip(storages, tensors, strict=True)
        ],
        [
            torch.cuda.get_device_name(at)
            for at in sorted({x.get_device() for x in tensors if x.is_cuda})
        ],
        [guard.expr for guard in sizes.guards],
        sorted(map(repr, sizes.var_to_range.items())),
    ]
    return [*map(repr, facts), *map(_node_text, graph.graph.nodes)]


def _node_text(node: Any) -> str:
    def checked(x: Any) -> Any:
        if not isinstance(x, _PLAIN + _TORCH_CONSTANTS):
            raise _UncacheableError
        return x

    value = node.meta.get("example_value")
    if node.op in ("get_attr", "call_module") or isinstance(value, torch.SymFloat):
        raise _UncacheableError
    if node.op == "placeholder":
        if not isinstance(value, FakeTensor | torch.SymInt):
            raise _UncacheableError
        is_weight = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
        return f"{node.name} {is_weight} {_text_of(value)}"
    target = _function_name(node.target) if node.op == "call_function" else node.target
    return f"{node.name} {target} {torch.fx.node.map_aggregate((node.args, node.kwargs), checked)}"


def _function_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if str(function).startswith("aten."):
            return str(function)
        if definition_of(function):
            return f"{function} {_version_of('comfy-kitchen')}"
        raise _UncacheableError
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "<")
    library, qualified = module.partition(".")[0], getattr(function, "__qualname__", "<")
    is_found = getattr(sys.modules.get(module), name, None) is function or "<" not in qualified
    if library not in _LIBRARIES or module.startswith(_OPAQUE) or not is_found:
        raise _UncacheableError
    return f"{module}.{qualified} {name} {getattr(sys.modules.get(library), '__version__', '')}"


def _text_of(value: Any) -> str:
    """Describe a traced value: a tensor without data, a number, or several."""
    if isinstance(value, list | tuple):
        return json.dumps(["several", *map(_text_of, value)])
    if not isinstance(value, torch.Tensor):
        is_symbolic = isinstance(value, _SYMBOLIC)
        return json.dumps(["symbolic", _code_of(value)] if is_symbolic else ["plain", value])
    if value.layout is not torch.strided or value.is_conj() or value.is_neg() or value.is_nested:
        raise _UncacheableError
    extent = value.storage_offset(), value.untyped_storage().nbytes() // value.itemsize
    layout = ([*map(_code_of, each)] for each in (value.shape, value.stride(), extent))
    return json.dumps(["tensor", str(value.dtype), str(value.device), *layout])


def _code_of(size: Any) -> str:
    return str(SymExprPrinter().doprint(size.node.expr) if isinstance(size, _SYMBOLIC) else size)


def _store(module: Any) -> dict[str, Any]:
    graph, literals = module.graph, {}
    for node in graph.find_nodes(op="get_attr"):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            literal = getattr(module, node.target)
            if literal.numel() > _LARGEST_LITERAL:
                raise _UncacheableError
            literals[node.name] = literal.tolist(), _text_of(node.meta["val"])
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return {
        "inputs": [(n.name, _text_of(n.meta["val"])) for n in graph.find_nodes(op="placeholder")],
        "literals": literals,
        "calls": [
            saved.store_call(node) | {"result": _text_of(node.meta.get("val"))} for node in calls
        ],
        "results": saved.store_arguments(graph.output_node().args[0]),
    }


def _restore(stored: dict[str, Any], value_of: Any) -> Any:
    graph, nodes, literals = torch.fx.Graph(), dict[str, Any](), {}

    def add(name: str, node: Any, text: str) -> None:
        node.name, node.meta["val"], nodes[name] = name, value_of(text), node

    for name, text in stored["inputs"]:
        add(name, graph.placeholder(name), text)
    for name, (elements, text) in stored["literals"].items():
        add(name, graph.get_attr(name), text)
        like = nodes[name].meta["val"]
        literals[name] = torch.tensor(elements, dtype=like.dtype, device=like.device).view(
            like.shape
        )
    for call in stored["calls"]:
        add(call["name"], saved.restore_call(graph, call, nodes), call["result"])
    graph.output(tuple(saved.restore_arguments(stored["results"], nodes)))
    return torch.fx.GraphModule(literals, graph)
