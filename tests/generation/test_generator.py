import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import planish
from planish.errors import ExecutionError, InputError, ModelError

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.language_models import END, greedy, ids, small_model  # noqa: E402

from planish.generation.decoders.traced import TracedSource  # noqa: E402

RAGGED = [ids(1), ids(31, 1), ids(32, 2), ids(70, 3)]
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3_text": WINDOWED,
    "phi3": {"sliding_window": 20},
    "gpt2": {},
    "bloom": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWED},
}


def tokens_of(completions):
    return [completion.tokens for completion in completions]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_transformers(kind):
    model = small_model(kind, **KINDS[kind])
    expected = [greedy(model, prompt, 12) for prompt in RAGGED]
    assert tokens_of(planish.Generator(model).generate(RAGGED, max_new_tokens=12)) == expected
    assert greedy(model, RAGGED[1], 12) == expected[1], "the model was changed"


def test_on_the_gpu(llama, gpu, monkeypatch):
    monkeypatch.setattr("planish.generation.generator.open_device", lambda *_: gpu)
    generator, prompts = planish.Generator(llama, max_length=64), RAGGED[:3]
    count = 3 if gpu.target.interpreted else 20
    expected = [greedy(llama, prompt, count) for prompt in prompts]
    assert tokens_of(generator.generate(prompts, max_new_tokens=count)) == expected
    drawn = generator.generate(prompts[:1], max_new_tokens=2, temperature=2, top_p=1e-6, top_k=9)
    assert drawn[0].tokens == expected[0][:2]


def test_a_gpu_starts_each_step_before_it_is_asked_for(llama, gpu, monkeypatch):
    """The second request crosses the end of a page, and the first leaves the batch early."""
    monkeypatch.setattr("planish.generation.generator.open_device", lambda *_: gpu)
    generator, prompts = planish.Generator(llama, max_length=64), [ids(3), ids(29, 1)]
    decoder, asked = generator._engine._decoder, []
    step = decoder._step
    monkeypatch.setattr(decoder, "_step", lambda x, *rest: asked.append(x) or step(x, *rest))
    expected = [greedy(llama, prompt, count) for prompt, count in zip(prompts, (3, 6), strict=True)]
    requests = [
        generator._request(x, {"max_new_tokens": len(y)})
        for x, y in zip(prompts, expected, strict=True)
    ]
    with generator._running(requests):
        assert [generator._finish(x).completion().tokens for x in requests] == expected
    assert sum(map(torch.is_tensor, asked)) == 3
    assert len(asked) == 2 + 5, "a step ran twice"
    [runner] = decoder._program._variants[0].runners.values()
    assert not runner.fallible, "the host waits for a check"


def test_another_kind_of_state_is_refused_by_name():
    with pytest.raises(ModelError, match="MambaForCausalLM: its state is not a KV cache"):
        planish.Generator(small_model("mamba"))


def test_long_prompts_run_in_chunks_and_a_known_prefix_is_not_run_again(generator, llama):
    prompts = [ids(700, 5), ids(600, 5) + ids(40)]
    requests = [generator._request(list(x), {"max_new_tokens": 5}) for x in prompts]
    with generator._running(requests):
        got = [generator._finish(request).completion().tokens for request in requests]
    assert got == [greedy(llama, prompt, 5) for prompt in prompts]
    assert requests[1].reused == 576


def test_threads_share_the_keys_of_one_head():
    model = small_model("gpt_oss", num_key_value_heads=1, **KINDS["gpt_oss"])
    prompt = ids(800)
    [got] = planish.Generator(model, threads=3).generate([prompt], max_new_tokens=5)
    assert got.tokens == greedy(model, prompt, 5)


def test_score(generator, llama):
    tokens = torch.tensor(ids(300))
    expected = llama(tokens[None]).logits[0].log_softmax(-1)[range(299), tokens[1:]]
    np.testing.assert_allclose(generator.score(tokens), expected.detach(), atol=2e-4)
    assert generator.score([3]) == []


def test_repetition_penalty(generator, llama):
    got = generator.generate(RAGGED, max_new_tokens=20, repetition_penalty=1.7)
    assert tokens_of(got) == [greedy(llama, x, 20, repetition_penalty=1.7) for x in RAGGED]


def test_a_seeded_request_gets_what_it_would_alone(generator):
    def run(seed):
        options = {"temperature": 1 + seed / 4, "top_p": 0.9, "top_k": 20 * (seed % 2)}
        return generator.generate([RAGGED[seed % 4]], max_new_tokens=30, seed=seed, **options)

    alone = [*map(run, range(8))]
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(run, range(8))] == alone
    first, second = generator.generate([ids(3)] * 2, max_new_tokens=30, temperature=3)
    assert first.tokens != second.tokens


