"""A pipeline goes on matching eager mode through what its users do all day."""

import numpy as np
import pytest
import torch
from support.pipelines import WIDTH, ip_adapter, lora, small_pipeline
from support.pytorch import counting_compiles, fresh_inference

import planish


def test_adapters_and_resolutions(monkeypatch):
    with fresh_inference():
        pipeline = planish.accelerate(small_pipeline(), fallback=False)
        prompt, negative = torch.randn(2, 1, 5, WIDTH)
        images, seen = torch.randn(2, 1, 3, 8, 8), []

        def make(image, size):
            return pipeline(
                prompt_embeds=prompt,
                negative_prompt_embeds=negative,
                ip_adapter_image=image,
                height=size,
                width=size,
                num_inference_steps=2,
                generator=torch.Generator().manual_seed(0),
                output_type="np",
            ).images

        def check(image, size=8):
            """Return how often it compiled."""
            with counting_compiles(monkeypatch) as compiles:
                actual = make(image, size)
            with torch.compiler.set_stance("force_eager"):
                np.testing.assert_allclose(actual, make(image, size), atol=1e-3)
            assert all(abs(actual[:, :8, :8] - old).max() > 3e-3 for old in seen)
            seen.append(actual[:, :8, :8])
            return len(compiles)

        pipeline.load_ip_adapter(
            ip_adapter(), subfolder="", weight_name="", image_encoder_folder=None
        )
        pipeline.load_lora_weights(lora(), adapter_name="style")
        assert check(images[0]) == 2
        pipeline.set_ip_adapter_scale(0.5)
        check(images[0])
        pipeline.set_ip_adapter_scale(0.2)
        assert not check(images[0])
        assert not check(images[1])
        pipeline.load_lora_weights(lora(), adapter_name="style", hotswap=True)
        assert not check(images[1])
        check(images[1], size=16)
        assert not check(images[1], size=24)


def test_only_models_are_accelerated():
    with pytest.raises(planish.PlanishError, match="pipeline"):
        planish.accelerate("a path")
