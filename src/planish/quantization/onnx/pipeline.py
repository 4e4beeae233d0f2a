"""`planish.quantize`: the steps from a model to its quantised file, in order."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from planish import progress
from planish.data.feeds.generation import make_inputs
from planish.data.values import tensors_in
from planish.errors import InputError, ModelError
from planish.executable.signature import Feeds, Source
from planish.frontends import read
from planish.jit.compiler import compile_source
from planish.jit.devices import open_device
from planish.jit.program import Program
from planish.quantization.onnx import budget, measuring, samples, writing
from planish.quantization.onnx.draft import Draft, Nodes
from planish.quantization.onnx.folding import normalised
from planish.quantization.onnx.ranges import METHODS
from planish.quantization.onnx.reading import draft_of, open_original
from planish.quantization.onnx.running import compile_draft
from planish.quantization.onnx.schemes import SCHEMES, Forms, Task
from planish.quantization.onnx.splicing import Replacements

_MOST_DRIFT = 0.01
_ELEMENTS_TO_JUDGE, _MOST_MADE_UP = 256, 16


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `planish.quantize` did, and what it measured of the model that it wrote."""

    bytes_before: int
    bytes_after: int
    seconds_before: float
    seconds_after: float
    """The median time of a run on the first input."""
    error: float
    """The norm of the change in an output over the norm of that output, at its worst.

    For logits, that of the square roots of their probabilities counts too.
    """
    cosine: float
    divergence: float | None
    """The mean KL divergence of the distributions that logits give, if the model has logits."""
    quantized: tuple[str, ...]
    """The names of the layers that changed."""
    kept: Mapping[str, float]
    """The layers that `max_error` left alone, each with the error that it alone would cause."""


def quantize(
    model: object,
    output: str | os.PathLike[str],
    *,
    to: str,
    calibration: samples.Data | None = None,
    method: str = "mse",
    block_size: int = 32,
    max_error: float | None = None,
    inputs: samples.Data | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Report:
    """Write a model in low precision as standard ONNX, and report its size, speed and error.

    Args:
        model: a path to an ONNX file, its bytes, or an `onnx.ModelProto`. It is never changed.
        output: the file to write. Weights of over 1 GiB go beside it, with ".data" added.
        to: "int8", "int4", "fp8", "fp4" or "float16".
        calibration: typical inputs: a dict of arrays, a path to an .npz file, or several of
            either. Without them, int8 finds its ranges as it runs and fp8 has only weights.
        method: how the range of an activation is chosen: "minmax", "percentile" or "mse".
        block_size: how many int4 or fp4 weights share a scale.
        max_error: the most that `Report.error` may be. The most sensitive layers stay as they are.
            Without it, a result that is much worse than the original is an error.
        inputs: like `calibration`, but only to measure on; by default `calibration`, or made up.
        device: where the model runs meanwhile, as for `planish.compile`.
        threads: as for `planish.compile`.
    """
    _check_options(to, method, block_size, max_error)
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be a path, not {type(output).__name__}")
    for_ranges = samples.listed(calibration, "calibration data")
    for_measuring = samples.listed(inputs, "input data")
    if max_error not in (None, math.inf) and not (for_ranges or for_measuring):
        raise InputError("an error budget needs real inputs: give calibration data or inputs")
    original, target = open_original(model), open_device(device, threads)
    writing.check_output(
        Path(output), [*original.paths, *samples.paths_in(for_ranges + for_measuring)]
    )

    source = read(model, None, None)
    calibrated_on = samples.read_samples(for_ranges, source.inputs, "calibration data")
    measured_on = samples.read_samples(for_measuring, source.inputs, "input data")
    progress.report("compiling the original")
    before = compile_source(source, target)
    measured_on = measured_on or calibrated_on or _made_up(source, before)

    draft = draft_of(original, SCHEMES[to].least_opset)
    if original.is_old:
        _check_conversion(compile_draft(draft, target), before, measured_on[:1])
    draft = normalised(draft, target)
    task = Task(draft, calibrated_on, source, method, int(block_size), target)
    replacements = _replacements(SCHEMES[to].forms(task), draft)
    if not replacements:
        raise ModelError(
            f"the model has nothing to convert to {to}: no matmul, convolution, recurrent layer or "
            "embedding in it has constant floating-point weights that are finite, "
            f"{'within the range of float16, ' * (to == 'float16')}and not converted already"
        )

    judge = budget.Judge(draft, replacements, before, measured_on, target)
    trial = judge.within(max_error)
    limits = SCHEMES[to].limits
    limits = limits if for_ranges or for_measuring else limits.for_made_up_inputs()
    judge.check(trial, to, limits if max_error is None else None)
    seconds = measuring.latencies([before, trial.program], measured_on[0])
    progress.report("writing")
    return Report(
        bytes_before=original.size,
        bytes_after=writing.write(trial.draft, Path(output)),
        seconds_before=seconds[0],
        seconds_after=seconds[1],
        error=trial.distance.error,
        cosine=trial.distance.cosine,
        divergence=trial.distance.divergence,
        quantized=tuple(layer.name for layer in replacements if layer not in trial.kept),
        kept={layer.name: error for layer, error in trial.kept.items()},
    )


def _check_options(to: str, method: str, block_size: int, max_error: float | None) -> None:
    for name, given, known in (("to", to, [*SCHEMES]), ("method", method, [*METHODS])):
        if given not in known:
            raise InputError(f"{name} must be one of {known}, not {given!r}")
    if not isinstance(block_size, Integral) or not 1 < block_size < 1 << 31:
        raise InputError(f"block_size must be a whole number from 2 to 2**31, not {block_size!r}")
    if max_error is not None and not (isinstance(max_error, Real) and max_error > 0):
        raise InputError(f"max_error must be a number above zero, not {max_error!r}")


def _made_up(source: Source, original: Program) -> list[Feeds]:
    """Make enough inputs that the error of a small output is not a matter of chance."""
    first = make_inputs(source, {}, 1, 0)
    smallest = min((x.size for _, x in tensors_in(original.run(first)) if x.size), default=1)
    count = min(_MOST_MADE_UP, -(-_ELEMENTS_TO_JUDGE // smallest))
    # The seeds differ from those of the inputs that show the outlier channels.
    return [first, *(make_inputs(source, {}, 1, 1000 + n) for n in range(1, count))]


def _check_conversion(converted: Program, original: Program, runs: Sequence[Feeds]) -> None:
    drift, chance = (measuring.distance(x, original, runs).error for x in (converted, original))
    if drift > _MOST_DRIFT + 2 * chance:  # A model may be random.
        raise ModelError(
            f"onnx's conversion to a newer opset changes the model's results, by {drift:.2g}; "
            "export it again at opset 13 or later"
        )


def _replacements(forms: Forms, draft: Draft) -> Replacements:
    replacements = {}
    for number, (layer, form) in enumerate(forms.items(), 1):
        progress.report(f"rounding layer {number} of {len(forms)}")
        nodes = Nodes(draft, layer.output)
        form(nodes, layer)
        replacements[layer] = nodes.ending_in(layer.output)
    return replacements
