"""Rank sentences by meaning with all-MiniLM-L6-v2, compiled to native code.

python examples/similarity.py ["a question"] [--device cuda]
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import planish

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The central bank raised interest rates again.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "A compiler turns a program into machine code.",
    "Our cat sleeps on the windowsill all afternoon.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank sentences by how well they answer.")
    parser.add_argument("question", nargs="?", default="How do I bake bread?")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([arguments.question, *SENTENCES])
    ids = np.array([sentence.ids for sentence in encoded], np.int64)
    mask = np.array([sentence.attention_mask for sentence in encoded], np.int64)

    program = planish.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), arguments.device)
    start = time.perf_counter()
    results = program.run(
        {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    )
    elapsed = time.perf_counter() - start

    embeddings = (results["last_hidden_state"] * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"{arguments.question}  ({elapsed * 1e3:.0f} ms)")
    scores = embeddings[1:] @ embeddings[0]
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
