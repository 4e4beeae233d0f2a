"""ONNX decoders, as Optimum's exporter and onnxruntime-genai's builder write them."""

import shutil
import subprocess
import sys
import warnings

import pytest

import planish
from planish.errors import ModelError

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.language_models import greedy, ids  # noqa: E402
from support.with_past import WithPast  # noqa: E402

PROMPTS = [ids(1), ids(40, 1), ids(600, 2)]
NAMES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def assert_as_transformers(generator, llama):
    got = generator.generate(PROMPTS, max_new_tokens=10)
    assert [completion.tokens for completion in got] == [greedy(llama, x, 10) for x in PROMPTS]
    assert generator.chat([{"role": "user", "content": "hi"}], max_new_tokens=3).text


@pytest.fixture
def exported(llama, folder, tmp_path):
    exported = shutil.copytree(folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safe*"))
    inputs = [
        "input_ids",
        "attention_mask",
        "position_ids",
        *(f"past_key_values.{x}" for x in NAMES),
    ]
    axes = {name: {0: "batch", 1: name} for name in inputs[:3]}
    axes |= {name: {0: "batch", 2: "past"} for name in inputs[3:]}
    example = [torch.ones(2, n, dtype=torch.int64) for n in (3, 8, 3)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            WithPast(llama).eval(),
            (*example, *(torch.zeros(2, 2, 5, 8) for _ in NAMES)),
            exported / "model.onnx",
            input_names=inputs,
            output_names=["logits", *(f"present.{x}" for x in NAMES)],
            dynamic_axes=axes,
            dynamo=False,
        )
    return exported


def test_optimum_layout(llama, generator, exported):
    from_onnx = planish.Generator(exported)
    assert_as_transformers(from_onnx, llama)
    assert from_onnx.score(ids(200)) == pytest.approx(generator.score(ids(200)), abs=1e-3)


def test_on_a_gpu_each_request_replays_one_graph(llama, exported, gpu, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(gpu.target.interpreted)))
    generator, prompts = planish.Generator(exported, device="cuda"), [ids(3), ids(6, 1)]
    got = generator.generate(prompts, max_new_tokens=5)
    assert [completion.tokens for completion in got] == [greedy(llama, x, 5) for x in prompts]
    [runner] = generator._engine._decoder._program._variants[-1].runners.values()
    assert sum(bool(shape.captured) for shape in runner.shapes.values()) == len(prompts)


def test_genai_layout(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    from support.language_models import byte_tokenizer, small_model

    model = small_model(hidden_size=64, head_dim=16, bos_token_id=1)
    model.save_pretrained(tmp_path / "source")
    byte_tokenizer().save_pretrained(tmp_path / "source")
    flags = ["-i", "source", "-o", "built", "-c", "cache", "-p", "fp32", "-e", "cpu"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *flags]
    subprocess.run([*builder, "--extra_options", "hf_token=false"], cwd=tmp_path, check=True)
    assert_as_transformers(planish.Generator(tmp_path / "built"), model)


def test_a_model_with_no_cache_is_refused(save):
    with pytest.raises(ModelError, match="past_key_values"):
        planish.Generator(save("g (int64[1, n] input_ids) => (logits) { logits = Neg(input_ids) }"))
