"""Has Dynamo pass a graph the modules that hold its weights, in place of the weights.

Its bytecode would look each weight up on every call.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch._dynamo import source as sources
from torch._dynamo import symbolic_convert
from torch._dynamo.eval_frame import innermost_backend

from planish.integrations.torch.lookups import Lookups, Step, are_dicts_versioned
from planish.integrations.torch.tracing import TupleRun

_TABLES = ("_modules", "_parameters", "_buffers")
_FEWEST_WEIGHTS = 8


def is_called_by_dynamo(backend: Callable[..., Any], graph: Any) -> bool:
    """Any other caller, such as a back end that wraps this one, may still need the graph."""
    output = getattr(getattr(symbolic_convert.tls, "current_tx", None), "output", None)
    if output is None or output.graph is not graph.graph or output.shape_env.specializations:
        return False
    return getattr(innermost_backend(output.compiler_fn), "compiler_fn", None) is backend


def taking_modules(graph: Any, run: TupleRun) -> Callable[..., Any] | None:
    """Change the graph's inputs, so that it can no longer run, and return a function of them.

    Return None if that would gain nothing.
    """
    inputs = graph.graph.find_nodes(op="placeholder")
    paths = {node: _path_to(node.meta["grapharg"].source) for node in inputs}
    weights = [node for node in inputs if paths[node][1] and node.meta["grapharg"].is_tensor]
    roots = {paths[node][0].name: node for node in weights}
    if len(weights) - len(roots) < _FEWEST_WEIGHTS or not are_dicts_versioned():
        return None
    numbers = {node: n for n, node in enumerate(x for x in inputs if x not in weights)}
    starts = {name: len(numbers) + n for n, name in enumerate(roots)}
    count, steps = len(numbers) + len(starts), dict[Step, int]()
    for node in weights:
        root, path = paths[node]
        numbers[node] = starts[root.name]
        for table, key in path:
            numbers[node] = steps.setdefault(Step(numbers[node], table, key), count + len(steps))
    find = Lookups(count, [*steps], [numbers[node] for node in inputs]).find

    with graph.graph.inserting_before(inputs[-1].next):
        for name, node in roots.items():
            module = graph.graph.placeholder(f"module_{starts[name]}")
            module.meta["grapharg"] = argument = copy.copy(node.meta["grapharg"])
            argument.source = paths[node][0]
    for node in weights:
        node.replace_all_uses_with(module)
        graph.graph.erase_node(node)
    return lambda *given: run(find(given))


def _path_to(source: Any) -> tuple[Any, list[tuple[str, str]]]:
    """Return a module's source, and the tables and keys that lead from it to this one."""
    inner = source
    while isinstance(inner, sources.NNModuleSource):  # These only say how to guard.
        inner = inner.base
    if type(inner) is sources.DictGetItemSource and type(inner.index) is str:
        table = inner.base
        if isinstance(table, sources.AttrSource) and table.member in _TABLES:
            root, path = _path_to(table.base)
            return root, [*path, (table.member, inner.index)]
    return source, []
