"""The operators that only a CUDA graph holds, traced without data and computed on the CPU."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

from planish.frontends.torch.region import RegionSource, input_for
from planish.frontends.torch.tensors import as_array, as_tensor, inverse, memory_order
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device

aten = torch.ops.aten
KERNELS = {
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(
        q, k, v, 0, True, scale=0.2
    ),
    "efficient": lambda *x: aten._scaled_dot_product_efficient_attention(*x, False, scale=0.2),
    "cudnn": lambda *x: aten._scaled_dot_product_cudnn_attention(*x, False, scale=0.2),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_attention(kernel):
    inputs = [*torch.randn(3, 2, 2, 8, 16), torch.randn(2, 2, 8, 8)]
    graph = make_fx(lambda *x: KERNELS[kernel](*x)[0])(*(x.to("meta") for x in inputs)).graph
    graph.eliminate_dead_code()
    reads = {node: input_for(node) for node in graph.find_nodes(op="placeholder")}
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    program = compile_source(RegionSource(nodes, reads, nodes[-1:], {}), open_device("cpu"))
    feeds = {node.name: as_array(x) for node, x in zip(reads, inputs, strict=True)}
    [stored] = program.run(feeds).values()
    actual = as_tensor(stored).permute(inverse(memory_order(nodes[-1].meta["val"])))
    masking = {"is_causal": True} if kernel == "flash" else {"attn_mask": inputs[3]}
    expected = scaled_dot_product_attention(*inputs[:3], scale=0.2, **masking)
    torch.testing.assert_close(actual, expected)
