"""Measure what quantising loses, on pretrained weights and inputs that it has not seen.

    python benchmarks/quantization_accuracy.py [minilm] [resnet50] [distilgpt2] [smollm2] [t5]

Text models are calibrated on this project's licence and judged on Python's reference manual.
The models come from the Hugging Face hub. Needs the `test` extra and scikit-image.
"""

import argparse
import logging
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import planish
from planish.system.cache import cache_folder
from planish.text import markdown_table

LICENCE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
MANUAL = [" ".join(topics[name].split()) for name in sorted(topics)]

SEEN_PHOTOS = ["camera", "coffee", "grass", "hubble_deep_field", "immunohistochemistry", "rocket"]
UNSEEN_PHOTOS = ["astronaut", "brick", "chelsea", "clock", "coins", "gravel", "moon", "retina"]


def exported(name, load, output, feeds):
    """Return the path of a transformers model with free sizes, which is exported on first use."""
    path = cache_folder() / "benchmark-models" / f"pretrained-{name}.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = load(transformers)

        def forward(self, *values):
            return self.model(**dict(zip(feeds, values, strict=True)))[output]

    axes = {
        key: {0: "batch", 1: f"{key}_length"} if x.ndim == 2 else {0: "batch"}
        for key, x in feeds.items()
    }
    values = tuple(map(torch.from_numpy, feeds.values()))
    names = {"input_names": [*feeds], "output_names": [output], "dynamic_axes": axes}
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            values,
            path.with_suffix(".new"),
            dynamo=False,
            opset_version=17,
            **names,
        )
    return path.with_suffix(".new").rename(path)


def tokeniser(repo):
    loaded = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    loaded.no_padding()
    loaded.no_truncation()
    return lambda text: np.array([loaded.encode(text).ids])


def sentences(text):
    return [each for each in re.split(r"(?<=[.;]) ", text) if 60 < len(each) < 500]


def outputs(path, samples, quantize=None):
    program = planish.compile(path, quantize=quantize)
    return (next(iter(program.run(feeds).values()))[0].astype(np.float64) for feeds in samples)


def mebibytes(path):
    return f"{path.stat().st_size / 2**20:.1f}"


def flags(options):
    given = {"calibration": "data"} if "calibration" in options else {}
    shown = (options | given).items()
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in shown)


def cosines(name, model, settings, unseen, out, summary=np.ravel):
    """Yield a row for each setting. Each unseen input has a cosine of its own."""

    def directions(path):
        return [x / np.linalg.norm(x) for x in map(summary, outputs(path, unseen))]

    yield name, "MiB", "layers kept", "mean cosine", "least cosine"
    reference = directions(model)
    yield "float32", mebibytes(model), "", "", ""
    for options in settings:
        report = planish.quantize(model, out, **options)
        each = [a @ b for a, b in zip(directions(out), reference, strict=True)]
        kept = f"{len(report.kept)} of {len(report.kept) + len(report.quantized)}"
        yield flags(options), mebibytes(out), kept, f"{np.mean(each):.4f}", f"{min(each):.4f}"


def minilm(out):
    repo = "Xenova/all-MiniLM-L6-v2"
    encode = tokeniser(repo)

    def feeds(text):
        ids = encode(text)
        return {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids}

    seen = [*map(feeds, sentences(LICENCE))]
    unseen = [feeds(each[0]) for each in map(sentences, MANUAL) if each]
    calibrated = {"to": "int8", "calibration": seen}
    settings = [
        {"to": "int8"},
        *(calibrated | {"method": method} for method in ("minmax", "percentile", "mse")),
        {"to": "fp8", "calibration": seen},
        {"to": "float16"},
    ]
    model = Path(hf_hub_download(repo, "onnx/model.onnx"))
    title = f"MiniLM, {len(unseen)} sentences"
    return cosines(title, model, settings, unseen, out, lambda tokens: tokens.mean(0))


