"""Every pass of both devices keeps the meaning of random graphs, some of which it changes."""

import pytest
from fuzz import passes
from fuzz.patterns import PATTERNS

from planish.rewrite.driver import name_of

PASSES = [(device, name_of(x)) for device, steps in passes.pipelines(0).items() for x in steps]
NAMES = list(dict.fromkeys(name for _, name in PASSES if name != "quantize_activations"))
"""That pass is lossy, acts only under `quantize=`, and is tested with it."""
ENOUGH_GRAPHS, MOST_SEEDS = 2, 60


@pytest.mark.parametrize("name", NAMES)
def test_a_pass_changes_random_graphs_and_keeps_their_meaning(name):
    wanted = [pair for pair in PASSES if pair[1] == name] * ENOUGH_GRAPHS
    first = MOST_SEEDS * sum(name.encode())
    for seed in range(first, first + MOST_SEEDS):
        for pair in passes.check(seed, PATTERNS.get(name)).intersection(wanted):
            wanted.remove(pair)
        if not wanted:
            break
    assert not wanted, "the pass seldom fires: give it a move in fuzz/patterns.py"


def test_every_pattern_is_for_a_pass():
    assert PATTERNS.keys() <= set(NAMES)
