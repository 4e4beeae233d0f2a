"""Adds to an exported graph the conditions on sizes under which it was traced.

With `Dim.AUTO`, a branch such as `if x.shape[0] % 2` leaves no trace in the graph. PyTorch keeps
its condition apart, as a line of Python, which is parsed here and never run.
"""

from __future__ import annotations

import ast
import math
import operator
import re
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

_OPERATORS: dict[object, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    "abs": operator.abs,
    "round": round,
    "math.trunc": math.trunc,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "torch.sym_float": torch.sym_float,
}


def add_guards(original: Any, functional: Any) -> None:
    """`functional` is what `run_decompositions` made of `original`, without its guards."""
    lines = [x for x in getattr(original, "_guards_code", ()) if not re.search(r"\.st\w+\(", x)]
    if lines:  # Strides and storage offsets mean nothing to a program.
        assert_lines(functional.graph, lines, _inputs_by_name(functional))


def assert_lines(graph: Any, lines: Sequence[str], inputs: dict[str, Any]) -> None:
    """Start a graph with an assertion of each line, in which `L` stands for `inputs`."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for line in lines:
            try:
                holds = _node_for(ast.parse(line, mode="eval").body, graph, inputs)
            except (LookupError, SyntaxError, TypeError):
                warnings.warn(f"planish cannot check the model's guard {line!r}", stacklevel=1)
            else:
                message = f"the model was exported for sizes at which {line}"
                graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message))


def _inputs_by_name(program: Any) -> dict[str, Any]:
    """Return the placeholders, nested as the arguments of `forward` are."""
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    flat = [node for node, spec in pairs if spec.target is None]
    arguments, keywords = tree_unflatten(flat, program.call_spec.in_spec)
    inputs = {"flat_args": flat, **keywords}
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    for name, argument in zip(names, arguments, strict=False):
        inputs[name] = argument
        starred = re.fullmatch(r"(.+)_\d+", name)
        if starred and starred[1] not in names:
            inputs.setdefault(starred[1], []).append(argument)
    return inputs


def _node_for(tree: ast.expr, graph: Any, inputs: dict[str, Any]) -> Any:
    def of(inner: ast.expr) -> Any:
        return _node_for(inner, graph, inputs)

    def call(key: object, *operands: Any) -> Any:
        """The node's traced value is only an example of its type."""
        target = _OPERATORS[key]
        kinds = (type(x.meta["val"] if isinstance(x, torch.fx.Node) else x) for x in operands)
        examples = [1 if kind is torch.SymInt else kind(1) for kind in kinds]
        node = graph.call_function(target, operands)
        node.meta["val"] = target(*examples)
        return node

    match tree:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id="L"):
            return inputs
        case ast.Subscript(value=ast.Call(func=ast.Attribute(value=tensor, attr="size"))):
            size = graph.call_function(torch.ops.aten.sym_size.int, (of(tensor), of(tree.slice)))
            size.meta["val"] = 1
            return size
        case ast.Subscript():
            return of(tree.value)[of(tree.slice)]
        case ast.Attribute() if tree.attr in getattr(owner := of(tree.value), "_fields", ()):
            return getattr(owner, tree.attr)
        case ast.UnaryOp():
            return call(type(tree.op), of(tree.operand))
        case ast.BinOp():
            return call(type(tree.op), of(tree.left), of(tree.right))
        case ast.Compare(ops=[op], comparators=[right]):
            return call(type(op), of(tree.left), of(right))
        case ast.BoolOp():
            return reduce(lambda a, b: call(type(tree.op), a, b), map(of, tree.values))
        case ast.Call(args=[operand]):
            return call(ast.unparse(tree.func), of(operand))
        case ast.Call():
            return reduce(lambda a, b: call(ast.unparse(tree.func), a, b), map(of, tree.args))
    raise SyntaxError
