"""Models that write small parts of a large temporary, one after another."""

from support.built import Built

from planish.ir import dims
from planish.ir.scalar import Op
from planish.ops.core import elementwise, parts, scatter


def _part(x, axis, start, length):
    shape = [length if n == axis else size for n, size in enumerate(x.shape)]

    def element(*index):
        return x[[i + start if n == axis else i for n, i in enumerate(index)]] + 1

    return x.graph.map(shape, x.dtype, element)


def slice_assignments(axis=0, dtype="float32", rows=96):
    """Some slices overlap the ones that they are computed from, and one is written twice."""

    def assign(x):
        y = elementwise.pointwise(lambda a: a * 2, x)
        for start, source, length in [(0, 0, 4), (9, 8, 4), (9, 9, 4), (9, 9, 4), (70, 10, 1)]:
            y = parts.with_slice(y, _part(y, axis, source, length), axis, start, 1)
        return parts.with_slice(y, _part(y, axis, 20, 5), axis, 21, 3)

    return Built(assign, x=(dtype, [rows, 192]))


def scatters(read_again=False):
    """With `read_again`, the result of the second is also needed after the last."""

    def update(x, at):
        steps = [x]
        for op in (None, Op.add, None, Op.max):
            y = steps[-1]
            new = _part(y, 0, 1, at.shape[0])

            steps.append(scatter.scatter(y, new, lambda i, j: (at[i], j), op))
        return elementwise.apply(Op.sub, steps[-1], steps[2]) if read_again else steps[-1]

    return Built(update, x=[40, 24], at=("int64", [3]))


def elements_written(built):
    """Return how many elements the kernels of one call store."""
    return sum(
        dims.estimate(dims.extent_of(node.over))
        if getattr(node, "in_place", False)
        else dims.estimate(node.output.size)
        for node in built.kernels()
    )


def one_write_a_row(shape):
    """Each row gets one element at a fed column, so no two updates meet."""

    def update(x, new, at):
        return scatter.scatter(x, new, lambda *i: (*i[:1], at[i[:1]], *i[1:]))

    rest = [*shape[:1], *shape[2:]]
    return Built(update, x=shape, new=rest, at=("int64", shape[:1]))
