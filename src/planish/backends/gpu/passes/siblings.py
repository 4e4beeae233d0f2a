"""Merges matmuls that share their left operand, such as the Q, K and V projections, into one.

Constant weights are stored side by side. Fed ones stay apart, and each column chooses among them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from planish.ir import dims, expr
from planish.ir.dims import Dim, Index, Shape
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Apply, Expr, Load, Value
from planish.ir.graph import Graph, Map, Node
from planish.ir.reductions import Dot
from planish.ir.scalar import Op
from planish.ir.terms import rewrite, substitute
from planish.numerics.quantized_weights import run_length
from planish.rewrite.rewriter import Rewriter
from planish.rewrite.uses import Uses

_MOST_SIBLINGS = 32
_LARGE_WORK = 1 << 37
"""A matmul of so many multiplications is faster alone, but for the two halves of a gate."""
_MOST_FED_SIBLINGS = 3
_LARGE_FED_WORK = 1 << 30
"""From here on TMA or a library, which take one matrix, gain more than a merge would."""
_WIDTH_MULTIPLE = 8
"""Keeps every part aligned for vector loads."""


@dataclass(frozen=True)
class _Linear:
    """x @ weight * scale * row_scale + bias, in terms of the matmul's axes and of `depth`."""

    nodes: tuple[Map, ...]
    """The matmul first."""
    depth: Index
    left: Expr
    weight: Expr
    """A load, or the expression that dequantises one."""
    precision: DType
    scale: Expr | None
    row_scale: Expr | None
    bias: Expr
    is_fed: bool
    row: Shape
    """Which row of the matmul each row of the last node is. A bias may follow a reshape."""

    @property
    def width(self) -> int:
        return dims.estimate(self.nodes[0].output.shape[-1])

    @property
    def parts(self) -> list[Load]:
        return [self.weight] if isinstance(self.weight, Load) else expr.loads_in(self.weight)

    def weight_of(self, parts: Sequence[Expr]) -> Expr:
        new = dict(zip(self.parts, parts, strict=True))
        return rewrite(self.weight, lambda term, _: new.get(term))

    @property
    def family(self) -> object:
        """What siblings have in common."""
        blanks = (
            _blank(number, part.value.dtype, run_length(self.depth, part))
            for number, part in enumerate(self.parts)
        )
        first, last = self.nodes[0].output, self.nodes[-1].output
        types = first.dtype, last.dtype, self.precision, self.scale is None, self.is_fed
        is_large = dims.estimate(first.size * self.depth.extent) >= _LARGE_WORK
        shape = first.shape if is_large else first.shape[:-1]
        return self.left, self.row_scale, self.weight_of([*blanks]), shape, types


@cache
def _blank(_number: int, dtype: DType, _run: int) -> Expr:
    return Load(Value(dtype, ()), (), TRUE)


