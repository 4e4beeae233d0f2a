"""Has a part take the counters that it changes as one tensor, and give them back as one.

A static KV cache counts each layer's tokens in a tensor of its own. Apart, each costs a launch to
update it, and two more to copy it back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

aten = torch.ops.aten

_FEWEST = 3


def read_counters(*counters: Any) -> Any:
    return torch.stack(counters)


def write_counters(stacked: Any, *counters: Any) -> None:
    torch._foreach_copy_(counters, stacked.unbind())


def stack_counters(graph: Any) -> None:
    """Change in place a functional graph, which ends with a `copy_` to each changed input."""
    groups = defaultdict(list)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if _is_of_a_counter(copy):
            groups[copy.meta["val"].dtype, copy.meta["val"].device].append(copy)
    for copies in groups.values():
        if len(copies) >= _FEWEST:
            _stack(graph, copies)


def _is_of_a_counter(copy: Any) -> bool:
    """Only arithmetic may read it, for a view must share the input's own memory."""
    old, new = (node.meta["val"] for node in copy.args[:2])
    is_alike = old.ndim == new.ndim == 0 and (old.dtype, old.device) == (new.dtype, new.device)
    readers = (user for user in copy.args[0].users if user is not copy)
    is_plain = all(torch.Tag.pointwise in getattr(x.target, "tags", ()) for x in readers)
    is_computed = copy.args[0].op == "placeholder" and copy.args[1].op == "call_function"
    return is_alike and is_plain and is_computed and not copy.users


def _stack(graph: Any, copies: Sequence[Any]) -> None:
    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        node = graph.call_function(function, arguments)
        with olds[0].meta["val"].fake_mode:
            node.meta["val"] = function(*map_arg(arguments, lambda x: x.meta["val"]))
        return node

    olds, news = ([copy.args[side] for copy in copies] for side in (0, 1))
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        stacked = call(read_counters, *olds)
        for at, old in enumerate(olds):
            item = call(aten.select.int, stacked, 0, at)
            old.replace_all_uses_with(item, lambda user: user is not stacked)
    with graph.inserting_before(max(news).next):
        updated = call(aten.cat.default, [call(aten.unsqueeze.default, x, 0) for x in news])
    with graph.inserting_before(graph.output_node()):
        graph.call_function(write_counters, (updated, *olds))
    for copy in copies:
        graph.erase_node(copy)
