"""Small files that ONNX Runtime's optimiser, quantisers and generative-model builder wrote."""

import math
import runpy
import sys
from importlib.metadata import distribution

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model
from support.arrays import noise
from support.peer import check_against_onnxruntime, peer
from torch import nn

import planish

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS, WIDTH, HEADS = 50, 32, 2


class Encoder(nn.Module):
    """One layer of BERT, spelled as the optimiser expects."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(n, WIDTH) for n in (WORDS, 16, 2))
        self.linear = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.register_buffer("positions", torch.arange(16)[None])
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter, 0.5, 0.2)

    def forward(self, ids, mask, kinds):
        x = self.words(ids) + self.kinds(kinds) + self.places(self.positions[:, : ids.size(1)])
        x = self.norms[0](x)
        query, key, value = (
            layer(x).view(*x.shape[:2], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3)
            for layer in self.linear[:3]
        )
        scores = query @ key.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        weights = (scores + (1.0 - mask[:, None, None, :].float()) * -10000.0).softmax(-1)
        mixed = (weights @ value).permute(0, 2, 1, 3).reshape(*x.shape[:2], WIDTH)
        x = self.norms[1](self.linear[3](mixed) + x)
        return self.norms[2](self.linear[5](nn.functional.gelu(self.linear[4](x))) + x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        a, b = nn.functional.leaky_relu(self.convs[0](x)), self.convs[1](x)
        joined = nn.functional.avg_pool2d(torch.cat([a + x, b * b.sigmoid()], 1), 2)
        return self.head(nn.functional.adaptive_avg_pool2d(joined, 1).flatten(1)).softmax(1)


def export(kind, feeds, path):
    torch.manual_seed(0)
    axes = {name: {0: "batch", 1: "length"} for name in feeds if kind is Encoder}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    settings = {"input_names": list(feeds), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(kind().eval(), inputs, path, dynamo=False, **settings)
    return str(path)


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(0, WORDS, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def check(path, operators, *calls, atol=1e-5):
    written = {node.op_type for node in onnx.load(path).graph.node}
    assert set(operators.split()) <= written
    check_against_onnxruntime(str(path), *calls, tolerance=1e-4, atol=atol)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return export(Encoder, sentences(2, 7), tmp_path_factory.mktemp("encoder") / "model.onnx")


def optimised(encoder, path, **settings):
    options = FusionOptions("bert")
    vars(options).update(settings)
    model = optimize_model(encoder, "bert", HEADS, WIDTH, options, opt_level=0)
    model.save_model_to_file(str(path))
    return path


@pytest.mark.parametrize(
    ("settings", "operators"),
    [
        ({}, "Attention BiasGelu SkipLayerNormalization EmbedLayerNormalization"),
        ({"use_multi_head_attention": True}, "MultiHeadAttention"),
    ],
)
def test_optimised_encoder(encoder, tmp_path, settings, operators):
    path = optimised(encoder, tmp_path / "fused.onnx", **settings)
    check(path, operators, sentences(3, 9), sentences(1, 1))


def test_optimised_and_quantised_encoder(encoder, tmp_path):
    path, options = tmp_path / "int8.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    fused = optimised(encoder, tmp_path / "fused.onnx")
    quantization.quantize_dynamic(fused, path, per_channel=True, extra_options=options)
    operators = "QEmbedLayerNormalization QAttention MatMulInteger DynamicQuantizeLinear"
    check(path, operators, sentences(3, 9), atol=0.01)


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_lstm(tmp_path, per_channel):
    feeds, path = {"x": noise(5, 2, 8)}, tmp_path / "int8.onnx"
    plain = export(lambda: nn.LSTM(8, 6, bidirectional=True), feeds, tmp_path / "model.onnx")
    quantization.quantize_dynamic(plain, path, per_channel=per_channel)
    check(path, "DynamicQuantizeLSTM", feeds, atol=0.02)


def test_encoder_of_four_bits(encoder, tmp_path):
    path, operators = tmp_path / "int4.onnx", ("MatMul", "Gather")
    quantiser = MatMulNBitsQuantizer(encoder, block_size=16, op_types_to_quantize=operators)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))
    check(path, "MatMulNBits GatherBlockQuantized", sentences(3, 9))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, *calls):
        self.calls = iter(calls)

    def get_next(self):
        return next(self.calls, None)


@pytest.mark.parametrize(
    ("form", "operators"),
    [
        ("QDQ", "QuantizeLinear DequantizeLinear"),
        (
            "QOperator",
            "QLinearConv QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat "
            "QLinearAveragePool QLinearGlobalAveragePool QGemm QLinearSoftmax",
        ),
    ],
)
def test_calibrated_classifier(tmp_path, form, operators):
    feeds, path = {"x": noise(3, 4, 6, 6)}, tmp_path / "int8.onnx"
    quantization.quantize_static(
        export(Classifier, feeds, tmp_path / "model.onnx"),
        path,
        Calibration(feeds),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    check(path, operators, feeds, atol=1.5 / 255)


def generative_model(folder, family, precision, monkeypatch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=96,  # The builder takes any layer of this width for the last.
        hidden_size=64,
        intermediate_size=64,
        head_dim=16,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=32,
        initializer_range=0.2,
        bos_token_id=1,
        eos_token_id=2,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    script = distribution("onnxruntime-genai").locate_file("onnxruntime_genai/models/builder.py")
    places = ["-i", folder, "-o", folder / "onnx", "-c", folder / "cache"]
    options = [
        "-p",
        precision,
        "-e",
        "cpu",
        "--extra_options",
        "hf_token=false",
        "accuracy_level=0",
    ]
    monkeypatch.setattr(sys, "argv", [*map(str, [script, *places, *options])])
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    return str(folder / "onnx" / "model.onnx")


@pytest.mark.parametrize(("family", "precision"), [("llama", "int4"), ("qwen3", "fp32")])
def test_generation_with_a_cache(tmp_path, family, precision, monkeypatch):
    path = generative_model(tmp_path, family, precision, monkeypatch)
    assert "GroupQueryAttention" in {node.op_type for node in onnx.load(path).graph.node}
    program, session = planish.compile(path), peer(path)
    ids, seen = np.int64([[3, 9, 27, 4, 8]]), 0
    cache = [np.zeros((1, 2, 0, 16), np.float32)] * 2
    for _ in range(3):
        seen += ids.size
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, seen), np.int64)}
        feeds |= {"past_key_values.0.key": cache[0], "past_key_values.0.value": cache[1]}
        logits, *cache = results = list(program.run(feeds).values())
        for got, want in zip(results, session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4)
        ids = logits[:, -1:].argmax(-1)
