"""Reads the nodes of a `-symbol.json` file, and names their outputs as MXNet does."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import replace
from typing import Any

from planish.errors import ModelError
from planish.frontends.dataflow.model import Node, Use
from planish.frontends.mxnet.registry import REGISTRY

VARIABLE = "null"

_HINTS = frozenset(
    [
        *("workspace", "cudnn_off", "cudnn_tune", "ctx", "ctx_group", "force_mirroring"),
        *("mirror_stage", "lr_mult", "wd_mult", "momentum", "use_global_stats", "sparse_grad"),
        *("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha"),
        *("valid_thresh", "num_args"),
    ]
)
"""Attributes that serve only training or tuning, or say what the inputs show anyway."""
_WORDS = {"None": None, "True": True, "true": True, "False": False, "false": False}
_SPLITS = ("SliceChannel", "split", "_split_v2")


def read_symbol(data: memoryview) -> tuple[dict[str, Node], list[Use]]:
    """Return the nodes by label, and the outputs."""
    try:
        document = json.loads(bytes(data))
        if document.get("attrs", {}).get("is_np_shape", ["int", 0])[1]:
            raise ModelError("a symbol with NumPy's semantics (is_np_shape) is not supported")
        nodes: dict[str, Node] = {}
        labels: dict[int, str] = {}
        for number, entry in enumerate(document["nodes"]):
            node = _node(entry, labels)
            first = nodes.setdefault(node.label, node)
            if first is not node and not first.operator == node.operator == VARIABLE:
                node = replace(node, label=f"{node.label}#{number}")  # Names need not differ.
                nodes[node.label] = node
            labels[number] = node.label
        return nodes, [_use(head, labels) for head in document["heads"]]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(
            f"it is truncated or damaged, or is not a symbol ({type(error).__name__}: {error})"
        ) from None


def _use(entry: Any, labels: dict[int, str]) -> Use:
    node, output = entry[:2]
    if not isinstance(output, int) or output < 0:
        raise ValueError(f"{output!r} is not the number of an output")
    return Use(labels[node], output)


def _node(entry: Any, labels: dict[int, str]) -> Node:
    name, operator = entry["name"], entry["op"]
    if not isinstance(name, str) or not isinstance(operator, str):
        raise TypeError("the name and the operator of a node are strings")
    spelt = entry.get("param", {}) | entry.get("attr", {}) | entry.get("attrs", {})
    attributes = {
        key: _value(value)
        for key, value in spelt.items()
        if operator == VARIABLE or not (key in _HINTS or re.match("__|.*_(lr|wd)_mult", key))
    }
    return Node(name, operator, [_use(each, labels) for each in entry["inputs"]], attributes)


def _value(spelt: str) -> Any:
    spelt = spelt.strip()
    if listed := re.fullmatch(r"[(\[]([^()\[\]]*)[)\]]", spelt):
        return [_value(item) for item in listed[1].split(",") if item.strip()]
    with contextlib.suppress(ValueError):
        return int(spelt.removesuffix("L"))
    with contextlib.suppress(ValueError):
        return float(spelt)
    return _WORDS.get(spelt, spelt)


def output_name(node: Node, number: int) -> str:
    """As `list_outputs` gives it."""
    if node.operator == VARIABLE:
        return node.label
    if number < len(names := REGISTRY.output_names.get(node.operator, ())):
        return f"{node.label}_{names[number]}"
    sorts_indices = node.operator == "topk" and node.attributes.get("ret_typ") in ("value", "both")
    is_numbered = number or sorts_indices or node.operator in (*_SPLITS, "sort")
    return f"{node.label}_output{number if is_numbered else ''}"
