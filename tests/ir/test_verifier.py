from dataclasses import replace

import pytest

from planish.ir import dims, expr
from planish.ir.control import If
from planish.ir.dims import Symbol
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Load, Value
from planish.ir.graph import Graph, Map, Requirement, Scatter, Segment
from planish.ir.reductions import reduce
from planish.ir.scalar import Op
from planish.ir.verifier import InvalidGraphError
from planish.rewrite.driver import optimise

N, M = Symbol("n", False), Symbol("m", False)
X, Y, T = (Value(DType.float32, (N, 4)) for _ in range(3))
OTHER = Value(DType.float32, (M,))
ROW, COLUMN = dims.axes(X.shape)


def x(row=ROW, column=COLUMN, mask=TRUE):
    return expr.load(X, [row, column], mask)


def graph_of(*nodes, **more):
    return Graph((X, OTHER), nodes, (Y,), **more)


COPY = graph_of(Map(Y, x()))
FAULTS = {
    "int64 is stored as float32": [Map(Y, expr.position(ROW))],
    "add of mixed types": [Map(Y, Apply(Op.add, (x(), expr.position(ROW))))],
    "wrong rank": [Map(Y, Load(X, (ROW,), TRUE))],
    "no loop runs over": [Map(Y, x(column=dims.Index(1, 3)))],
    "read before it is computed": [Map(Y, expr.load(T, [ROW, COLUMN])), Map(T, x())],
    "computed twice": [Map(Y, x()), Map(Y, -x())],
    "never computed": [Map(T, x())],
    "used before it is bound": [Map(Y, x() * Symbol("unknown", False))],
    r"i1 \+ 1 can be outside \[0, 4\)": [Map(Y, x(column=COLUMN + 1))],
    r"i0 - 1 can be outside \[0, n\)": [Map(Y, x(ROW - 1, mask=expr.less(0, COLUMN)))],
    r"can be outside \[0, m\)": [Map(Y, expr.load(OTHER, [ROW]))],
    "can be outside": [Map(Y, reduce(Op.add, [2], lambda k: x(column=COLUMN + k)))],
    "4 can be outside": [Scatter(Y, x(), (), (0, 4), x(0, 0), TRUE, None)],
    "a value is read before": [Segment((Map(T, x()),), ()), Map(Y, expr.load(T, [ROW, COLUMN]))],
    "branch's outputs differ": [If((Y,), TRUE, Graph((), (), (X,)), Graph((), (), (OTHER,)))],
}


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setenv("PLANISH_VERIFY", "1")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_pass_that_breaks_a_graph_is_named(fault):
    def careless(graph):
        return replace(graph, nodes=tuple(FAULTS[fault]))

    with pytest.raises(InvalidGraphError, match=f"^careless made an invalid graph: .*{fault}"):
        optimise(COPY, [replace, careless, replace])


def test_a_pass_may_not_change_the_outputs():
    with pytest.raises(InvalidGraphError, match="outputs have changed"):
        optimise(COPY, [lambda graph: replace(graph, outputs=(OTHER,))])


def test_an_imported_graph_is_checked_too():
    with pytest.raises(InvalidGraphError, match=r"^the front end"):
        optimise(graph_of(Map(T, x())), [])


def test_a_mask_or_a_requirement_keeps_an_index_in_bounds():
    shifted = graph_of(Map(Y, x(ROW - 1, mask=expr.less(0, ROW))))
    assert optimise(COPY, [lambda _: shifted]) is shifted
    equal = graph_of(Map(Y, x()), requirements=(Requirement(expr.equal(N, M), ""),))
    crossed = replace(equal, nodes=(Map(Y, expr.load(OTHER, [ROW])),))
    assert optimise(equal, [lambda _: crossed]) is crossed
