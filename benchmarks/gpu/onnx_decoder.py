"""Time an ONNX decoder's steps through `Program.run`, with its growing KV caches donated.

    python benchmarks/gpu/onnx_decoder.py 1b [--form genai]

The model has Llama 3's shapes and random weights in float16. Its form is that of Optimum, which
PyTorch's exporter writes, or that of onnxruntime-genai's builder, with GroupQueryAttention.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper

import planish

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]

from generation import LLAMAS, copy_rate, random_llama
from support.with_past import WithPast

PROMPT, STEPS = 128, 64
PAST, PRESENT = "past_key_values", "present"


def cache_names(config):
    layers = range(config.num_hidden_layers)
    return [f"{PAST}.{layer}.{part}" for layer in layers for part in ("key", "value")]


def empty_cache(model, batch=1, length=0):
    shape = batch, model.config.num_key_value_heads, length, model.config.head_dim
    return torch.zeros(shape, dtype=model.dtype, device=model.device)


def optimum_form(model, path):
    """Return the graph, and the weights that it names.

    The exporter is slow on large weights, so it traces a narrow model with the same heads.
    """
    narrow, pasts = copy.deepcopy(model.config), cache_names(model.config)
    narrow.hidden_size = narrow.intermediate_size = narrow.vocab_size = narrow.num_attention_heads
    twin = transformers.AutoModelForCausalLM.from_config(narrow, dtype=model.dtype)
    axes = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "position_ids")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    example = [torch.ones(2, n, dtype=torch.int64) for n in (3, 8, 3)]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            WithPast(twin).eval(),
            (*example, *(empty_cache(twin, 2, 5) for _ in pasts)),
            path,
            input_names=["input_ids", "attention_mask", "position_ids", *pasts],
            output_names=["logits", *(name.replace(PAST, PRESENT) for name in pasts)],
            dynamic_axes=axes,
            export_params=False,
            do_constant_folding=False,
            dynamo=False,
        )
    proto, wrapper = onnx.load(path), WithPast(model)
    known = wrapper.state_dict() | dict(wrapper.named_buffers())
    weights = {port.name: known[port.name] for port in proto.graph.input if port.name not in axes}
    del proto.graph.input[len(axes) :]
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto, weights


def genai_form(model, _path):
    config, inner, nodes, weights = model.config, model.model, [], {}

    def weight(tensor):
        weights[name := f"weight{len(weights)}"] = tensor
        return name

    def node(kind, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"value{len(nodes)}"]
        nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def linear(x, *layers, **options):
        return node("MatMul", x, weight(torch.cat([each.weight for each in layers]).T), **options)

    def norm(x, skip, layer):
        """Return the normalised sum, and the sum."""
        gain, options = weight(layer.weight), {"epsilon": config.rms_norm_eps}
        if skip is None:
            return node("SimplifiedLayerNormalization", x, gain, axis=-1, **options), x
        outputs = [f"value{len(nodes)}", "", "", f"sum{len(nodes)}"]
        options |= {"outputs": outputs, "domain": "com.microsoft"}
        return node("SkipSimplifiedLayerNormalization", x, skip, gain, **options), outputs[-1]

    one = node("Constant", value_ints=[1])
    last = node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = node("Gather", node("Shape", "attention_mask"), node("Constant", value_int=1))
    lengths = [node("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    positions = torch.arange(config.max_position_embeddings, device=model.device)[None]
    turns = inner.rotary_emb(inner.norm.weight, positions)
    tables = [weight(x[0, :, : config.head_dim // 2]) for x in turns]
    x, skip = node("Gather", weight(inner.embed_tokens.weight), "input_ids"), None
    pasts = cache_names(config)
    for layer, *caches in zip(inner.layers, pasts[::2], pasts[1::2], strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        normed, x = norm(x, skip, layer.input_layernorm)
        packed = linear(normed, attention.q_proj, attention.k_proj, attention.v_proj)
        attended = node(
            *("GroupQueryAttention", packed, "", "", *caches, *lengths, *tables),
            outputs=[f"value{len(nodes)}", *(name.replace(PAST, PRESENT) for name in caches)],
            domain="com.microsoft",
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            do_rotary=1,
        )
        normed, x = norm(x, linear(attended, attention.o_proj), layer.post_attention_layernorm)
        gate = linear(normed, mlp.gate_proj)
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), linear(normed, mlp.up_proj))
        skip = linear(gated, mlp.down_proj)
    linear(norm(x, skip, inner.norm)[0], model.lm_head, outputs=["logits"])

    port, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    cache = ["batch", config.num_key_value_heads, "past", config.head_dim]
    inputs = [
        port("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        port("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *(port(name, half, cache) for name in pasts),
    ]
    outputs = [port(name.replace(PAST, PRESENT), half, None) for name in ("logits", *pasts)]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets), weights


FORMS = {"optimum": optimum_form, "genai": genai_form}


def export(model, form, folder):
    path = Path(folder, "model.onnx")
    proto, weights = FORMS[form](model, path)
    with Path(folder, "weights").open("wb") as file:
        for name, tensor in weights.items():
            array = tensor.detach().contiguous().cpu().numpy()
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            stored = proto.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
            stored.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                stored.external_data.add(key=key, value=str(value))
            file.write(array.data)
    onnx.save(proto, path)
    return path


def decode(program, model, prompt, steps):
    """Yield the logits of each greedy token. The host makes the inputs, and sees each token."""
    names = {port.name for port in program.inputs}
    presents = {name: name.replace(PAST, PRESENT) for name in cache_names(model.config)}
    caches, tokens, length = {name: empty_cache(model) for name in presents}, prompt, 0
    for _ in range(steps + 1):
        start, length = length, length + len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), np.int64)}
        if "position_ids" in names:
            feeds["position_ids"] = np.arange(start, length)[None]
        results = program.run(feeds | caches, donate=caches)
        caches = {past: results[present] for past, present in presents.items()}
        logits = results["logits"][0, -1]
        tokens = [logits.argmax().item()]
        yield logits


def check(program, model, prompt):
    logits = torch.stack([*decode(program, model, prompt, 8)]).float()
    tokens = torch.tensor([prompt + logits.argmax(-1).tolist()[:-1]], device=model.device)
    with torch.no_grad():
        wanted = model(tokens).logits[0, len(prompt) - 1 :].float()
    error = (logits - wanted).abs().max() / wanted.abs().max()
    assert error < 0.02, f"the logits are off by {error:.3f} of the greatest"


def timer(model, form):
    with tempfile.TemporaryDirectory() as folder:
        program = planish.compile(export(model, form, folder), device="cuda")
        prompt = np.random.default_rng(0).integers(0, model.config.vocab_size, PROMPT).tolist()
        check(program, model, prompt)

    def step_seconds():
        marks = [time.perf_counter() for _ in decode(program, model, prompt, STEPS)]
        return statistics.median(np.diff(marks))

    return step_seconds


def prepare(size: str, form: str = "optimum"):
    """Return a function that decodes after a prompt, and gives the median seconds of a step."""
    return timer(random_llama(size, "cuda").half(), form)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("size", choices=LLAMAS)
    parser.add_argument("--form", choices=FORMS, default="optimum")
    given = parser.parse_args()
    model = random_llama(given.size, "cuda").half()
    step = timer(model, given.form)()
    layers = [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
    limit = sum(x.weight.nbytes for x in layers) / copy_rate("cuda")
    print(f"a step takes {step * 1e3:.2f} ms, {step / limit:.2f} times the memory's limit")


if __name__ == "__main__":
    main()
