"""The quick checks of weights notice all that PyTorch would say has changed."""

import pytest
import torch

from planish.integrations.torch import snapshots
from planish.integrations.torch.stamps import Stamp


def _set_data(change):
    return lambda x: setattr(x, "data", change(x.data))


def _move_the_storage(x):
    x.untyped_storage().resize_(1 << 20)


CHANGES = {
    "new memory": _set_data(torch.clone),
    "strides": _set_data(lambda x: x.transpose(0, 1)),
    "sizes": _set_data(lambda x: x[:2]),
    "rank": _set_data(lambda x: x[..., None]),
    "offset": _set_data(lambda x: x.as_strided(x.shape, x.stride(), 1)),
    "type": _set_data(lambda x: x.view(torch.int32)),
    "negated lazily": _set_data(torch._neg_view),
    "the storage's memory": _move_the_storage,
    "swapped": lambda x: torch.utils.swap_tensors(x, x.clone()),
    "in place": lambda x: x[0].add_(1),
}


def weights(rank):
    with torch.inference_mode():
        without_version = torch.ones(2)
    return without_version, torch.ones(4, 3, *[2] * (rank - 2))[:3], torch.ones(0)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("rank", "has_fields"), [(2, True), (6, True), (2, False)])
def test_a_change_is_noticed(change, rank, has_fields, monkeypatch):
    if not has_fields:
        monkeypatch.setattr(snapshots, "_fields", lambda: None)
    tensors = weights(rank)
    stamp, unversioned = Stamp(tensors, versions=True), Stamp(tensors)
    assert stamp.holds(tensors)
    CHANGES[change](tensors[1])
    assert not stamp.holds(tensors)
    assert unversioned.holds(tensors) == (change == "in place")


def test_snapshots_work_with_this_release_of_pytorch():
    tensors = weights(5)
    matches = snapshots.snapshot(tensors, versions=True)
    assert sum(x.sum() for x in tensors)  # Reading them changes nothing.
    assert matches((*tensors,))
    assert not matches(tensors[::-1])


def test_other_objects_for_the_same_memory_are_the_same():
    tensors = weights(2)
    stamp = Stamp(tensors, versions=True)
    for _ in range(3):
        tensors = tuple(x.detach() for x in tensors)
        assert stamp.holds(tensors)
