"""Steps through the nodes of an FX graph, and calls a decoder for each."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from planish.errors import ModelError
from planish.executable.guards import NeedsExampleError
from planish.frontends.torch import operators  # noqa: F401 - registers the decoders
from planish.frontends.torch.pairs import Pair
from planish.frontends.torch.registry import Call, converted, decoder_for
from planish.frontends.torch.tensors import check_tensor, declared_shape, dtype_of
from planish.ops.builder import Builder, Tensor
from planish.ops.core.creation import full
from planish.ops.core.views import reshape


class NodeError(ModelError):
    """One node cannot be read; the others may be."""

    def __init__(self, node: Any, reason: object) -> None:
        name = node.target if isinstance(node.target, torch._ops.OperatorBase) else node.name
        super().__init__(f"{name}: {reason}")
        self.node = node


def tensors_of(*nodes: Any) -> list[Any]:
    """Return the tensors that PyTorch traced as the results of some nodes."""
    results = [node.meta.get("val") for node in nodes]
    if any(isinstance(result, list | tuple) for result in results):
        results = tree_leaves(results)
    return [result for result in results if isinstance(result, torch.Tensor)]


def from_reals(x: Tensor, node: Any) -> Tensor | Pair:
    """Return the value of a node, given the tensor that its memory holds."""
    return Pair.from_last_axis(x) if node.meta["val"].is_complex() else x


def _is_complex(node: Any) -> bool:
    return any(tensor.is_complex() for tensor in tensors_of(node, *node.all_input_nodes))


def check_node(node: Any) -> None:
    """Raise NodeError if the operator, or a kind of tensor that it works on, is not supported."""
    is_complex = _is_complex(node)
    if not (node.target is operator.getitem or decoder_for(node.target, is_complex=is_complex)):
        raise NodeError(node, "this operator is not supported" + " on complex tensors" * is_complex)
    try:
        for tensor in tensors_of(node, *node.all_input_nodes):
            check_tensor(tensor)
    except ModelError as error:
        raise NodeError(node, error) from None


def read_nodes(graph: Builder, nodes: Iterable[Any], values: dict[Any, Any]) -> None:
    """Add to `values` the result of each node. All have passed `check_node`."""
    for node in nodes:
        graph.origin = node.name
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        decoder = decoder_for(node.target, is_complex=_is_complex(node))
        if decoder is None:
            values[node] = operator.getitem(*arguments)
            continue
        try:
            if (result := _empty_result(graph, node)) is None:
                result = decoder(Call(graph, node), *arguments, **keywords)
            values[node] = _as_traced(result, node)
        except NeedsExampleError:
            raise
        except ModelError as error:
            raise NodeError(node, error) from None
        except Exception as error:
            raise NodeError(node, f"planish failed to read it ({error!r})") from error
    graph.origin = ""


def _empty_result(graph: Builder, node: Any) -> Tensor | None:
    """PyTorch bends many rules for a result with no elements, and there is nothing to compute."""
    traced = node.meta.get("val")
    if not isinstance(traced, torch.Tensor):
        return None
    sizes = [size for size in declared_shape(traced) if isinstance(size, int)]
    is_empty = 0 in sizes and len(sizes) == traced.ndim
    return full(graph, sizes, dtype_of(traced.dtype.to_real()), 0) if is_empty else None


def _as_traced(result: Any, node: Any) -> Any:
    traced = node.meta.get("val")
    if not isinstance(traced, list | tuple):
        return _conformed(result, traced) if isinstance(result, Tensor | Pair) else result
    used = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
    if missing := [place for place in used if place >= len(result)]:
        raise ModelError(f"its result number {missing[0]} is not supported")
    return [
        _conformed(result[place], each) if place in used else None
        for place, each in enumerate(traced)
    ]


def _conformed(x: Tensor | Pair, traced: Any) -> Tensor | Pair:
    if traced.is_complex():
        parts = x.parts if isinstance(x, Pair) else (x, full(x.graph, x.shape, x.dtype, 0))
        return Pair(*(_conformed_part(part, traced) for part in parts))
    if isinstance(x, Pair) and not traced.is_floating_point():
        raise ModelError(f"complex numbers cannot become {traced.dtype}")
    return _conformed_part(x.real if isinstance(x, Pair) else x, traced)


def _conformed_part(x: Tensor, traced: Any) -> Tensor:
    shape = declared_shape(traced)
    x = x if shape else reshape(x, [])
    pairs = zip(x.shape, shape, strict=False)
    if x.rank != len(shape) or any(a != b for a, b in pairs if type(a) is type(b)):
        raise ModelError(f"planish makes a result of shape {list(x.shape)}, and PyTorch {shape}")
    return converted(x, dtype_of(traced.dtype.to_real()))
