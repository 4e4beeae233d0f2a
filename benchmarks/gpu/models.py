"""Well-known architectures with random weights, built from their configurations."""

from dataclasses import dataclass
from functools import partial

import diffusers
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode


class Positional(torch.nn.Module):
    """Calls a model with keywords, and keeps one of its outputs."""

    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *values):
        return self.model(**dict(zip(self.names, values, strict=True)))[self.output]


class Decoding(torch.nn.Module):
    def __init__(self, autoencoder):
        super().__init__()
        self.decoder = torch.nn.Sequential(autoencoder.post_quant_conv, autoencoder.decoder)

    def forward(self, latents):
        return {"sample": self.decoder(latents)}


class WithAddedConditions(torch.nn.Module):
    """SDXL's UNet takes two of its inputs in a dict."""

    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, text_embeds, time_ids, **others):
        added = {"text_embeds": text_embeds, "time_ids": time_ids}
        return self.unet(**others, added_cond_kwargs=added)


@dataclass
class Model:
    module: torch.nn.Module
    inputs: dict
    dynamo: bool
    """Which of PyTorch's two ONNX exporters to use."""

    def work(self):
        """Return the operations of the matmuls, and the bytes that a call must move."""
        with FlopCounterMode(display=False) as counter:
            result = self.module(*self.inputs.values())
        dense = [each for each in self.module.modules() if not isinstance(each, torch.nn.Embedding)]
        weights = {weight for each in dense for weight in each.parameters(recurse=False)}
        moved = sum(x.nbytes for x in (*weights, *self.inputs.values(), result))
        return {"operations": counter.get_total_flops(), "bytes": moved}


def _model(module, inputs, output, dynamo=True):
    """Biases and scales start as zeros and ones, which an exporter would drop or merge."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return Model(Positional(module, list(inputs), output).eval(), inputs, dynamo)


def _tokens(batch, length):
    """Every other row is padded, so a single row gets no mask."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length * 3 // 4 :] = 0
    ids = {"input_ids": torch.randint(1000, 28000, (batch, length))}
    return ids | {"attention_mask": mask} if batch > 1 else ids


def _attention(is_masked=False):
    """Traced, transformers adds a mask that hides nothing, but that PyTorch's fused kernels refuse.

    That would slow Inductor. Attention by a name of its own gets no mask.
    """
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    return {"attn_implementation": "sdpa" if is_masked else "unmasked"}


def _transformer(width, layers, heads, inner=None):
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": inner or 4 * width,
    }


def _bert(batch, length=128, **sizes):
    config = transformers.BertConfig(**_transformer(**sizes), **_attention(batch > 1))
    module = transformers.BertModel(config, add_pooling_layer=False)
    return _model(module, _tokens(batch, length), "last_hidden_state")


def _distilgpt2(batch, length=128):
    config = transformers.GPT2Config(n_layer=6, use_cache=False, **_attention(batch > 1))
    return _model(transformers.GPT2LMHeadModel(config), _tokens(batch, length), "logits")


def _llama(batch, length, *, shared_heads, **sizes):
    options = {"num_key_value_heads": shared_heads, "use_cache": False, **_attention(batch > 1)}
    module = transformers.LlamaModel(transformers.LlamaConfig(**_transformer(**sizes), **options))
    return _model(module, _tokens(batch, length), "last_hidden_state")


def _mistral(batch, length):
    sizes = _transformer(width=2048, layers=4, heads=16, inner=7168)
    config = transformers.MistralConfig(**sizes, sliding_window=1024, use_cache=False)
    return _model(transformers.MistralModel(config), _tokens(batch, length), "last_hidden_state")


def _gemma3(batch, length):
    sizes = _transformer(width=1152, layers=6, heads=4, inner=6912)
    options = {"num_key_value_heads": 1, "sliding_window": 512, "use_cache": False}
    module = transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**sizes, **options))
    return _model(module, _tokens(batch, length), "last_hidden_state")


def _modernbert(batch, length):
    config = transformers.ModernBertConfig(num_hidden_layers=6)
    return _model(transformers.ModernBertModel(config), _tokens(batch, length), "last_hidden_state")


def _classifier(module, batch, dynamo=True):
    """Batch norms get statistics that keep activations near unit scale."""
    module.eval()
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.uniform_(0.4, 0.8)
            norm.bias.normal_(0.3, 0.2)
            norm.momentum = None
            norm.train()
    module(torch.randn(4, 3, 224, 224))
    return _model(module, {"pixel_values": torch.randn(batch, 3, 224, 224)}, "logits", dynamo)


def _resnet50(batch):
    config = transformers.ResNetConfig(num_labels=1000)
    return _classifier(transformers.ResNetForImageClassification(config), batch, dynamo=False)


