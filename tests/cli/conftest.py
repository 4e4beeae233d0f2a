from dataclasses import replace

import pytest

from planish.backends.cpu import pipeline
from planish.ir.graph import Map


@pytest.fixture
def plant(monkeypatch):
    """Make a pass miscompile each map that holds all of the named nodes."""

    def plant_fault(name, nodes, fault):
        original = getattr(pipeline, name)

        def faulty(graph):
            graph = original(graph)
            return graph.with_nodes(
                replace(node, body=fault(node.body))
                if isinstance(node, Map) and set(nodes) <= set(node.origins)
                else node
                for node in graph.nodes
            )

        monkeypatch.setattr(pipeline, name, faulty)

    return plant_fault


_SHIM = """\
import os, sys
sys.path.remove(os.path.dirname(__file__))
del sys.modules["onnxruntime"]
import onnxruntime as real

class Session(real.InferenceSession):
    def __init__(self, model, options, *rest, **settings):
        optimises = options.graph_optimization_level != real.GraphOptimizationLevel.ORT_DISABLE_ALL
        {on_load}
        super().__init__(model, options, *rest, **settings)

    def run(self, names, feeds):
        return [{on_output} for x in super().run(names, feeds)]

real.InferenceSession = Session
"""


@pytest.fixture
def break_onnxruntime(tmp_path, monkeypatch):
    """Give ONNX Runtime a fault, in the processes that are started from now on."""

    def install(on_load="pass", on_output="x"):
        (folder := tmp_path / "shim").mkdir()
        (folder / "onnxruntime.py").write_text(_SHIM.format(on_load=on_load, on_output=on_output))
        monkeypatch.syspath_prepend(folder)

    return install
