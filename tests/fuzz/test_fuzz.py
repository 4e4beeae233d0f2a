"""A seeded share of what campaign.py runs."""

import pytest
from fuzz import files, graphs


@pytest.mark.parametrize("seed", range(200))
def test_a_random_model_matches_both_oracles(seed):
    graphs.check(seed)


@pytest.mark.parametrize("kind", dict.fromkeys(files.KINDS), ids=lambda kind: kind.__name__)
def test_a_damaged_file_is_read_or_refused(kind):
    seeds = [seed for seed in range(2000) if files.KINDS[seed % len(files.KINDS)] is kind]
    taken = sum(map(files.check, seeds))
    assert taken < len(seeds) * 0.8
    assert taken > len(seeds) * 0.02 or kind is files.saved_program
