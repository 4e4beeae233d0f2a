"""Races planish against PyTorch's eager mode and Inductor, on the CPU, with cold caches."""

import argparse
import os
import statistics
import tempfile
import time

import diffusers
import torch
import transformers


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


MODELS = {"bert-base": bert, "resnet-50": resnet, "unet": unet}
ENGINES = {
    "eager": None,
    "frozen": {"backend": "planish", "options": {"freeze": True, "fallback": False}},
    "unfrozen": {"backend": "planish", "options": {"fallback": False}},
    "inductor": {"backend": "inductor"},
}


def seconds(model, inputs):
    start = time.perf_counter()
    model(*inputs)
    return time.perf_counter() - start


def race(name, engines, rounds):
    torch._dynamo.reset()
    model, inputs = MODELS[name]()
    expected = model.eval()(*inputs)[0]
    runners, first_calls = {}, {}
    for engine in engines:
        runners[engine] = torch.compile(model, **ENGINES[engine]) if ENGINES[engine] else model
        first_calls[engine] = seconds(runners[engine], inputs)
        torch.testing.assert_close(runners[engine](*inputs)[0], expected, rtol=1e-3, atol=1e-3)
    times = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine, runner in runners.items():
            time.sleep(0.05)  # The last engine's threads stop spinning.
            times[engine] += [seconds(runner, inputs) for _ in range(3)][1:]
    for engine in engines:
        latency = 1000 * statistics.median(times[engine])
        print(f"{name:10} {engine:9} {latency:7.1f} ms, first call {first_calls[engine]:5.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["PLANISH_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        from torch._inductor import config

        config.freezing = True
        for name in options.models:
            race(name, options.engines, options.rounds)


if __name__ == "__main__":
    main()
