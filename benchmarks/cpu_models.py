"""The models of cpu.py, built from their configurations with random weights."""

import numpy as np
import torch
import transformers
from gpu import models


def _model(module, output, **inputs):
    positional = models.Positional(module, list(inputs), output).eval()
    return models.Model(positional, inputs, dynamo=False)


def _tokens(vocabulary, length):
    ids = torch.randint(vocabulary, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _t5_small():
    module = transformers.T5ForConditionalGeneration(transformers.T5Config(use_cache=False))
    target = torch.randint(32000, (1, 128))
    return _model(module, "logits", **_tokens(32000, 128), decoder_input_ids=target)


def _llama_135m():
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return _model(transformers.LlamaForCausalLM(config), "logits", **_tokens(49152, 128))


def _dinov2_small():
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    image = torch.randn(1, 3, 224, 224)
    return _model(transformers.Dinov2Model(config), "last_hidden_state", pixel_values=image)


def _convnext_tiny():
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    module = transformers.ConvNextForImageClassification(config)
    return _model(module, "logits", pixel_values=torch.randn(1, 3, 224, 224))


def _detr_resnet50():
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    module = transformers.DetrForObjectDetection(config)
    return _model(module, "logits", pixel_values=torch.randn(1, 3, 480, 640))


def _wav2vec2_base():
    module = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config())
    return _model(module, "logits", input_values=torch.randn(1, 4 * 16000))


def _vits():
    """Without noise, so that the engines' results can be compared."""
    config = transformers.VitsConfig(noise_scale=0.0, noise_scale_duration=0.0)
    return _model(transformers.VitsModel(config), "waveform", **_tokens(config.vocab_size, 64))


_OWN = {
    "t5-small": _t5_small,
    "llama-135m": _llama_135m,
    "dinov2-small": _dinov2_small,
    "convnext-tiny": _convnext_tiny,
    "detr-resnet50": _detr_resnet50,
    "wav2vec2-base": _wav2vec2_base,
    "vits": _vits,
}


def export(name, folder):
    """Write model.onnx, with a dynamic batch and sequence length, and inputs.npz."""
    torch.manual_seed(0)
    with torch.no_grad():
        model = _OWN[name]() if name in _OWN else models.MODELS[name](1)
        for parameter in model.module.parameters():  # Or an exporter would drop or merge biases.
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
        models.export(model, folder / "model.onnx", dynamic=True)
    np.savez(folder / "inputs.npz", **{key: x.numpy() for key, x in model.inputs.items()})
