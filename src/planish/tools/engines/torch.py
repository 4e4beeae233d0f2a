"""Runs a .pt2 file in PyTorch's eager mode, as a reference."""

from __future__ import annotations

import numpy as np

from planish.executable.signature import Feeds
from planish.frontends.formats import framework_of
from planish.tools.engines.job import EngineError, Job, Result, Session


def open_torch(job: Job) -> Session:
    if framework_of(job.model) != "torch":
        raise EngineError("it runs only .pt2 files")
    import torch

    from planish.frontends.torch.exported import held_values, load, output_places
    from planish.frontends.torch.tensors import as_array, as_tensor

    if job.threads:
        torch.set_num_threads(job.threads)
    program = load(job.model)
    held, places = held_values(program), output_places(program, job.outputs)

    def argument(node: torch.fx.Node, feeds: Feeds) -> object:
        if node.name not in feeds:
            return held.get(node.name, node.meta["val"])
        fed = as_tensor(np.array(feeds[node.name]))
        return fed if isinstance(node.meta["val"], torch.Tensor) else fed.item()

    def run(feeds: Feeds) -> Result:
        arguments = [argument(node, feeds) for node in program.graph.find_nodes(op="placeholder")]
        with torch.no_grad():
            results = program.graph_module(*arguments)[-len(program.graph_signature.user_outputs) :]
        arrays = {name: as_array(torch.as_tensor(results[at])) for name, at in places.items()}
        return Result(arrays)

    return run
