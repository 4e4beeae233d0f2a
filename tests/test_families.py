"""Well-known architectures, as each of PyTorch's exporters spells them."""

import onnx
import pytest
from support.families import FAMILIES, export
from support.onnx_text import read
from support.peer import check_against_onnxruntime

from planish.ir.graph import ReadSizes


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", FAMILIES)
def test_one_program_serves_every_size(name, dynamo, tmp_path):
    family = FAMILIES[name]
    export(family, tmp_path / "model.onnx", dynamo=dynamo)
    model = onnx.load(tmp_path / "model.onnx")
    check_against_onnxruntime(model, *map(family.feeds, family.sizes), tolerance=1e-4)
    graph, _ = read(model).build(None)
    if all(node.op_type != "NonZero" for node in model.graph.node):
        assert not [node.origins for node in graph.nodes if isinstance(node, ReadSizes)]
