"""Tiny models of well-known architectures with random weights, and their export to ONNX."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers

VOCABULARY = 97
WIDTH = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}


def padded_mask(batch, length):
    """Row 0 is whole, row 1 is padded at its end, and row 2 is masked altogether."""
    lengths = np.resize([length, (length + 1) // 2, 0], batch)
    return (np.arange(length) < lengths[:, None]).astype(np.int64)


def text(rng, batch, length):
    ids = rng.integers(0, VOCABULARY, (batch, length))
    return {"input_ids": ids, "attention_mask": padded_mask(batch, length)}


def translation(rng, batch, length, target):
    ids = rng.integers(0, VOCABULARY, (batch, target))
    return text(rng, batch, length) | {"decoder_input_ids": ids}


def image(rng, batch, height, width):
    return {"pixel_values": rng.standard_normal((batch, 3, height, width), np.float32)}


def masked_image(rng, batch, height, width):
    mask = padded_mask(batch, height)[:, :, None] * padded_mask(batch, width)[:, None]
    return image(rng, batch, height, width) | {"pixel_mask": mask}


def sound(rng, batch, length):
    mask = padded_mask(batch, length)
    mask[:, :40] = 1  # The model indexes the last frame of each row, so there must be one.
    return {"input_values": rng.standard_normal(mask.shape, np.float32), "attention_mask": mask}


AXES = {
    "input_ids": {0: "batch", 1: "length"},
    "attention_mask": {0: "batch", 1: "length"},
    "input_values": {0: "batch", 1: "length"},
    "decoder_input_ids": {0: "batch", 1: "target"},
    "pixel_values": {0: "batch", 2: "height", 3: "width"},
    "pixel_mask": {0: "batch", 1: "height", 2: "width"},
}
TEXT_SIZES = [(2, 7), (1, 1), (3, 19)]


@dataclass(frozen=True)
class Family:
    """`sizes` are arguments for `inputs`; the first is the one that is traced."""

    model: str
    config: Callable
    inputs: Callable
    sizes: list
    outputs: tuple = ("last_hidden_state",)

    def feeds(self, sizes):
        return self.inputs(np.random.default_rng(sizes), *sizes)


FAMILIES = {
    "bert": Family(
        "BertModel",
        lambda: transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=48, **WIDTH),
        text,
        TEXT_SIZES,
        ("last_hidden_state", "pooler_output"),
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        lambda: transformers.GPT2Config(vocab_size=VOCABULARY, use_cache=False, **WIDTH),
        text,
        TEXT_SIZES,
        ("logits",),
    ),
    "llama": Family(
        "LlamaForCausalLM",
        lambda: transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            intermediate_size=48,
            num_key_value_heads=2,
            use_cache=False,
            **WIDTH,
        ),
        text,
        TEXT_SIZES,
        ("logits",),
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        lambda: transformers.T5Config(
            vocab_size=VOCABULARY, d_kv=8, d_ff=48, num_decoder_layers=2, use_cache=False, **WIDTH
        ),
        translation,
        [(2, 7, 5), (1, 1, 1), (3, 40, 19)],
        ("logits",),
    ),
    "dinov2": Family(
        "Dinov2Model",
        lambda: transformers.Dinov2Config(image_size=56, patch_size=14, **WIDTH),
        image,
        [(2, 42, 70), (1, 56, 56), (3, 100, 29)],
    ),
    "convnext": Family(
        "ConvNextModel",
        lambda: transformers.ConvNextConfig(
            num_stages=2, hidden_sizes=[12, 24], depths=[1, 2], layer_scale_init_value=0.5
        ),
        image,
        [(2, 32, 48), (1, 8, 8), (3, 61, 37)],
        ("last_hidden_state", "pooler_output"),
    ),
    "detr": Family(
        "DetrForObjectDetection",
        lambda: transformers.DetrConfig(
            backbone_config=transformers.ResNetConfig(
                embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
            ),
            d_model=32,
            num_queries=5,
            encoder_layers=1,
            decoder_layers=2,
            encoder_ffn_dim=48,
            decoder_ffn_dim=48,
        ),
        masked_image,
        [(2, 32, 48), (1, 17, 17), (3, 61, 37)],
        ("logits", "pred_boxes"),
    ),
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        lambda: transformers.Wav2Vec2Config(
            intermediate_size=48,
            conv_dim=(16, 16, 16),
            conv_stride=(5, 2, 2),
            conv_kernel=(10, 3, 2),
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=4,
            **WIDTH,
        ),
        sound,
        [(2, 400), (1, 97), (3, 1013)],
        ("logits",),
    ),
}


class _ByPosition(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def export(family, path, *, dynamo):
    """Write the model with dynamic sizes, through torch.export or else the TorchScript tracer."""
    torch.manual_seed(0)
    model = getattr(transformers, family.model)(family.config())
    with torch.no_grad():
        for parameter in model.parameters():  # Fresh biases are all 0, and would hide faults.
            parameter += torch.randn_like(parameter) * 0.05
    feeds = family.feeds(family.sizes[0])
    axes = {name: AXES[name] for name in feeds}
    dynamic = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _ByPosition(model, list(feeds), family.outputs).eval(),
            tuple(map(torch.from_numpy, feeds.values())),
            path,
            input_names=list(feeds),
            output_names=list(family.outputs),
            opset_version=20 if dynamo else 17,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **dynamic,
        )