def photograph(name):
    import skimage

    image = getattr(skimage.data, name)()
    image = skimage.color.gray2rgb(image) if image.ndim == 2 else image
    side = min(image.shape[:2])
    top, left = ((size - side) // 2 for size in image.shape[:2])
    square = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224))
    normal = (square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": normal.transpose(2, 0, 1)[None].astype(np.float32)}


def resnet50(out):
    seen, unseen = ([*map(photograph, names)] for names in (SEEN_PHOTOS, UNSEEN_PHOTOS))

    def load(hub):
        return hub.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    model = exported("resnet50", load, "logits", seen[0])
    calibrated = {"to": "int8", "calibration": seen}
    settings = [
        *(calibrated | {"method": method} for method in ("minmax", "percentile", "mse")),
        *(calibrated | {"max_error": budget} for budget in (0.04, 0.03)),
    ]
    return cosines(f"ResNet-50, {len(unseen)} photographs", model, settings, unseen, out)


def t5(out):
    repo = "google/flan-t5-small"
    encode = tokeniser(repo)
    unseen = [
        {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "decoder_input_ids": np.roll(ids, 1),
        }
        for ids in (encode(each[0]) for each in map(sentences, MANUAL[::4]) if each)
    ]

    def load(hub):
        return hub.T5ForConditionalGeneration.from_pretrained(repo, use_cache=False)

    model = exported("flan-t5-small", load, "logits", unseen[0])
    title = f"Flan-T5-small, {len(unseen)} sentences"
    return cosines(title, model, [{"to": "float16"}], unseen, out)


def perplexity(path, samples, quantize=None):
    losses = []
    for feeds, logits in zip(samples, outputs(path, samples, quantize), strict=True):
        logits = logits[:-1] - logits[:-1].max(1, keepdims=True)
        right = np.take_along_axis(logits, feeds["input_ids"].T[1:], 1)[:, 0]
        losses += [*(np.log(np.exp(logits).sum(1)) - right)]
    return f"{np.exp(np.mean(losses)):.2f}"


def quantize_with_onnxruntime(model, out, is_symmetric):
    """Its embedding and its output layer stay float32, which is the most that it can keep."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    proto = onnx.load(model)
    head = [node.name for node in proto.graph.node if node.op_type == "MatMul"][-1:]
    settings = {"block_size": 32, "is_symmetric": is_symmetric, "nodes_to_exclude": head}
    quantizer = MatMulNBitsQuantizer(proto, **settings)
    quantizer.process()
    out.unlink(missing_ok=True)
    onnx.save(quantizer.model.model, out)


def perplexities(name, repo, settings, out):
    encode = tokeniser(repo)

    def feeds(ids):
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    seen = feeds(encode(LICENCE)[0, :1024].reshape(4, 256))
    passages = [ids[:, :256] for ids in map(encode, MANUAL) if ids.size >= 256]
    unseen = [*map(feeds, passages[:: len(passages) // 8][:8])]

    def load(hub):
        return hub.AutoModelForCausalLM.from_pretrained(repo, dtype="float32", use_cache=False)

    model = exported(name, load, "logits", unseen[0])
    yield f"{name}, {len(unseen)} passages of 256 tokens", "MiB", "perplexity"
    yield "float32", mebibytes(model), perplexity(model, unseen)
    for scheme in ("int8", "fp8", "int4"):
        yield f"quantize={scheme}", "", perplexity(model, unseen, scheme)
    for to, is_calibrated in settings:
        options = {"to": to} | ({"calibration": seen} if is_calibrated else {})
        planish.quantize(model, out, **options)
        yield flags(options), mebibytes(out), perplexity(out, unseen)
    for kind in ("symmetric", "asymmetric") if ("int4", False) in settings else ():
        quantize_with_onnxruntime(model, out, kind == "symmetric")
        yield f"ONNX Runtime's int4, {kind}", mebibytes(out), perplexity(out, unseen)


def distilgpt2(out):
    return perplexities("distilgpt2", "distilbert/distilgpt2", [("int8", False)], out)


def smollm2(out):
    settings = [("int8", False), ("int4", False), ("int4", True), ("fp4", True)]
    return perplexities("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", settings, out)


def main():
    cases = {case.__name__: case for case in (minilm, resnet50, distilgpt2, smollm2, t5)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {[*cases]} (default: all)")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().models or cases:
            rows = [*cases[name](Path(folder, "quantised.onnx"))]
            print(markdown_table(rows, "<" + ">" * (len(rows[0]) - 1)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
