"""Runs a frozen graph or a SavedModel in TensorFlow, as a reference."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from planish.executable.signature import Feeds
from planish.frontends import read
from planish.frontends.formats import SAVED_MODEL_START, framework_of
from planish.system.disk import first_bytes
from planish.tools.engines.job import EngineError, Job, Result, Session


def open_tensorflow(job: Job) -> Session:
    if framework_of(job.model) != "tensorflow":
        raise EngineError("it runs only TensorFlow graphs and SavedModels")
    # With oneDNN on, TensorFlow 2.22 may fuse a layer norm with the wrong epsilon.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    from tensorflow.compat import v1 as tf

    config = tf.ConfigProto(device_count={"GPU": 0}, intra_op_parallelism_threads=job.threads)
    session, path = tf.Session(graph=tf.Graph(), config=config), Path(job.model)
    inputs, outputs = {}, {}
    with session.graph.as_default():
        if path.is_dir() or first_bytes(path).startswith(SAVED_MODEL_START):
            folder = path if path.is_dir() else path.parent
            offered = tf.saved_model.load(session, ["serve"], str(folder)).signature_def
            own = [name for name in offered if not name.startswith("__")]
            signature = offered["serving_default" if "serving_default" in own else own[0]]
            inputs = {key: info.name for key, info in signature.inputs.items()}
            outputs = {key: info.name for key, info in signature.outputs.items()}
        else:
            tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
    names = [port.name for port in read(path, None, job.outputs).outputs]
    fetches = [outputs.get(name, _tensor(name)) for name in names]

    def run(feeds: Feeds) -> Result:
        fed = {inputs.get(name, _tensor(name)): x for name, x in feeds.items()}
        return Result(dict(zip(names, map(np.asarray, session.run(fetches, fed)), strict=True)))

    return run


def _tensor(name: str) -> str:
    return name if ":" in name else f"{name}:0"
