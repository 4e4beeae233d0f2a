"""On a card, the first call autotunes, and later ones replay a CUDA graph."""

import numpy as np
import pytest
from support.updates import scatters, slice_assignments


@pytest.mark.parametrize("axis", [0, 1])
def test_slice_assignments(gpu, axis):
    slice_assignments(axis).check({}, {}, {}, device=gpu)


@pytest.mark.parametrize("read_again", [False, True])
def test_a_chain_of_scatters(gpu, read_again):
    source = scatters(read_again)
    source.check(*[source.feeds() | {"at": np.int64([2, 1, 39])}] * 3, device=gpu)
