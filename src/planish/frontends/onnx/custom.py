"""Implements `planish.register_operator`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from planish.errors import InputError, ModelError
from planish.frontends import custom_operators
from planish.frontends.onnx import registry
from planish.frontends.onnx.importer import Scope
from planish.frontends.onnx.model import Node
from planish.ops.builder import Builder, Tensor

F = TypeVar("F", bound=Callable[..., Any])


def register_operator(
    domain: str, name: str, *, since: int = 1, opset: int = 21
) -> Callable[[F], F]:
    """Return a decorator that makes a function the builder of an operator of your own.

    The function takes `op`, then the node's inputs by position and its attributes by keyword, and
    returns its outputs. It makes them with standard operators, as in `op.Softmax(x, axis=1)`.

    Args:
        domain: the operator's domain, which cannot be the standard one.
        name: the operator's name.
        since: the first version of `domain` for which this is the meaning.
        opset: the version of the standard operators that `op` has.
    """
    if domain in ("", "ai.onnx"):
        raise InputError(f"{name!r} needs a domain other than the standard one")

    def register(function: F) -> F:
        def decoder(*inputs: Tensor | None, node: registry.Context, **attributes: Any) -> Any:
            results = function(_Operators(node.graph, opset), *inputs, **attributes)
            results = results if isinstance(results, list | tuple) else [results]
            if not all(isinstance(x, Tensor) for x in results):
                raise ModelError(f"{function.__name__} must return what operators of `op` gave it")
            return results

        _, *own = inspect.signature(function).parameters.values()
        context = inspect.Parameter("node", inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*own, context], key=lambda parameter: parameter.kind)
        vars(decoder)["__signature__"] = inspect.Signature(parameters)
        registry.import_all()  # A user's decoder comes last.
        registry.operator(name, since=since, domain=domain)(decoder)
        custom_operators.registered.add((domain, name))
        return function

    return register


class _Operators:
    """Has a method for each standard operator. `outputs` says how many results are wanted."""

    def __init__(self, graph: Builder, opset: int) -> None:
        self._graph, self._opset = graph, opset

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def build(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            scope = Scope(self._graph, {}, {"": self._opset}, prefix=f"{self._graph.origin}/")
            names = ["" if x is None else f"input{place}" for place, x in enumerate(inputs)]
            scope.tensors.update(zip(names, self._tensors(inputs), strict=True))
            results = [f"{scope.prefix}{operator}:{place}" for place in range(outputs)]
            plain = {k: list(v) if isinstance(v, tuple) else v for k, v in attributes.items()}
            scope.add(Node(operator, "", operator, "", names, results, plain))
            tensors = [scope.tensors[name] for name in results]
            return tensors[0] if outputs == 1 else tensors

        return build

    def _tensors(self, inputs: tuple[Any, ...]) -> list[Tensor | None]:
        """A Python number takes the type of the last tensor; a list or an array keeps its own."""
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Tensor)), None)
        return [
            x
            if x is None or isinstance(x, Tensor)
            else self._graph.constant(np.array(x), dtype if type(x) in (int, float) else None)
            for x in inputs
        ]
