"""Time a language model's prefill and its steps of decoding, beside ONNX Runtime.

    python benchmarks/decoding.py FLOAT32.onnx INT4.onnx [--prompt 128] [--steps 64]

Both files take `past_key_values.*` and give `present.*`; docs/quantization.md says how to make
them. The engines take turns in one process, and every one is fed the same tokens.
"""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import planish
from planish.system.cores import usable_cores
from planish.system.timing import SETTLING_SECONDS, take_turns

PAST, PRESENT = "past_key_values", "present"


def empty_caches(model, capacity=0):
    """An exporter may leave a head's size symbolic. It is then that of the rotary tables."""
    tables = [2 * x.dims[-1] for x in model.graph.initializer if "cos_cache" in x.name]
    caches = {}
    for port in model.graph.input:
        if port.name.startswith(PAST):
            _, heads, _, size = (dim.dim_value for dim in port.type.tensor_type.shape.dim)
            caches[port.name] = np.zeros((1, heads, capacity, size or tables[0]), np.float32)
    return caches


class Engine:
    def __init__(self, path):
        self.model = onnx.load(path, load_external_data=False)
        self.takes_positions = "position_ids" in [port.name for port in self.model.graph.input]

    def restart(self, capacity):
        self.caches, self.length = empty_caches(self.model), 0

    def feed(self, ids):
        positions = np.arange(self.length, self.length + ids.shape[1])[None]
        self.length += ids.shape[1]
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, self.length), np.int64)}
        return self.run(feeds | ({"position_ids": positions} if self.takes_positions else {}))


class Planish(Engine):
    def __init__(self, path, threads):
        super().__init__(path)
        self.program = planish.compile(path, threads=threads)
        self.presents = {name: name.replace(PAST, PRESENT) for name in empty_caches(self.model)}

    def run(self, feeds):
        results = self.program.run(feeds | self.caches, donate=self.caches)
        self.caches = {past: results[present] for past, present in self.presents.items()}
        return results["logits"]


class OnnxRuntime(Engine):
    """GroupQueryAttention gets one buffer for past and present, as onnxruntime-genai gives it."""

    def __init__(self, path, threads, accuracy_level=None):
        super().__init__(path)
        whole = onnx.load(path)
        for node in whole.graph.node:
            if node.op_type == "MatMulNBits":
                kept = [x for x in node.attribute if x.name != "accuracy_level"]
                del node.attribute[:]
                level = onnx.helper.make_attribute("accuracy_level", accuracy_level)
                node.attribute.extend([*kept, level])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # This is for MatMulNBits that it makes itself, of DequantizeLinear and MatMul.
        options.add_session_config_entry(
            "session.qdq_matmulnbits_accuracy_level", str(accuracy_level or 1)
        )
        self.session = onnxruntime.InferenceSession(whole.SerializeToString(), options)
        self.shares = any(node.op_type == "GroupQueryAttention" for node in whole.graph.node)
        self.outputs = ["logits", *(x.replace(PAST, PRESENT) for x in empty_caches(self.model))]

    def restart(self, capacity):
        super().restart(capacity)
        if self.shares:
            self.binding, self.caches = (
                self.session.io_binding(),
                empty_caches(self.model, capacity),
            )
            self.binding.bind_output("logits")
            for name, cache in self.caches.items():
                value = onnxruntime.OrtValue.ortvalue_from_numpy(cache)
                self.binding.bind_ortvalue_input(name, value)
                self.binding.bind_ortvalue_output(name.replace(PAST, PRESENT), value)
        self.vocabulary = self.session.get_outputs()[0].shape[-1]

    def run(self, feeds):
        if not self.shares:
            logits, *presents = self.session.run(self.outputs, feeds | self.caches)
            self.caches = dict(zip(self.caches, presents, strict=True))
            return logits
        for name, array in feeds.items():
            self.binding.bind_cpu_input(name, array)
        logits = np.empty((*feeds["input_ids"].shape, self.vocabulary), np.float32)
        self.binding.bind_ortvalue_output(
            "logits", onnxruntime.OrtValue.ortvalue_from_numpy(logits)
        )
        self.session.run_with_iobinding(self.binding)
        return logits


def generate(engine, ids, prompt):
    """Return the milliseconds of the prefill and of each step, and the last logits."""
    engine.restart(ids.shape[1])
    times = []
    for part in np.split(ids, range(prompt, ids.shape[1]), axis=1):
        start = time.perf_counter()
        logits = engine.feed(part)
        times.append(1e3 * (time.perf_counter() - start))
    return times[0], times[1:], logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("float32", type=Path)
    parser.add_argument("int4", type=Path)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    engines = {
        "planish int4": Planish(given.int4, given.threads),
        "ONNX Runtime int4, float32 inside": OnnxRuntime(given.int4, given.threads, 1),
        "ONNX Runtime int4, int8 inside": OnnxRuntime(given.int4, given.threads, 4),
        "planish float32": Planish(given.float32, given.threads),
        "ONNX Runtime float32": OnnxRuntime(given.float32, given.threads),
    }
    ids = np.random.default_rng(0).integers(100, 10_000, (1, given.prompt + given.steps))
    turn = partial(generate, ids=ids, prompt=given.prompt)
    runs = take_turns(engines, turn, range(given.rounds), SETTLING_SECONDS)
    steps = {name: statistics.median(t for run in runs[name] for t in run[1]) for name in runs}
    print("| engine | prefill, ms | step, ms | over planish int4 | error of the logits |")
    print("|---|---|---|---|---|")
    for name, found in runs.items():
        exact = "ONNX Runtime " + ("int4, float32 inside" if "int4" in name else "float32")
        logits, right = found[-1][2], runs[exact][-1][2]
        error = np.abs(logits - right).max() / np.abs(right).max()
        prefill, ratio = statistics.median(x[0] for x in found), steps[name] / steps["planish int4"]
        print(f"| {name} | {prefill:.0f} | {steps[name]:.2f} | {ratio:.2f} | {error:.0e} |")


if __name__ == "__main__":
    main()
