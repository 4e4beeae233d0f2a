"""Time a token of transformers' own `generate`, with a static cache, compiled by each back end.

    python benchmarks/gpu/static_cache.py [1b]

The model has Llama 3's shape, random weights in bfloat16, and 128 tokens of prompt at batch 1.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))

from generation import random_llama

from planish.integrations.torch.backend import backend as planish_backend

PROMPT, NEW_TOKENS = 128, 128
_FIRST_TIMED = 8
"""Each call makes a new cache, for which either back end may capture a CUDA graph again."""
_MOST_ERROR = 0.1
SETTINGS = {
    "inductor": {"backend": "inductor", "mode": "reduce-overhead"},
    "planish": {"backend": planish_backend, "mode": None, "options": {"fallback": False}},
    "planish-frozen": {
        "backend": planish_backend,
        "mode": None,
        "options": {"fallback": False, "freeze": True},
    },
}


class Clock(transformers.LogitsProcessor):
    def __init__(self):
        self.times = []

    def __call__(self, _ids, scores):
        self.times.append(time.perf_counter())
        return scores


def prepare(size, backend, device="cuda"):
    """Return a function that generates, and gives the seconds for each token after the prompt."""
    torch.manual_seed(0)
    model = random_llama(size, device)
    prompt = torch.randint(100, 10_000, (1, PROMPT), device=device)
    config = transformers.CompileConfig(fullgraph=True, **SETTINGS[backend])
    config._compile_all_devices = True

    def generate(**options):
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static",
            compile_config=config,
            **options,
        )

    def seconds_per_token():
        clock = Clock()
        generate(logits_processor=[clock])
        times = clock.times[_FIRST_TIMED:]
        return (times[-1] - times[0]) / (len(times) - 1)

    generate()
    _check(model, generate(return_dict_in_generate=True, output_logits=True))
    assert hasattr(model, "_compiled_call"), "`generate` compiled nothing"
    return seconds_per_token


@torch.no_grad()
def _check(model, generated):
    """Random weights make near ties, so eager mode is given the same tokens."""
    got = torch.cat(generated.logits)
    want = model(generated.sequences[:, :-1], use_cache=False).logits[0, PROMPT - 1 :].float()
    error = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
    assert error < _MOST_ERROR, f"the logits differ from eager mode's by {error:.3f}"


def main():
    size = sys.argv[1] if len(sys.argv) > 1 else "1b"
    functions = {name: prepare(size, name) for name in SETTINGS}
    rounds = [{name: function() for name, function in functions.items()} for _ in range(5)]
    times = {name: statistics.median(each[name] for each in rounds) for name in functions}
    for name, seconds in times.items():
        print(
            f"{name:15} {seconds * 1e3:6.2f} ms {times['inductor'] / seconds:6.2f} times Inductor"
        )


if __name__ == "__main__":
    main()
