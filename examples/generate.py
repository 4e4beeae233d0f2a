"""Answer a question with SmolLM2-135M-Instruct in int4, a token at a time.

python examples/generate.py ["a question"] [--folder DIR]

The first run exports the model, which needs torch and transformers, and quantises it.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import planish

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


def empty_caches() -> dict[str, np.ndarray]:
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, head_size), np.float32)
    layers = range(config["num_hidden_layers"])
    return {f"past_key_values.{n}.{part}": empty for n in layers for part in ("key", "value")}


def present_of(past: str) -> str:
    return past.replace("past_key_values", "present")


def export(path: Path) -> None:
    """Write the model as one step: from new tokens and caches to logits and longer caches."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    warnings.simplefilter("ignore")  # The tracer has many, of branches that no input changes.

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, ids, mask, positions, *pasts):
            cache = DynamicCache(config=self.model.config)
            for layer, keys, values in zip(cache.layers, pasts[::2], pasts[1::2], strict=True):
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
            logits = self.model(ids, mask, positions, cache, logits_to_keep=1).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    caches = {
        name: np.zeros((1, x.shape[1], 5, x.shape[3]), x.dtype)
        for name, x in empty_caches().items()
    }
    example = inputs([1, 2, 3], caches)
    lengths = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
    for name in caches:
        lengths |= {name: {2: "past"}, present_of(name): {2: "all"}}
    torch.onnx.export(
        Step().eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=["logits", *map(present_of, caches)],
        dynamic_axes=lengths,
        opset_version=21,
        dynamo=False,
    )


def inputs(ids: list[int], caches: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    past = next(iter(caches.values())).shape[2]
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids))[None],
        **caches,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question with a small language model.")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "planish-smollm2")
    parser.add_argument("--tokens", type=int, default=100, help="the longest answer")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids, caches = tokenizer.encode(CHAT.format(arguments.question)).ids, empty_caches()
    float32, int4 = arguments.folder / "float32.onnx", arguments.folder / "int4.onnx"
    if not int4.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        export(float32)
        planish.quantize(float32, int4, to="int4", inputs=inputs(ids, caches))

    program = planish.compile(int4)
    answer, shown, seconds = [], 0, []
    for _ in range(arguments.tokens):
        start = time.perf_counter()
        results = program.run(inputs(ids, caches), donate=caches)
        seconds.append(time.perf_counter() - start)
        caches = {name: results[present_of(name)] for name in caches}
        ids = [int(results["logits"].argmax())]
        if ids == [tokenizer.token_to_id(END)]:
            break
        answer += ids
        # A token may end in the middle of a character.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(f"\n({len(answer)} tokens, {1e3 * np.median(seconds):.1f} ms each)")


if __name__ == "__main__":
    main()
