"""Tiny models of well-known architectures, with random weights, and their inputs."""

import diffusers
import torch
import transformers as hf

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LAYERS |= {"intermediate_size": 48}
_UNET = {
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
}
_UP = {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")}


def tokens(batch=2, length=7):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}


def bert():
    return hf.BertModel(hf.BertConfig(vocab_size=50, **_LAYERS)), tokens()


def gpt2():
    config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    return hf.GPT2LMHeadModel(config), tokens()


def llama():
    config = hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, pad_token_id=0, **_LAYERS)
    return hf.LlamaForCausalLM(config), tokens()


def t5():
    config = hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    return hf.T5Model(config), tokens() | {"decoder_input_ids": torch.randint(50, (2, 4))}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.WhisperConfig(
        vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=10, pad_token_id=0, **halves
    )
    inputs = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens()["input_ids"]}
    return hf.WhisperModel(config), inputs


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=4, **_LAYERS)
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(2, 3, 16, 16)}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


def _denoising():
    return {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 5, 16),
    }


def sd15_unet():
    return diffusers.UNet2DConditionModel(sample_size=8, **_UNET, **_UP), _denoising()


def sdxl_unet():
    model = diffusers.UNet2DConditionModel(
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
        **_UNET,
        **_UP,
    )
    added = {"text_embeds": torch.randn(2, 8), "time_ids": torch.rand(2, 6)}
    return model, _denoising() | {"added_cond_kwargs": added}


def vae():
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return model, {"sample": torch.randn(2, 3, 16, 16)}


def controlnet():
    model = diffusers.ControlNetModel(conditioning_embedding_out_channels=(4, 8), **_UNET)
    for parameter in model.parameters():
        if not parameter.any():  # Its last layers start as zeros, which would hide any fault.
            torch.nn.init.normal_(parameter, std=0.1)
    return model, _denoising() | {"controlnet_cond": torch.randn(2, 3, 16, 16)}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    return model, {
        "hidden_states": torch.randn(1, 16, 4),
        "encoder_hidden_states": torch.randn(1, 5, 16),
        "pooled_projections": torch.randn(1, 8),
        "timestep": torch.tensor([0.05]),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(5, 3),
    }
