import numpy as np
import pytest
from support.arrays import noise
from support.one_node import OneNode

import planish
from planish import PlanishError


def as_pairs(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize(
    ("size", "length", "fed"),
    [(12, 7, [0, 1]), (5, 9, [0]), (1, 1, [0]), (1000, 1200, [0]), (521, 521, [0])],
)
@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("onesided", [0, 1])
def test_transforms(size, length, fed, inverse, onesided):
    x = noise(size, 3, 1 if onesided and not inverse else 2)
    z = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    function = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    want = function(z, length, axis=0)
    want = want[..., None] if inverse and onesided else as_pairs(want)
    settings = {"inverse": inverse, "onesided": onesided, "fed": fed, "free": [1]}
    [got] = OneNode("DFT", x, np.int64(length), np.int64(0), **settings).run()
    np.testing.assert_allclose(got, want, atol=2e-6 * abs(want).max())


def test_a_long_transform_needs_no_square_table():
    x = noise(1, 1 << 18, 1)
    [got] = OneNode("DFT", x).run()
    np.testing.assert_allclose(got, as_pairs(np.fft.fft(x[..., 0])), atol=5e-3)


def test_frames_of_a_signal_of_any_length():
    inputs = noise(2, 100, 1), np.int64(7), noise(20)
    OneNode("STFT", *inputs, free=[0, 1]).check(atol=1e-4)
    with pytest.raises(PlanishError, match="frames of 20 every 7 from 19 samples"):
        OneNode("STFT", noise(2, 19, 1), *inputs[1:], free=[0, 1]).run()


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(name):
    OneNode(name, np.int32(13), periodic=0).check()


def test_mel_filters():
    sizes, edges = np.int64([40, 400, 16000]), np.float32([20, 7600])
    OneNode("MelWeightMatrix", *sizes, *edges, fed=range(5)).check()


def test_one_program_takes_any_length():
    program = planish.compile(OneNode("DFT", noise(2, 8, 2), free=[1]).model)
    for length in (1, 2, 97, 400, 1024, 2 * 1009, 4099):
        x = noise(2, length, 2)
        want = as_pairs(np.fft.fft(x[..., 0] + 1j * x[..., 1]))
        np.testing.assert_allclose(program.run({"x0": x})["y0"], want, atol=2e-6 * abs(want).max())
    assert len(program._variants) == 1


def test_a_long_prime_length_in_float64():
    x = np.float64(noise(1, 10007, 1))
    [got] = OneNode("DFT", x, onesided=1).run()
    np.testing.assert_allclose(got, as_pairs(np.fft.rfft(x[..., 0])), rtol=0, atol=1e-11)
