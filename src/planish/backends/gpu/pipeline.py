"""Every pass that compiles a graph for a GPU, in order."""

from __future__ import annotations

from functools import partial

from planish.backends.gpu.passes.biases import pack_biases
from planish.backends.gpu.passes.checks import check_writes_first
from planish.backends.gpu.passes.concatenations import concatenate_in_place
from planish.backends.gpu.passes.copies import fuse_narrow_copies, quantize_before_views
from planish.backends.gpu.passes.epilogues import fuse_reshaped_epilogues
from planish.backends.gpu.passes.float8 import quantize_activations
from planish.backends.gpu.passes.gates import fuse_gates
from planish.backends.gpu.passes.inlining import inline_into_only_user
from planish.backends.gpu.passes.keys import transpose_keys
from planish.backends.gpu.passes.moments import fuse_mean_and_variance
from planish.backends.gpu.passes.packing import pack_weights
from planish.backends.gpu.passes.residuals import fuse_residual_norms
from planish.backends.gpu.passes.row_scales import fuse_row_scales
from planish.backends.gpu.passes.sibling_maps import merge_sibling_maps
from planish.backends.gpu.passes.siblings import merge_sibling_matmuls
from planish.backends.gpu.passes.tf32 import allow_tf32
from planish.backends.gpu.passes.upsampling import fold_upsampling
from planish.backends.gpu.passes.words import pack_quantized_weights
from planish.backends.gpu.passes.zero_points import remove_zero_points
from planish.backends.integers import convert_quantized_activations
from planish.backends.split_reductions import split_reductions
from planish.executable.gpu.target import Target
from planish.ir.dtypes import DType
from planish.numerics.precision import Precision
from planish.passes.affine_weights import recognise_affine_weights
from planish.passes.attention import recognise_attention
from planish.passes.fusion import fuse
from planish.passes.in_place import isolate_updates, update_in_place
from planish.passes.key_ranges import derive_key_ranges
from planish.passes.layout import choose_layouts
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
        partial(quantize_activations, float8=target.float8),
        merge_sibling_matmuls,
        quantize_before_views,
        partial(convert_quantized_activations, dtype=DType.int8),
        recognise_appends,
        round_tested_values,
        partial(narrow_matmuls, precision=precision),
        derive_key_ranges,
        # Form kernels.
        fuse,
        shorten_requantization,
        fuse_reshaped_epilogues,
        choose_layouts,
        isolate_updates,
        check_writes_first,
        # Lay out their operands for the GPU's schedules, and save launches.
        partial(fold_upsampling, target=target),
        remove_zero_points,
        pack_quantized_weights,
        partial(allow_tf32, precision=precision),
        partial(pack_weights, target=target),
        pack_biases,
        partial(transpose_keys, target=target),
        fuse_gates,
        partial(split_reductions, enough_results=64),
        fuse_mean_and_variance,
        inline_into_only_user,
        merge_sibling_maps,
        fuse_row_scales,
        fuse_residual_norms,
        fuse_narrow_copies,
        # Decide when each kernel runs, and where its result is stored.
        hoist_weights,
        cut_segments,
        update_in_place,
        concatenate_in_place,
        find_state,
        plan_memory,
    ]
