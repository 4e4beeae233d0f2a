"""A pipeline goes on matching eager mode through what its users do all day."""

import diffusers
import numpy as np
import pytest
import torch
import transformers
from support.pytorch import counting_compiles, fresh_inference

import planish

WIDTH = 8
LAYER = "unet.up_blocks.0.attentions.0.transformer_blocks.0.attn1.to_v"


def small_pipeline():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(WIDTH,),
        layers_per_block=0,
        norm_num_groups=4,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        down_block_types=("DownBlock2D",),
        mid_block_type=None,
        up_block_types=("CrossAttnUpBlock2D",),
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8}
    vision = transformers.CLIPVisionConfig(
        num_hidden_layers=1, num_attention_heads=1, image_size=8, patch_size=4, **sizes
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        unet=unet.eval(),
        image_encoder=transformers.CLIPVisionModelWithProjection(vision).eval(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        text_encoder=None,
        tokenizer=None,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def ip_adapter():
    projection = {"proj.weight": torch.randn(4 * WIDTH, 8), "proj.bias": torch.randn(4 * WIDTH)}
    projection |= {"norm.weight": torch.ones(WIDTH), "norm.bias": torch.zeros(WIDTH)}
    layers = {f"1.to_{part}_ip.weight": torch.randn(WIDTH, WIDTH) for part in "kv"}
    return {"image_proj": projection, "ip_adapter": layers}


def lora():
    shapes = {"A": (2, WIDTH), "B": (WIDTH, 2)}
    return {f"{LAYER}.lora_{half}.weight": torch.randn(shape) for half, shape in shapes.items()}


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
