"""What `planish inspect --ir` shows."""

from support.built import Built
from support.kernels import dense, relu

from planish.backends.cpu.dots import SparseDot
from planish.backends.cpu.pipeline import pipeline
from planish.executable.cpu.target import named_target
from planish.ir.printer import format_graph
from planish.ir.reductions import anchor_of
from planish.rewrite.driver import optimise


def test_a_dot_with_a_third_operand_shows_all_three():
    graph, _ = Built(lambda x: dense(relu(dense(x, 256)), 256), x=[256, 256]).build()
    graph = optimise(graph, pipeline(named_target("cascadelake")))
    assert isinstance(anchor_of(graph.nodes[-1].nodes[-1].body), SparseDot)
    *_, last = (line for line in format_graph(graph).splitlines() if "dot(" in line)
    assert last.partition(" for ")[0].count("], ") == 2
    assert " until " not in last
