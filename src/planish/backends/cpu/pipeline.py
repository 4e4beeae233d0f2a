"""Every pass that compiles a graph for the CPU, in order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from planish.backends.cpu.passes.depthwise import fuse_depthwise
from planish.backends.cpu.passes.matmuls import pack_operands
from planish.backends.cpu.passes.vectors import precompute_indices, transpose_gathered_operands
from planish.backends.cpu.passes.widening import widen_activations
from planish.backends.integers import convert_quantized_activations
from planish.backends.split_reductions import split_reductions
from planish.executable.cpu.matmul_units import FMA
from planish.executable.cpu.target import Target
from planish.numerics.precision import Precision
from planish.passes.affine_weights import recognise_affine_weights
from planish.passes.attention import recognise_attention
from planish.passes.fusion import fuse
from planish.passes.in_place import isolate_updates, update_in_place
from planish.passes.key_ranges import derive_cache_ranges
from planish.passes.layout import choose_layouts
from planish.passes.loops import vectorize_loops
from planish.passes.memory import plan_memory
from planish.passes.precision import narrow_matmuls
from planish.passes.quantized_matmuls import recognise_quantized_matmuls
from planish.passes.quantized_weights import keep_weights_quantized
from planish.passes.requantization import shorten_requantization
from planish.passes.rounding import round_tested_values
from planish.passes.segments import cut_segments, hoist_weights
from planish.passes.simplify import simplify
from planish.passes.state import find_state, recognise_appends
from planish.passes.trimming import trim_unread
from planish.passes.variance import stabilise_variance
from planish.passes.widened import narrow_widened_attention
from planish.rewrite.driver import Pipeline


def pipeline(target: Target, precision: Precision | None = None) -> Pipeline:
    if precision is not None and target.unit_for(precision.dtype) != FMA:
        precision = replace(precision, activations=True, saturates=True)
    return [
        # Simplify, and recognise what has a kernel of its own.
        simplify,
        stabilise_variance,
        trim_unread,
        recognise_attention,
        narrow_widened_attention,
        recognise_quantized_matmuls,
        recognise_affine_weights,
        keep_weights_quantized,
        partial(convert_quantized_activations, dtype=target.integers.left),
        recognise_appends,
        round_tested_values,
        partial(narrow_matmuls, precision=precision),
        derive_cache_ranges,
        # Form kernels.
        fuse,
        vectorize_loops,
        shorten_requantization,
        choose_layouts,
        isolate_updates,
        # Lay out their operands for the CPU's schedules.
        partial(widen_activations, target=target),
        partial(pack_operands, target=target),
        partial(split_reductions, enough_results=8),
        transpose_gathered_operands,
        precompute_indices,
        # Decide when each kernel runs, and where its result is stored.
        hoist_weights,
        cut_segments,
        update_in_place,
        find_state,
        fuse_depthwise,
        plan_memory,
    ]
