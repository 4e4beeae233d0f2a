"""Time a token of a Llama on a GPU by every route, beside the memory's limit.

    python benchmarks/gpu/tokens.py [CASE ...]

The limit is one read of the weights and of the KV cache, at the rate of a copy. Each case has a
process of its own. Those that are named compile side by side, and then take turns.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import onnx_decoder
import static_cache
import torch

import planish

sys.path.append(str(Path(__file__).parents[1]))

from generation import copy_rate, random_llama, seconds_of, weight_bytes

_STEPS, _TURNS = 64, 3
_timers = {}
"""This process's, by row. Each returns the seconds of a step, and the bytes that it must read."""


def generator(size, quantize=None, shapes=((1, 128),)):
    model = random_llama(size, "cuda")
    compiled = planish.Generator(model, device="cuda", quantize=quantize)
    _check(compiled, model, quantize)
    model.to("meta")
    torch.cuda.empty_cache()
    weights, token_bytes = weight_bytes(compiled), compiled._engine._decoder.token_bytes

    def timer(batch, prompt, turn):
        _, step = seconds_of(compiled, batch, prompt, _STEPS, seed=turn)
        return step, weights + batch * (prompt + _STEPS // 2) * token_bytes

    return {f"batch {b}, {n} tokens": partial(timer, b, n) for b, n in shapes}


@torch.no_grad()
def _check(compiled, model, quantize):
    """Random weights make near ties, so a token need only be among eager mode's likeliest."""
    prompt = [*range(100, 228)]
    [completion] = compiled.generate([prompt], max_new_tokens=16, ignore_eos=True, temperature=0)
    tokens = torch.tensor(prompt + completion.tokens, device="cuda")
    logits = model(tokens[None, :-1]).logits[0, len(prompt) - 1 :]
    ranks = (logits > logits.gather(1, tokens[len(prompt) :, None])).sum(1)
    assert ranks.max() < (logits.shape[1] // 10 if quantize else 10), f"wrong tokens: {ranks}"


def other_route(prepare, size, *arguments):
    timer = prepare(size, *arguments)
    layers = [x for x in random_llama(size, "meta").modules() if isinstance(x, torch.nn.Linear)]
    return {"batch 1, 128 tokens": lambda _: (timer(), sum(x.weight.nbytes for x in layers))}


CASES = {
    "1b": partial(generator, "1b"),
    "8b": partial(generator, "8b", shapes=[(1, 128), (32, 128), (1, 8192)]),
    "8b-int4": partial(generator, "8b", "int4"),
    "1b-generate-planish": partial(other_route, static_cache.prepare, "1b", "planish"),
    "1b-generate-inductor": partial(other_route, static_cache.prepare, "1b", "inductor"),
    "1b-onnx": partial(other_route, onnx_decoder.prepare, "1b"),
}


def start(case):
    _timers.update(CASES[case]())
    take_turn(0)


def take_turn(turn):
    return {row: timer(turn) for row, timer in _timers.items()}


def measure(cases):
    with ExitStack() as stack:
        new = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        pools = {case: stack.enter_context(new()) for case in cases}
        for future in [pool.submit(start, case) for case, pool in pools.items()]:
            future.result()
        report(pools)


def report(pools):
    rate = copy_rate("cuda")
    turns = [
        {case: pool.submit(take_turn, turn + 1).result() for case, pool in pools.items()}
        for turn in range(_TURNS)
    ]
    print(f"{torch.cuda.get_device_name()}, which copies {rate / 1e12:.2f} TB/s")
    for case, rows in turns[0].items():
        for row, (_, count) in rows.items():
            step, limit = statistics.median(x[case][row][0] for x in turns), count / rate
            times = f"{step * 1e3:.3f} ms | limit {limit * 1e3:.3f} | {limit / step:.0%}"
            print(case, row, times, sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    named = parser.parse_args().cases
    # All at once would not fit in 80 GB.
    for cases in [named] if named else [[x for x in CASES if x[:2] == n] for n in ("1b", "8b")]:
        measure(cases)


if __name__ == "__main__":
    main()
