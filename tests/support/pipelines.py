"""A tiny Stable Diffusion pipeline, and adapters for it."""

import diffusers
import torch
import transformers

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
