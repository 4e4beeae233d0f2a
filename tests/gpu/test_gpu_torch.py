"""torch.compile on the GPU back end. With no card, CPU tensors go to Triton's interpreter."""

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_and_sizes_change(gpu, monkeypatch, freeze):
    from support.pytorch import assert_same, compiled, fresh_inference

    from planish.integrations.torch import part

    place = gpu.hardware.place
    if place.type == "cpu":
        monkeypatch.setattr(part, "open_like", lambda _: gpu)
    with fresh_inference():
        conv = torch.nn.Conv2d(3, 16, 3).to(place)

        def function(x, scale):
            y = conv(x).relu() * scale
            attended = torch.nn.functional.scaled_dot_product_attention(*[y.transpose(1, 3)] * 3)
            return y, attended.contiguous(), torch.arange(x.shape[0], device=place)

        fast = compiled(function, dynamic=True, freeze=freeze)
        for batch in (2, 4, 4, 4):
            x = torch.randn(batch, 3, 5, 6, device=place).to(memory_format=torch.channels_last)
            conv.weight.mul_(0.9)
            assert_same(fast(x, 1 / batch), function(x, 1 / batch), error=1e-2)
        for _ in range(2):  # The second takes the address that the weight had at the last call.
            conv.weight.data = conv.weight.data * 2
        for _ in range(3):
            assert_same(fast(x, 0.3), function(x, 0.3), error=1e-2)
