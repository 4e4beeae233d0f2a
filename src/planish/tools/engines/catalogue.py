"""Lists the engines, and loads a model into each. One is imported only when it is opened."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from planish.executable.signature import Feeds
from planish.frontends.formats import framework_of
from planish.system.cores import usable_cores
from planish.tools.engines.job import EngineError, Job, Result, Session
from planish.tools.engines.tensorflow import open_tensorflow
from planish.tools.engines.torch import open_torch
from planish.tools.programs import open_program


@dataclass(frozen=True)
class Engine:
    package: str
    open: Callable[[Job], Session]
    has_optimiser: bool = False
    """Whether it heeds `Job.optimise`."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _planish(job: Job) -> Session:
    program = open_program(job)
    return lambda feeds: Result(program.run(feeds))


def _float64(job: Job) -> Session:
    from planish.tools.engines.float64 import open_float64

    return open_float64(job)


def _onnxruntime(job: Job) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    # With no count of threads it would pin one to each core, which a restricted cpuset refuses.
    options.intra_op_num_threads = job.threads or usable_cores()
    if not job.optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Without this, its matmuls of uint8 and int8 saturate on AVX2.
        options.add_session_config_entry("session.x64quantprecision", "1")
    kind, _, number = job.device.partition(":")
    provider = "CPUExecutionProvider" if kind == "cpu" else "CUDAExecutionProvider"
    if provider not in ort.get_available_providers():
        raise EngineError(f"this build of it has no {provider}")
    model: str | bytes = job.model
    if job.outputs is not None:
        from planish.tools.onnx_parts import with_outputs

        model = with_outputs(job.model, job.outputs)
        folder = str(Path(job.model).absolute().parent)
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    settings = {"device_id": number} if number else {}
    session = ort.InferenceSession(model, options, [(provider, settings)], enable_fallback=0)
    if provider not in session.get_providers():
        raise EngineError(f"its {provider} did not start")
    names = [port.name for port in session.get_outputs()]

    def run(feeds: Feeds) -> Result:
        return Result(dict(zip(names, session.run(None, feeds), strict=True)))

    return run


def _openvino(job: Job) -> Session:
    if job.device != "cpu":
        raise EngineError(f"it does not run on {job.device}")
    import openvino

    # Left alone, it would compute in bfloat16 where the CPU can.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": job.threads or usable_cores(),
    }
    compiled = openvino.Core().compile_model(job.model, "CPU", settings)
    request = compiled.create_infer_request()
    ports = [(name, port) for port in compiled.outputs for name in port.get_names()]

    def run(feeds: Feeds) -> Result:
        results = request.infer(dict(feeds), share_inputs=True)
        return Result({name: results[port] for name, port in ports})

    return run


ENGINES = {
    "planish": Engine("planish", _planish),
    "float64": Engine("planish", _float64),
    "onnxruntime": Engine("onnxruntime", _onnxruntime, has_optimiser=True),
    "openvino": Engine("openvino", _openvino),
    "tensorflow": Engine("tensorflow", open_tensorflow),
    "torch": Engine("torch", open_torch),
}


def usual_reference(model: str) -> str:
    own = framework_of(model) or "onnxruntime"
    return own if own in ENGINES and ENGINES[own].is_installed else "float64"
