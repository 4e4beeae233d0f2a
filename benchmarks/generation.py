"""Time a Generator's steps beside the memory's limit: one read of its weights at a copy's rate.

    python benchmarks/generation.py 1b --device cuda [--quantize int4] [--batch 1 32] [--prompt 128]

MODEL is a Hugging Face id or folder, or `1b` or `8b`: Llama 3's shapes, with random weights in
bfloat16. Sampling and Python are included. The limit counts the KV cache that a step reads too.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch
import transformers

import planish

LLAMAS = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
VOCABULARY = 128256


def random_llama(size, device):
    shared = {"vocab_size": VOCABULARY, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        **LLAMAS[size], **shared, max_position_embeddings=16384, tie_word_embeddings=size == "1b"
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def open_generator(given):
    settings = {"device": given.device, "quantize": given.quantize}
    if given.model not in LLAMAS:
        return planish.Generator(given.model, **settings)
    model = random_llama(given.model, given.device)
    if given.device != "cpu":
        return planish.Generator(model, **settings)
    with tempfile.TemporaryDirectory() as folder:  # As a checkpoint, it computes in float32.
        model.save_pretrained(folder)
        generator = planish.Generator(folder, **settings)
        assert generator.tokenizer is None
        return generator


def copy_rate(device):
    """Return the bytes a second that a large copy reads and writes."""
    source = torch.ones(1 << 30, dtype=torch.uint8, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(4):
            target.copy_(source)
        target[-1].item()
        times.append((time.perf_counter() - start) / 4)
    return 2 * source.nbytes / min(times)


def weight_bytes(generator):
    """A table of embeddings is left out, unless the output layer reads it too."""
    variant = generator._engine._decoder._program._variants[0]
    sizes = {value: x.nbytes for value, x in variant.weights.items()}
    vocabulary = generator._vocabulary
    tables = [n for value, n in sizes.items() if value.shape and value.shape[0] == vocabulary]
    is_tied = len({n for n in sizes.values() if n >= max(tables, default=0)}) == len(tables) == 1
    return sum(sizes.values()) - (0 if is_tied else max(tables, default=0))


def seconds_of(generator, batch, prompt, steps, seed):
    """Return the time of the prompts, and that of a step."""
    prompts = np.random.default_rng(seed).integers(100, 10_000, (batch, prompt)).tolist()
    options = {"max_new_tokens": steps + batch * prompt // 2048, "ignore_eos": True}
    requests = [generator._request(ids, options | {"temperature": 0}) for ids in prompts]
    marks = []
    requests[-1].on_change = lambda: marks.append((len(requests[-1].tokens), time.perf_counter()))
    start = time.perf_counter()
    with generator._running(requests):
        for request in requests:
            generator._finish(request).completion()
    times = [at for length, at in marks if length > prompt]
    return times[0] - start, statistics.median(np.diff(times[: steps - 1]))


def main():
    parser = argparse.ArgumentParser(description="Time text generation.")
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--prompt", type=int, nargs="+", default=[128])
    parser.add_argument("--steps", type=int, default=64)
    given = parser.parse_args()
    rate, start = copy_rate(given.device), time.perf_counter()
    generator = open_generator(given)
    weights, token_bytes = weight_bytes(generator), generator._engine._decoder.token_bytes
    print(f"ready in {time.perf_counter() - start:.0f} s; {weights / 1e9:.2f} GB of weights")
    print("batch  prompt  prompt ms  step ms  limit ms  share of the limit")
    cases = [(batch, given.prompt[0]) for batch in given.batch]
    for batch, prompt in cases + [(given.batch[0], prompt) for prompt in given.prompt[1:]]:
        runs = [seconds_of(generator, batch, prompt, given.steps, seed) for seed in range(3)]
        prefill, step = np.min(runs[1:], axis=0) * 1e3
        limit = (weights + batch * (prompt + given.steps // 2) * token_bytes) / rate * 1e3
        print(f"{batch:5} {prompt:7} {prefill:10.1f} {step:8.2f} {limit:9.2f} {limit / step:8.0%}")


if __name__ == "__main__":
    main()
