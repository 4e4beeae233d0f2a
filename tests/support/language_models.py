"""Small random language models, a tokenizer of bytes, and transformers' answers to compare with."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_SMALL = {
    "vocab_size": END + 1,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "eos_token_id": END,
    "bos_token_id": None,
    "pad_token_id": None,
}


def small_model(kind="llama", **settings):
    torch.manual_seed(0)
    if kind not in ("gpt2", "bloom", "mamba"):
        settings = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8} | settings
    config = transformers.AutoConfig.for_model(kind, **_SMALL | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def byte_tokenizer():
    """Most characters take several of its tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=TEMPLATE
    )


def greedy(model, prompt, count, **settings):
    ids = torch.tensor([prompt])
    settings |= {"max_new_tokens": count, "do_sample": False, "pad_token_id": END}
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return tokens[0, len(prompt) :].tolist()


def ids(count, start=0):
    return [(start + 7 * n * n + n) % END for n in range(count)]
