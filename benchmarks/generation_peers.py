"""Time int4 generation on the CPU beside llama.cpp's Q4_0 and ONNX Runtime's fastest mode.

    python benchmarks/generation_peers.py [MODEL] [--threads N] [--perplexity]

MODEL is a Llama-like Hugging Face id or folder, or `1b`, which has random weights. Each engine gets
its own conversion of the same checkpoint, which is cached. It needs onnxruntime-genai, gguf and
llama-cpp-python, which pip builds for this processor. planish's times include its sampling.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gguf
import llama_cpp
import numpy as np
import tokenizers
import transformers
from decoding import OnnxRuntime
from generation import LLAMAS, random_llama, seconds_of

import planish
from planish.system.cache import cache_folder
from planish.system.cores import usable_cores
from planish.system.timing import SETTLING_SECONDS, take_turns

PASSAGE = 256


def write_gguf(checkpoint, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        x = (weight.half() if weight.ndim == 2 else weight.float()).detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def q4_0(checkpoint, folder):
    path, wide, partial_file = (folder / name for name in ("q4_0.gguf", "f16.gguf", "new.gguf"))
    if not path.exists():
        write_gguf(checkpoint, wide)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(partial_file), ctypes.byref(settings)):
            sys.exit("llama.cpp could not quantise the model")
        partial_file.rename(path)
        wide.unlink()
    return path


def genai_int4(checkpoint, folder):
    if not (folder / "genai_config.json").exists():
        source = ["-i" if Path(checkpoint).is_dir() else "-m", checkpoint]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *source]
        options = ["-e", "cpu", "-p", "int4", "-o", folder, "-c", folder / "scratch"]
        command = [*builder, *options, "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder / "model.onnx"


class LlamaCpp:
    def __init__(self, path, threads, capacity):
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = capacity, threads, threads
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def restart(self, _):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)

    def feed(self, ids, every_position=False):
        tokens = (llama_cpp.llama_token * ids.size)(*ids[0])
        batch, rows = llama_cpp.llama_batch_get_one(tokens, ids.size), 1
        if every_position:
            batch.logits, rows = (ctypes.c_int8 * ids.size)(*[1] * ids.size), ids.size
        if llama_cpp.llama_decode(self.context, batch):
            sys.exit("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (1, rows, self.vocabulary))


def peer_seconds(engine, prompt, steps, seed):
    ids, times = np.random.default_rng(seed).integers(100, 10_000, (1, prompt + steps)), []
    engine.restart(ids.size)
    for part in np.split(ids, range(prompt, ids.size), axis=1):
        start = time.perf_counter()
        engine.feed(part)
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def peer_score(engine, feed, ids):
    engine.restart(len(ids))
    logits = feed(np.array([ids]))[0, :-1].astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    return logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1))


def perplexities(generator, llama, runtime):
    """On eight passages of Python's reference manual."""
    texts = (generator.tokenizer.encode(" ".join(topics[name].split())) for name in sorted(topics))
    passages = [ids[:PASSAGE] for ids in texts if len(ids) >= PASSAGE]
    scorers = (
        generator.score,
        partial(peer_score, llama, partial(llama.feed, every_position=True)),
        partial(peer_score, runtime, runtime.feed),
    )
    chosen = passages[:: len(passages) // 8][:8]
    return [f"{np.exp(-np.mean([*map(score, chosen)])):.2f}" for score in scorers]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true")
    given = parser.parse_args()
    folder = cache_folder() / "benchmark-models" / Path(given.model).name
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = str(folder / "checkpoint") if given.model in LLAMAS else given.model
    if given.model in LLAMAS and not Path(checkpoint).exists():
        random_llama(given.model, "cpu").save_pretrained(checkpoint)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?")
        tokenizer.save_pretrained(checkpoint)  # ONNX Runtime's builder needs one.
    capacity = max(PASSAGE, given.prompt + given.steps)
    llama = LlamaCpp(q4_0(checkpoint, folder), given.threads, capacity)
    runtime = OnnxRuntime(genai_int4(checkpoint, folder / "genai"), given.threads, 4)
    generator = planish.Generator(checkpoint, quantize="int4", threads=given.threads)
    engines = {
        "planish": partial(seconds_of, generator, 1),
        f"llama.cpp, in llama-cpp-python {llama_cpp.__version__}": partial(peer_seconds, llama),
        "ONNX Runtime": partial(peer_seconds, runtime),
    }
    seeds = iter(range(1 << 30))  # A prompt that was seen before would not be computed again.
    runs = take_turns(
        engines,
        lambda run: run(given.prompt, given.steps, next(seeds)),
        range(given.rounds),
        SETTLING_SECONDS,
    )
    scores = perplexities(generator, llama, runtime) if given.perplexity else [""] * 3
    print("| engine | prompt, ms | step, ms | perplexity |\n|---|--:|--:|--:|")
    for (name, times), score in zip(runs.items(), scores, strict=True):
        prompt, step = np.median(times, axis=0) * 1e3
        print(f"| {name} | {prompt:.0f} | {step:.2f} | {score} |")


if __name__ == "__main__":
    main()
