"""The quick checks of weights notice all that PyTorch would say has changed."""

import itertools

import pytest
import torch

from planish.integrations.torch import fingerprints
from planish.integrations.torch.fingerprints import Watch, fingerprint_of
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
        monkeypatch.setattr(fingerprints, "_code", lambda: None)
    tensors = weights(rank)
    stamp, unversioned = Stamp(tensors, Watch.version), Stamp(tensors, Watch.address)
    assert stamp.holds(tensors)
    CHANGES[change](tensors[1])
    assert not stamp.holds(tensors)
    assert unversioned.holds(tensors) == (change == "in place")


@pytest.mark.parametrize("rank", [0, 2, 5, 7])
def test_inputs_of_one_layout_and_alignment_have_one_fingerprint(rank):
    fingerprint, memory = fingerprint_of({1: Watch.alignment}), torch.zeros(1000)

    def at(start):
        return fingerprint((None, memory[start:][: 2**rank].view([2] * rank)))

    assert at(0) == at(16) == fingerprint((0, torch.ones([2] * rank))) != 0
    assert at(0) != at(1)


def test_small_layouts_all_differ():
    fingerprint, memory = fingerprint_of({0: Watch.address}), torch.zeros(1000)
    pairs = [*itertools.product(range(8), repeat=2)]
    views = [memory.as_strided(*x) for x in itertools.product(pairs, pairs, range(3))]
    assert len({fingerprint((x,)) for x in views}) == len(views)


def test_what_is_no_plain_tensor_has_no_fingerprint():
    class Other(torch.Tensor):
        pass

    fingerprint = fingerprint_of({0: Watch.version})
    for items in [(), (3,), (torch.ones(2).as_subclass(Other),), (torch.ones(2).to_sparse(),)]:
        assert fingerprint(items) == 0
