import itertools
import operator
import random

import pytest

from planish.ir import dims, row_major
from planish.ir.dims import Index, Symbol
from planish.ir.terms import substitute

A, B = Symbol("a", False), Symbol("b", False)
VARIABLES = [A, B, Index(0, A), Index(1, B), Index(2, 6), Index(3, A * 4)]
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]


def random_dim(rng, depth):
    """Return a dim, and a function that computes it with no simplification."""
    if depth == 0:
        leaf = rng.choice([*VARIABLES, rng.randint(-3, 12)])
        return leaf, lambda at: at.get(leaf, leaf)
    left, of_left = random_dim(rng, depth - 1)
    if rng.random() < 0.4:
        divisor = rng.choice([2, 3, 4, 6, 12, A, B, A * 2, A * B, A + B])
        ours, true = rng.choice([(dims.floordiv, operator.floordiv), (dims.mod, operator.mod)])
        return ours(left, divisor), lambda at: true(of_left(at), substitute(divisor, at))
    right, of_right = random_dim(rng, rng.randrange(depth))
    ours, true = rng.choice(OPERATIONS)
    return ours(left, right), lambda at: true(of_left(at), of_right(at))


@pytest.mark.parametrize("seed", range(10))
def test_simplification_and_proofs_agree_with_plain_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(60):
        dim, compute = random_dim(rng, rng.randint(1, 4))
        proved = dims.is_nonnegative(dim)
        for _ in range(12):
            at = {A: rng.randint(1, 5), B: rng.randint(1, 5)}
            at |= {i: rng.randrange(dims.evaluate(i.extent, at)) for i in VARIABLES[2:]}
            assert substitute(dim, at) == substitute(dims.recombine(dim), at) == compute(at)
            assert not proved or compute(at) >= 0


@pytest.mark.parametrize("shape", list(itertools.permutations([A, A + B, 12])))
def test_a_reshape_and_its_inverse_cancel(shape):
    index = dims.axes(shape)
    assert row_major.unflatten(row_major.flatten(index, shape), shape) == index


def test_splitting_a_position_and_joining_it_cancels():
    [position] = dims.axes([A * B * 5])
    assert row_major.flatten(row_major.unflatten(position, [A, B, 5]), [A, B, 5]) is position


def test_a_vector_inside_one_head_is_contiguous():
    vector, lane = dims.axes([48, 16])
    column = vector * 16 + lane
    assert dims.stride_along(column // 64 * 1000 + column % 64, lane) == 1
    assert dims.stride_along(column // 24, lane) is None


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match="not known until run time"):
        bool(A)


def test_an_axis_shortened_by_strides_is_not_taken_to_be_empty():
    samples = dims.Symbol("samples", False)
    assert dims.estimate(samples // 2) == 16
    assert dims.estimate(dims.maximum((samples + 240) // 320 - 1, 0)) == 7
