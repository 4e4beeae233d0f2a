"""Prints docs/operators.md from the readers' registries. Needs PyTorch.

python scripts/list_operators.py > docs/operators.md
"""

import textwrap
from collections import defaultdict

import planish.frontends.torch.operators  # noqa: F401
from planish.frontends.dataflow.model import LASTING
from planish.frontends.mxnet.source import REGISTRY as MXNET
from planish.frontends.mxnet.symbols import VARIABLE
from planish.frontends.onnx import registry as onnx
from planish.frontends.tensorflow.source import REGISTRY as TENSORFLOW
from planish.frontends.torch import registry as torch


def paragraphs():
    yield "# Operators"
    yield (
        "What each reader decodes. An operator or an attribute value that is not supported is an "
        "error that names it. `python scripts/list_operators.py > docs/operators.md` writes this "
        "page, and a test keeps it current."
    )
    yield "## ONNX"
    yield "A standard operator that is not listed is read too if onnx defines it as a function."
    domains = defaultdict(list)
    for domain, name in onnx.operators():
        domains[domain or "ai.onnx"].append(name)
    for domain, names in sorted(domains.items()):
        yield from listing(f"### {domain}", names)
    yield from listing("## PyTorch", torch.operators())
    yield "Other ATen operators are read too if PyTorch can decompose them into these."
    yield from listing("### On complex tensors", torch.operators(is_complex=True))
    yield from listing("## TensorFlow", TENSORFLOW.decoders.keys() - {LASTING})
    yield "Placeholders become inputs, and the variables of a SavedModel become weights."
    yield from listing("## MXNet", MXNET.decoders.keys() - {VARIABLE})


def listing(heading, names):
    yield heading
    ordered = sorted(names, key=lambda name: (name.lower().lstrip("_"), name))
    yield f"{len(ordered)} in all: {', '.join(f'`{name}`' for name in ordered)}."


if __name__ == "__main__":
    print("\n\n".join(textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs()))
