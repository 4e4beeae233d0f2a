import re
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from support.onnx_text import parse, read

from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.target import named_target
from planish.ir.printer import format_graph
from planish.passes.pipeline import stages

ROOT = Path(__file__).parent.parent


def test_the_architecture_page_shows_what_the_passes_make():
    page = (ROOT / "docs/architecture.md").read_text()
    model = parse(re.search(r"^classifier .*?^}", page, re.M | re.S)[0])
    for name, shape in {"w": (64, 48), "b": (48,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    graph, _ = read(model).build(None)
    device = CpuDevice(target=named_target("x86-64-v4"))
    graphs = {"import": graph, **dict(stages(graph, device.before_fusion, device.after_fusion))}
    shown = re.findall(r"^```ir (\w+)\n(.*?)^```", page, re.M | re.S)
    assert len(shown) == 3
    for stage, text in shown:
        assert text in format_graph(graphs[stage])


def test_ci_runs_the_test_command_of_the_readme():
    command = re.search(r"^pip install .*pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci/run").read_text().splitlines()