def test_text_streams_and_stops(generator):
    options = {"max_new_tokens": 60, "ignore_eos": True}
    [whole] = generator.generate(["naïve ☃"], **options)
    assert whole.text == generator.tokenizer.decode(whole.tokens, skip_special_tokens=True)
    assert whole.finish_reason == "length" and len(whole.tokens) == 60
    assert "".join(generator.stream("naïve ☃", **options)) == whole.text
    stop = whole.text[20:23]
    [cut] = generator.generate(["naïve ☃"], stop=stop, **options)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert "".join(generator.stream("naïve ☃", stop=[stop], **options)) == cut.text


def test_chat_goes_through_the_template(generator):
    messages = [{"role": "user", "content": "hi"}]
    answer = generator.chat(messages, max_new_tokens=9)
    assert [answer] == generator.generate(["user: hi\nassistant:"], max_new_tokens=9)
    assert "".join(generator.stream(messages, max_new_tokens=9)) == answer.text


def test_defaults_come_from_the_generation_config(generator, llama, monkeypatch):
    expected = greedy(llama, ids(5), 6)
    monkeypatch.setattr(
        generator, "config", {"eos_token_id": [END, expected[3]], "max_new_tokens": 6}
    )
    [ended] = generator.generate([ids(5)])
    assert ended.tokens == expected[: expected.index(expected[3]) + 1]
    assert ended.finish_reason == "stop"
    assert generator.generate([ids(5)], ignore_eos=True)[0].tokens == expected
    generator.config["no_repeat_ngram_size"] = 2
    with pytest.raises(ModelError, match="no_repeat_ngram_size"):
        generator.generate([ids(5)])


def test_limits_of_length(generator):
    assert len(generator.generate([ids(1020)], ignore_eos=True)[0].tokens) == 4
    assert generator.generate([ids(3)], max_new_tokens=0)[0].tokens == []
    assert generator.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ("text", {}, "list"),
        ([1, 2], {}, "list"),
        ([[]], {}, "empty"),
        ([[1.5]], {}, "token ids"),
        ([[END + 1]], {}, "vocabulary"),
        ([[-1]], {}, "vocabulary"),
        ([[1] * 1024], {}, "limit is 1023"),
        (["x" * 10**7], {}, "longer"),
        (["\ud800"], {}, "Unicode"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 2}, "top_p"),
        ([[1]], {"top_k": 1.5}, "top_k"),
        ([[1]], {"stop": [""]}, "stop"),
        ([[1]], {"num_beams": 2}, "num_beams"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_calls_name_their_cause(generator, prompts, options, cause):
    with pytest.raises(InputError, match=cause):
        generator.generate(prompts, **options)


def test_an_abandoned_stream_frees_its_pages(generator):
    stream, pages = generator.stream("hello", ignore_eos=True), generator._engine.scheduler.pages
    next(stream)
    assert pages.available < pages.count
    stream.close()
    assert not generator._engine.step() and pages.available == pages.count


def test_a_request_that_overflows_spoils_no_other(llama):
    model = small_model()
    model.model.embed_tokens.weight.data[9] = torch.inf
    generator = planish.Generator(model)
    with pytest.raises(ExecutionError, match="NaN"):
        generator.generate([[1] * 20 + [9]], max_new_tokens=2)
    assert generator.generate([[1]], max_new_tokens=4)[0].tokens == greedy(llama, [1], 4)


def test_a_second_start_traces_nothing_unless_the_model_changed(
    generator, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(TracedSource, "_refusing", lambda _: pytest.fail("traced"))
    assert planish.Generator(folder).score(ids(9)) == generator.score(ids(9))
    changed = shutil.copytree(folder, tmp_path / "changed")
    config = json.loads((changed / "config.json").read_text())
    (changed / "config.json").write_text(
        json.dumps(config | {"rms_norm_eps": 0.5 + np.random.rand()})
    )
    with pytest.raises(pytest.fail.Exception, match="traced"):
        planish.Generator(changed)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_16_bit_checkpoint_computes_in_float32(tmp_path, quantize):
    model = small_model(hidden_size=128, intermediate_size=128, initializer_range=0.05).bfloat16()
    model.save_pretrained(tmp_path)
    generator, tokens = planish.Generator(tmp_path, quantize=quantize), torch.tensor(ids(20))
    exact = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    expected = exact(tokens[None]).logits[0].log_softmax(-1)[range(19), tokens[1:]].detach()
    np.testing.assert_allclose(generator.score(tokens), expected, atol=0.05 if quantize else 1e-4)
    [variant] = generator._engine._decoder._program._variants
    held = sum(x.nbytes for x in variant.weights.values())
    assert held < model.num_parameters() * (1.6 if quantize else 2.6)
    with pytest.raises(InputError, match="tokenizer"):
        generator.generate(["text"])
