"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest

from planish.jit.devices import open_device


@pytest.fixture
def gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
        return open_device("cuda")


@pytest.fixture
def card(gpu):
    if gpu.hardware.target.interpreted:
        pytest.skip("needs a GPU")
    return gpu


@pytest.fixture
def check_every_plan(gpu, monkeypatch):
    """Like `Built.check`, but for each of the plans that a race or an estimate could choose."""
    from planish.backends.gpu import choices, schedules

    def check(source, *calls, tolerance):
        counts = [1]

        def only_one(job):
            plans = schedules.candidates_for(job)
            counts.append(len(plans))
            return [plans[turn % len(plans)]]

        monkeypatch.setattr(choices, "candidates_for", only_one)
        turn = 0
        while turn < max(counts):
            source.check(*calls, device=gpu, tolerance=tolerance)
            turn += 1
        return turn

    return check
