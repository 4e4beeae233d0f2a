"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from functools import partial

from planish.frontends.onnx.registry import operator
from planish.ir.scalar import Op
from planish.ops import elementwise

for _name, _op in {"Add": Op.add, "Sub": Op.sub, "Mul": Op.mul}.items():
    operator(_name, since=7)(partial(elementwise.apply, _op))
operator("Div", since=7)(elementwise.divide)
operator("Pow", since=7)(elementwise.power)
