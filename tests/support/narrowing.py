"""Models for the tests of `precision=`, which run on every device."""

import numpy as np
import torch
import transformers

from planish.data.feeds.graphs import all_nodes
from planish.ir.dtypes import DType
from planish.ir.graph import Segment
from planish.ir.reductions import Attend, Dot, reductions_in


def rounded(array, precision):
    return array.astype(DType[precision].numpy).astype(np.float64)


def matmul_types(program):
    """Return the name of the type in which each matmul or attention of a call multiplies."""
    [variant] = program._variants
    segments = [node for node in all_nodes(variant.graph) if isinstance(node, Segment)]
    found = [reductions_in(*node.terms)[:1] for segment in segments for node in segment.nodes]
    return [r.precision.name for each in found for r in each if isinstance(r, Dot | Attend)]


class _Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def loud_t5(layers, hidden_gain):
    """Return an exported T5 encoder, inputs, and its output. Like the real one, it has a residual
    stream past float16's range; `hidden_gain` scales the activations inside each feed-forward."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": layers}
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, **sizes)).eval()
    ids, mask = torch.randint(50, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    with torch.no_grad():
        for block in model.encoder.block:
            dense = block.layer[1].DenseReluDense
            dense.wi.weight *= hidden_gain
            dense.wo.weight *= 1e5 / hidden_gain
        expected = _Encoder(model)(ids, mask).numpy()
    exported = torch.export.export(_Encoder(model), (ids, mask))
    return exported, {"ids": ids.numpy(), "mask": mask.numpy()}, expected
