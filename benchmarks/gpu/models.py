"""Well-known architectures with random weights, built from their configurations."""

from dataclasses import dataclass
from functools import partial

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
        """Return the operations of the products, and the bytes that a call must move."""
        with FlopCounterMode(display=False) as counter:
            result = self.module(*self.inputs.values())
        dense = [each for each in self.module.modules() if not isinstance(each, torch.nn.Embedding)]
        weights = {weight for each in dense for weight in each.parameters(recurse=False)}
        moved = sum(x.nbytes for x in (*weights, *self.inputs.values(), result))
        return {"operations": counter.get_total_flops(), "bytes": moved}


def _model(module, inputs, output, dynamo):
    """Biases and scales start as zeros and ones, which an exporter would drop or merge."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.02 * torch.randn_like(parameter)
    return Model(Positional(module, list(inputs), output).eval(), inputs, dynamo)


def _tokens(batch, length):
    """Every other row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length * 3 // 4 :] = 0
    return {"input_ids": torch.randint(1000, 28000, (batch, length)), "attention_mask": mask}


def _bert(batch, length=128, *, width, layers, heads):
    config = transformers.BertConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
    )
    module = transformers.BertModel(config, add_pooling_layer=False)
    return _model(module, _tokens(batch, length), "last_hidden_state", dynamo=True)


def _distilgpt2(batch, length=128):
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    return _model(module, _tokens(batch, length), "logits", dynamo=True)


def _classifier(module, batch, dynamo):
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


def _mobilenet_v2(batch):
    config = transformers.MobileNetV2Config(num_labels=1000)
    return _classifier(transformers.MobileNetV2ForImageClassification(config), batch, dynamo=True)


def _vit_base(batch):
    """Traced, transformers adds a mask that hides nothing, but that PyTorch's fused kernels refuse.

    That would slow Inductor. Attention by a name of its own gets no mask.
    """
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    config = transformers.ViTConfig(num_labels=1000, attn_implementation="unmasked")
    return _classifier(transformers.ViTForImageClassification(config), batch, dynamo=True)


def _whisper_tiny_encoder(batch):
    module = transformers.WhisperModel(transformers.WhisperConfig()).get_encoder()
    inputs = {"input_features": torch.randn(batch, 80, 3000)}
    return _model(module, inputs, "last_hidden_state", dynamo=True)


def _unet(batch, *, channels, dynamo):
    from diffusers import UNet2DConditionModel

    module = UNet2DConditionModel(
        sample_size=64, block_out_channels=channels, cross_attention_dim=768, attention_head_dim=8
    )
    inputs = {
        "sample": torch.randn(batch, 4, 64, 64),
        "timestep": torch.full([batch], 500.0),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }
    return _model(module, inputs, "sample", dynamo)


def _unet_sdxl(batch):
    from diffusers import UNet2DConditionModel

    module = UNet2DConditionModel(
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
    "mobilenet-v2": _mobilenet_v2,
    "vit-base": _vit_base,
    "whisper-tiny-encoder": _whisper_tiny_encoder,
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
