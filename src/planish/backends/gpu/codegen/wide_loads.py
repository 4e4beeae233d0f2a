"""Fetches elements that lie together in one load, where each is a tile of its own."""

from __future__ import annotations

from collections.abc import Iterable

from planish.backends.gpu.codegen.arithmetic import type_name
from planish.backends.gpu.codegen.emitter import Emitter
from planish.backends.gpu.codegen.writer import in_memory
from planish.backends.kernel import offset_of
from planish.ir import dims, expr
from planish.ir.dtypes import DType
from planish.ir.expr import TRUE, Load

_WORD = DType.uint64


def with_wide_loads(emitter: Emitter, loads: Iterable[Load]) -> Emitter:
    """Only the loads that cover whole words change, as those of a run of a GEMV's vector do."""
    let, loads = emitter.writer.let, dict.fromkeys(loads)
    for load in loads:
        stored, offset = in_memory(load.value.dtype), offset_of(load)
        count = _WORD.itemsize // stored.itemsize
        start, place = divmod(dict(dims.terms_of(offset)).get((), 0), count)
        base, rest = dims.divide(offset - start * count - place, count)
        word = (Load(load.value, (offset - place + n,), TRUE) for n in range(count))
        if rest != 0 or expr.loads_in(*load.children) or not all(x in loads for x in word):
            continue
        words = let("{}.to(tl.pointer_type({}))", load.value.name, type_name(_WORD))
        address = let("{} + {}", let("{} + {}", words, emitter.dim(base)), start)
        whole = emitter.read(address, emitter.live(load))
        text, bits = "({} >> {}).to(tl.uint{}).to({}, bitcast=True)", 8 * stored.itemsize
        element = let(text, whole, place * bits, bits, type_name(stored))
        emitter = emitter.given(load, emitter.convert(element, stored, load.dtype))
    return emitter