def _resnext50(batch):
    """ResNet-50 with blocks twice as wide inside, and 32 groups in their 3x3 convolutions."""
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for stage in module.resnet.encoder.stages:
        for block in stage.layers:
            for part, (a, b, groups) in zip(
                block.layer, [(1, 2, 1), (2, 2, 32), (2, 1, 1)], strict=True
            ):
                old = part.convolution
                widths = old.in_channels * a, old.out_channels * b
                window = old.kernel_size, old.stride, old.padding
                part.convolution = torch.nn.Conv2d(*widths, *window, groups=groups, bias=False)
                part.normalization = torch.nn.BatchNorm2d(widths[1])
    return _classifier(module, batch)


def _vision(name, batch, **options):
    config = getattr(transformers, f"{name}Config")(num_labels=1000, **options)
    return _classifier(getattr(transformers, f"{name}ForImageClassification")(config), batch)


def _efficientnet_b0(batch):
    """transformers pools with a window of 1,280, at which Inductor would be unfairly slow."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = transformers.EfficientNetConfig(num_labels=1000, **sizes)
    module = transformers.EfficientNetForImageClassification(config)
    module.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return _classifier(module, batch)


def _vit_base(batch):
    return _vision("ViT", batch, **_attention())


def _whisper_encoder(batch, width=384, layers=4):
    sizes = {"d_model": width, "encoder_layers": layers, "encoder_ffn_dim": 4 * width}
    heads = {f"{part}_attention_heads": width // 64 for part in ("encoder", "decoder")}
    module = transformers.WhisperModel(transformers.WhisperConfig(**sizes, **heads)).get_encoder()
    return _model(module, {"input_features": torch.randn(batch, 80, 3000)}, "last_hidden_state")


def _wav2vec2(batch):
    """Ten seconds of sound."""
    module = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(layerdrop=0, **_attention()))
    return _model(module, {"input_values": torch.randn(batch, 160000)}, "last_hidden_state")


def _w2v_bert(batch):
    """A conformer, on ten seconds of sound."""
    module = transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(num_hidden_layers=4))
    return _model(module, {"input_features": torch.randn(batch, 500, 160)}, "last_hidden_state")


def _flux(side, double=4, single=8):
    module = diffusers.FluxTransformer2DModel(num_layers=double, num_single_layers=single)
    places = torch.cartesian_prod(*map(torch.arange, (1, side // 16, side // 16)))
    inputs = {
        "hidden_states": torch.randn(1, len(places), 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.full([1], 0.5),
        "img_ids": places.float(),
        "txt_ids": torch.zeros(512, 3),
    }
    return _model(module, inputs, "sample")


def _sd3(side, layers=6):
    sizes = {"num_attention_heads": 24, "caption_projection_dim": 1536}
    inputs = {
        "hidden_states": torch.randn(2, 16, side // 8, side // 8),
        "encoder_hidden_states": torch.randn(2, 333, 4096),
        "pooled_projections": torch.randn(2, 2048),
        "timestep": torch.full([2], 500.0),
    }
    return _model(diffusers.SD3Transformer2DModel(num_layers=layers, **sizes), inputs, "sample")


def _wan(frames, layers=4):
    """The width of Wan 2.1's 1.3B model, at 480x832."""
    module = diffusers.WanTransformer3DModel(
        num_attention_heads=12, ffn_dim=8960, num_layers=layers
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, frames // 4 + 1, 60, 104),
        "timestep": torch.full([1], 500.0),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }
    return _model(module, inputs, "sample")


