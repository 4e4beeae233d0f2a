"""Whole architectures under torch.compile, with no fallback."""

import pytest
import torch
from support import torch_models as models
from support.pytorch import (
    assert_same,
    compiled,
    counting_compiles,
    fresh_inference,
    noting_donations,
)

NAMES = "bert gpt2 llama t5 whisper vit resnet sd15_unet sdxl_unet vae controlnet flux"


@pytest.fixture(autouse=True)
def _inference():
    with fresh_inference():
        yield


@pytest.mark.parametrize("name", NAMES.split())
def test_matches_eager(name):
    model, inputs = getattr(models, name)()
    model.eval()
    assert_same(compiled(model)(**inputs), model(**inputs))


def test_new_lengths_compile_nothing(monkeypatch):
    model = models.bert()[0].eval()
    fast = compiled(model, dynamic=True)
    fast(**models.tokens(2, 7))
    with counting_compiles(monkeypatch) as compiles:
        for inputs in (models.tokens(3, 19), models.tokens(5, 4)):
            assert_same(fast(**inputs), model(**inputs))
    assert not compiles


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, monkeypatch):
    model, inputs = models.llama()
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache}
    settings |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    expected = model.eval().generate(**inputs, **settings)
    model.forward = compiled(model.forward)
    donations = noting_donations(monkeypatch)
    actual = model.generate(**inputs, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)
    if cache == "static":  # After the prompt and two steps, no call needs its checks.
        assert donations[1:] == [2 * model.config.num_hidden_layers] * 2
