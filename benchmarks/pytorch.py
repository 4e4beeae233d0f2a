"""Races planish against PyTorch's eager mode and Inductor, on the CPU.

Each engine has a fresh process for each model, and cold caches.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from itertools import chain

import diffusers
import torch
import transformers

from planish.system.timing import seconds_of, take_turns

SECONDS_BETWEEN_TURNS = 0.05
"""The last engine's threads stop spinning."""


def bert():
    model = transformers.BertModel(transformers.BertConfig())
    return model, (torch.randint(30000, (1, 128)),)


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return model, (torch.randn(1, 3, 224, 224),)


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=128,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    return model, (torch.randn(2, 4, 32, 32), torch.tensor(500), torch.randn(2, 77, 128))


def llama():
    """Three rows, as in a step of decoding."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)
    return transformers.LlamaModel(config), (torch.randint(30000, (3, 1)),)


MODELS = {"bert-base": bert, "resnet-50": resnet, "unet": unet, "llama-3x1": llama}
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
"""Of the result's norm."""
ENGINES = {
    "eager": None,
    "frozen": {"backend": "planish", "options": {"freeze": True, "fallback": False}},
    "unfrozen": {"backend": "planish", "options": {"fallback": False}},
    "inductor": {"backend": "inductor"},
}


@torch.no_grad()
def serve(name, engine, dtype, pipe):
    """Compile one model with one engine, and then time a few calls whenever asked to."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model = model.eval().to(getattr(torch, dtype))
    inputs = [x.to(model.dtype) if x.is_floating_point() else x for x in inputs]
    expected = model(*inputs)[0].float()
    start = time.perf_counter()
    runner = torch.compile(model, **ENGINES[engine]) if ENGINES[engine] else model
    runner(*inputs)
    first_call = time.perf_counter() - start
    assert (runner(*inputs)[0] - expected).norm() <= TOLERANCES[dtype] * expected.norm()
    pipe.send(first_call)
    while pipe.recv():
        pipe.send([seconds_of(runner, *inputs) for _ in range(3)][1:])


def turn(pipe):
    pipe.send(True)
    return pipe.recv()


def race(name, engines, dtype, rounds, folder):
    """Engines compile one after another, and then take turns, so that they see the same load."""
    context = multiprocessing.get_context("spawn")
    pipes, first_calls = {}, {}
    for engine in engines:
        # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
        cache = tempfile.mkdtemp(dir=folder)
        os.environ |= dict.fromkeys(["PLANISH_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], cache)
        os.environ["TORCHINDUCTOR_FREEZING"] = str(int(engine == "inductor"))
        pipes[engine], theirs = context.Pipe()
        context.Process(target=serve, args=(name, engine, dtype, theirs)).start()
        theirs.close()
        first_calls[engine] = pipes[engine].recv()
    times = take_turns(pipes, turn, range(rounds), SECONDS_BETWEEN_TURNS)
    for engine, pipe in pipes.items():
        pipe.send(False)
        latency = 1000 * statistics.median(chain(*times[engine]))
        print(f"{name:10} {engine:9} {latency:7.1f} ms, first call {first_calls[engine]:5.1f} s")
    for process in multiprocessing.active_children():
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            race(name, options.engines, options.dtype, options.rounds, folder)


if __name__ == "__main__":
    main()
