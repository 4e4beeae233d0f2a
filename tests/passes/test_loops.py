"""A loop whose trips are independent becomes one map."""

import pytest
from support.built import Built, weight

from planish.ir.control import Loop
from planish.ir.scalar import Op
from planish.ops.core import control, elementwise, reduction


@pytest.mark.parametrize("changes", [False, True])
def test_distances_to_each_neighbour(changes):
    def step(x, neighbour):
        gap = elementwise.apply(Op.sub, x, neighbour)
        return [gap if changes else x, reduction.reduce(Op.add, gap, [1], before=abs, keep=False)]

    def graph(x):
        carried, stacked = control.scan([x], [weight(x, 7, 20)], step)
        return [*carried, *stacked]

    program = Built(graph, x=["n", 20]).check({"n": 1}, {"n": 19})
    assert any(isinstance(node, Loop) for node in program._variants[0].graph.nodes) == changes