def merge_sibling_matmuls(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    families: dict[object, list[_Linear]] = defaultdict(list)
    for node in graph.nodes:
        linear = _linear(node, rewriter) if isinstance(node, Map) else None
        if linear is not None and rewriter.pinned.isdisjoint(x.output for x in linear.nodes):
            families[linear.family].append(linear)

    before: dict[Node, list[Map]] = {}
    for family in families.values():
        most = _MOST_FED_SIBLINGS if family[0].is_fed else _MOST_SIBLINGS
        for start in range(0, len(family) - 1, most):
            siblings = family[start : start + most]
            before[siblings[0].nodes[0]] = _merged(siblings, rewriter)
    if not before:
        return graph
    # Weights go first, for a later sibling's may be made after the first sibling.
    nodes = sorted(graph.nodes, key=lambda node: rewriter.weights.isdisjoint(node.outputs))
    return rewriter.with_nodes(x for node in nodes for x in (*before.get(node, ()), node))


def _linear(node: Map, uses: Uses) -> _Linear | None:
    dot, output = node.body, node.output
    if not isinstance(dot, Dot) or len(dot.over) > 1 or output in uses.weights or not output.shape:
        return None
    column, width, depth = node.axes[-1], output.shape[-1], Index(-1, dot.extent)
    if not isinstance(width, int) or width % _WIDTH_MULTIPLE or not isinstance(dot.extent, int):
        return None

    left, weight = (substitute(x, {dot.over[0]: depth}) for x in (dot.left, dot.right))
    is_small = dims.estimate(output.size * dot.extent) < _LARGE_FED_WORK
    is_fed = is_small and dot.precision.bits >= 16 and _is_input(weight, uses)

    def is_weight(x: Expr, *indices: object) -> bool:
        return x.variables <= {*indices} and (_is_input(x, uses) if is_fed else uses.is_weight(x))

    if not is_weight(weight, depth, column) or len(weight.variables) < 2:
        return None
    gathers = any(expr.loads_in(*load.children) for load in expr.loads_in(weight))
    if column in left.variables or depth not in left.variables or gathers:
        return None
    nodes = [node]
    makers = (uses.graph.producers.get(load.value) for load in expr.loads_in(left))
    made_before = {value for maker in makers if maker for value in maker.inputs}

    def is_by_column(x: Expr) -> bool:
        return is_weight(x, column)

    def is_by_row(x: Expr) -> bool:
        return isinstance(x, Load) and x.value in made_before and column not in x.variables

    def next_factor(suits: Callable[[Expr], bool]) -> Expr | None:
        """If the last node's only user multiplies it by what suits, take that node in."""
        last = nodes[-1].output
        match uses.users[last]:
            case [Map(body=Apply() as body) as user] if body.op is Op.mul:
                own = expr.cast(expr.load(last, node.axes), body.dtype)
                other = body.operands[body.operands[0] is own]
                fits = user.output.shape == last.shape and body.dtype.is_float
                if own in body.operands and fits and suits(other):
                    nodes.append(user)
                    return other
        return None

    scale = next_factor(is_by_column) if dot.precision.bits == 8 else None
    row_scale = None if scale is None else next_factor(is_by_row)
    if not nodes[-1].output.dtype.is_float:
        return None
    bias: Expr = expr.const(-0.0, nodes[-1].body.dtype)
    row = node.axes[:-1]
    if (found := _bias_after(nodes[-1].output, column, uses)) and is_by_column(found[1]):
        user, bias, row = found
        nodes.append(user)
    operands = left, weight, dot.precision, scale, row_scale, bias
    return _Linear(tuple(nodes), depth, *operands, is_fed, row)


def _bias_after(value: Value, column: Dim, uses: Uses) -> tuple[Map, Expr, Shape] | None:
    """Return a value's only user if that adds a vector, the vector, and the row that it reads."""
    match uses.users[value]:
        case [Map(body=Apply(op=Op.add) as body) as user] if body.dtype.is_float:
            if user.output.shape[-1:] == value.shape[-1:]:
                row = next(x for x in user.loads if x.value is value).index[:-1]
                last = user.axes[-1]
                own = expr.cast(expr.load(value, [*row, last]), body.dtype)
                bias = body.operands[body.operands[0] is own]
                if own in body.operands and bias.variables <= {last}:
                    return user, substitute(bias, {last: column}), row
    return None


def _is_input(x: Expr, uses: Uses) -> bool:
    return isinstance(x, Load) and x.mask is TRUE and x.value in uses.graph.inputs


def _merged(siblings: Sequence[_Linear], rewriter: Rewriter) -> list[Map]:
    """Return the nodes of the wide matmul, and make each sibling a view of it."""
    first, bodies = siblings[0], dict[Value, Expr]()
    *starts, width = accumulate((sibling.width for sibling in siblings), initial=0)
    shape = (*first.nodes[0].output.shape[:-1], width)
    axes, depth = dims.axes(shape), dims.indices_in(dims.fresh_indices([first.depth.extent]))

    def chosen(parts: Sequence[Expr]) -> Expr:
        *earlier, result = (
            substitute(part, {x.nodes[0].axes[-1]: axes[-1] - start, first.depth: depth[0]})
            for x, start, part in zip(siblings, starts, parts, strict=True)
        )
        for part, end in [*zip(earlier, starts[1:], strict=True)][::-1]:
            result = expr.branch(expr.less(axes[-1], end), part, result)
        return result

    def joined(parts: Sequence[Expr], dtype: DType) -> Expr:
        """Store the parts side by side, and return the load that stands for them."""
        if first.is_fed:
            return chosen(parts)
        run = run_length(first.depth, *parts)
        value = Value(dtype, (width, dims.ceildiv(first.depth.extent, run)))
        column, number = dims.axes(value.shape)
        bodies[value] = expr.const(0, dtype)
        for sibling, start, part in zip(siblings, starts, parts, strict=True):
            at: dict[Dim, Dim] = {sibling.nodes[0].axes[-1]: column - start}
            part = substitute(part, at | {first.depth: number * run})
            inside = expr.in_range([column - start], [sibling.width])
            bodies[value] = expr.select(inside, expr.only_if(inside, part), bodies[value])
        return expr.load(value, [axes[-1], depth[0] // run])

    alike = zip(*(sibling.parts for sibling in siblings), strict=True)
    weight = first.weight_of([joined(parts, parts[0].value.dtype) for parts in alike])
    matmul, total = (Value(first.nodes[n].output.dtype, shape) for n in (0, -1))
    left = substitute(first.left, {first.depth: depth[0]})
    bodies[matmul] = Dot(depth, left, weight, first.precision)
    result = expr.cast(expr.load(matmul, axes), total.dtype.compute)
    if scales := [sibling.scale for sibling in siblings if sibling.scale is not None]:
        result *= joined(scales, result.dtype)
    if first.row_scale is not None:
        result *= first.row_scale
    if any(sibling.bias is not expr.const(-0.0, result.dtype) for sibling in siblings):
        # cuBLASLt adds a bias only if it is stored as the result is.
        biases = [sibling.bias for sibling in siblings]
        is_stored_so = all(expr.cast(bias, total.dtype) is bias for bias in biases)
        result += joined(biases, total.dtype if is_stored_so else result.dtype)
    bodies[total] = result
    for sibling, start in zip(siblings, starts, strict=True):
        last = sibling.nodes[-1]
        rewriter.inline(Map(last.output, expr.load(total, [*sibling.row, last.axes[-1] + start])))
    origins = tuple(dict.fromkeys(o for s in siblings for x in s.nodes for o in x.origins))
    return [Map(value, body, origins=origins) for value, body in bodies.items()]
