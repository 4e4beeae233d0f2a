import pytest

from planish.backends.gpu import schedules


@pytest.fixture
def check_every_candidate(gpu, monkeypatch):
    """Like `Built.check`, but for each Triton candidate that the autotuner could choose."""

    def check(source, *calls, tolerance):
        counts = [1]

        def only_one(job):
            candidates = schedules.candidates_for(job)
            counts.append(len(candidates))
            return [candidates[turn % len(candidates)]]

        monkeypatch.setattr("planish.backends.gpu.backend.candidates_for", only_one)
        turn = 0
        while turn < max(counts):
            source.check(*calls, device=gpu, tolerance=tolerance)
            turn += 1
        return turn

    return check