def _pixart(side, layers=4):
    sizes = {"caption_channels": 4096, "use_additional_conditions": False}
    inputs = {
        "hidden_states": torch.randn(2, 4, side // 8, side // 8),
        "encoder_hidden_states": torch.randn(2, 300, 4096),
        "encoder_attention_mask": (torch.arange(300) < torch.tensor([[20], [120]])).long(),
        "timestep": torch.full([2], 500.0),
    }
    return _model(diffusers.PixArtTransformer2DModel(num_layers=layers, **sizes), inputs, "sample")


def _cogvideox(frames, layers=2):
    """The width of the 2B model, at 480x720."""
    module = diffusers.CogVideoXTransformer3DModel(num_layers=layers, sample_frames=frames)
    inputs = {
        "hidden_states": torch.randn(1, frames // 4 + 1, 16, 60, 90),
        "encoder_hidden_states": torch.randn(1, 226, 4096),
        "timestep": torch.full([1], 500.0),
    }
    return _model(module, inputs, "sample")


def _sana(side, layers=4):
    inputs = {
        "hidden_states": torch.randn(2, 32, side // 32, side // 32),
        "encoder_hidden_states": torch.randn(2, 300, 2304),
        "timestep": torch.full([2], 500.0),
    }
    return _model(diffusers.SanaTransformer2DModel(num_layers=layers), inputs, "sample")


def _latte(frames, layers=2):
    sizes = {"attention_head_dim": 72, "in_channels": 4, "out_channels": 8, "patch_size": 2}
    text = {"cross_attention_dim": 1152, "caption_channels": 4096, "norm_type": "ada_norm_single"}
    options = {"activation_fn": "gelu-approximate", "attention_bias": True, "video_length": frames}
    module = diffusers.LatteTransformer3DModel(num_layers=layers, **sizes, **text, **options)
    inputs = {
        "hidden_states": torch.randn(1, 4, frames, 64, 64),
        "encoder_hidden_states": torch.randn(1, 120, 4096),
        "timestep": torch.full([1], 500.0),
    }
    return _model(module, inputs, "sample")


def _vae_decoder(side):
    module = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return _model(Decoding(module), {"latents": torch.randn(1, 4, side // 8, side // 8)}, "sample")


def _unet(batch, *, channels, dynamo):
    module = diffusers.UNet2DConditionModel(
        sample_size=64, block_out_channels=channels, cross_attention_dim=768, attention_head_dim=8
    )
    inputs = {
        "sample": torch.randn(batch, 4, 64, 64),
        "timestep": torch.full([batch], 500.0),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }
    return _model(module, inputs, "sample", dynamo)


def _unet_sdxl(batch):
    module = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    inputs = {
        "sample": torch.randn(batch, 4, 128, 128),
        "timestep": torch.full([batch], 500.0),
        "encoder_hidden_states": torch.randn(batch, 77, 2048),
        "text_embeds": torch.randn(batch, 1280),
        "time_ids": torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * batch),
    }
    return _model(WithAddedConditions(module), inputs, "sample", dynamo=False)


MODELS = {
    "minilm": partial(_bert, width=384, layers=6, heads=12),
    "bert-base": partial(_bert, width=768, layers=12, heads=12),
    "bert-large": partial(_bert, width=1024, layers=24, heads=16),
    "distilgpt2": _distilgpt2,
    "resnet50": _resnet50,
    "llama-1b": partial(_llama, width=2048, layers=8, heads=32, inner=8192, shared_heads=8),
    "llama-300m": partial(_llama, width=1024, layers=24, heads=16, inner=2816, shared_heads=16),
    "mistral": _mistral,
    "gemma3": _gemma3,
    "modernbert": _modernbert,
    "resnext50": _resnext50,
    "mobilenet-v2": partial(_vision, "MobileNetV2"),
    "efficientnet-b0": _efficientnet_b0,
    "mobilevit-v2": partial(_vision, "MobileViTV2"),
    "regnet-y": partial(_vision, "RegNet"),
    "convnext-t": partial(_vision, "ConvNext", layer_scale_init_value=0.1),
    "swin-t": partial(_vision, "Swin"),
    "wav2vec2": _wav2vec2,
    "w2v-bert": _w2v_bert,
    "flux": _flux,
    "sd3": _sd3,
    "wan": _wan,
    "pixart": _pixart,
    "cogvideox": _cogvideox,
    "sana": _sana,
    "latte": _latte,
    "vae-decoder": _vae_decoder,
    "vit-base": _vit_base,
    "whisper-tiny-encoder": _whisper_encoder,
    "whisper-large-encoder": partial(_whisper_encoder, width=1280, layers=8),
    "unet-small": partial(_unet, channels=(64, 128, 256, 256), dynamo=False),
    "unet-sd15": partial(_unet, channels=(320, 640, 1280, 1280), dynamo=False),
    "unet-sdxl": _unet_sdxl,
}


def export(model, path, dynamic):
    """Write ONNX, with a dynamic batch and sequence length if `dynamic`."""
    axes = {
        name: {0: "batch"} | ({} if x.is_floating_point() else {1: "sequence"})
        for name, x in model.inputs.items()
    }
    examples = tuple(model.inputs.values())
    options = {}
    if dynamic and model.dynamo:
        examples = tuple(torch.cat([x, x]) for x in examples)  # A size of 1 would be fixed.
        options = {"dynamic_shapes": (tuple(axes.values()),)}
    elif dynamic:
        options = {"dynamic_axes": axes}
    torch.onnx.export(
        model.module,
        examples,
        str(path),
        input_names=list(model.inputs),
        output_names=["output"],
        opset_version=20,
        dynamo=model.dynamo,
        verbose=False,
        **options,
    )
