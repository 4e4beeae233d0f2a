"""Reads and writes variables. `state` has decided which of them may change."""

from __future__ import annotations

from planish.errors import ModelError
from planish.frontends.dataflow.importer import Scope, Variable
from planish.frontends.dataflow.model import LASTING
from planish.frontends.tensorflow.effects import REFERENCE_WRITES
from planish.frontends.tensorflow.operators import creation, indexing
from planish.frontends.tensorflow.operators.views import strided_slice
from planish.frontends.tensorflow.registry import family, operator
from planish.frontends.tensorflow.state import TEMPORARY
from planish.ir import row_major
from planish.ir.dtypes import Array, DType
from planish.ir.scalar import Op
from planish.ops.builder import Tensor
from planish.ops.checks import common_dtype, same_shape
from planish.ops.core import views
from planish.ops.core.elementwise import apply, broadcast_to
from planish.ops.core.scatter import scatter

_COMBINING = {"Update": None, "Add": Op.add, "Sub": Op.sub, "Min": Op.min, "Max": Op.max}


@operator(TEMPORARY, LASTING)
def variable(*, value: Array, scope: Scope) -> Tensor:
    return Variable(creation.const(value=value, scope=scope))


@operator("ReadVariableOp")
def read(x: Tensor) -> Tensor:
    return x.current if isinstance(x, Variable) else x


@operator("VariableShape")
def shape(x: Tensor, *, out_type: str = "int32") -> Tensor:
    return creation.shape(read(x), out_type=out_type)


@operator("ResourceGather")
def gather(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return indexing.gather_rows(read(x), indices, batch_dims=batch_dims)


@operator("ResourceGatherNd")
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    return indexing.gather_nd(read(x), indices, bad_indices_policy=bad_indices_policy)


def _writable(x: Tensor) -> Variable:
    if not isinstance(x, Variable):
        name = repr(x.value.name) if x.value.name else "that it writes"
        raise ModelError(
            f"the variable {name} would carry state from one call to the next, which is "
            "supported only for resource variables, outside branches; export the model with that "
            "state as an input and an output"
        )
    return x


@operator(*REFERENCE_WRITES)
def write_reference(x: Tensor, *_: Tensor, **__: object) -> Tensor:
    """Accept a write to a reference variable, which must be one that nothing reads."""
    return _writable(x)


@operator("AssignVariableOp")
def assign(x: Tensor, value: Tensor, *, validate_shape: bool = False) -> list[Tensor]:
    common_dtype(_writable(x), value)
    if validate_shape:
        same_shape(x.graph, read(x).shape, value.shape, "the old and new shapes of a variable")
    _writable(x).current = value
    return []


@family({"AssignAddVariableOp": Op.add, "AssignSubVariableOp": Op.sub})
def update(op: Op, x: Tensor, change: Tensor) -> list[Tensor]:
    same_shape(x.graph, read(x).shape, change.shape, "the shapes of a variable and its update")
    return assign(x, apply(op, read(x), change))


@family({f"ResourceScatterNd{name}": op for name, op in _COMBINING.items()})
def scatter_nd(
    op: Op | None, x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str = ""
) -> list[Tensor]:
    new = indexing.scatter_into(
        op, read(x), indices, updates, bad_indices_policy=bad_indices_policy
    )
    return assign(x, new)


@family({f"ResourceScatter{name}": op for name, op in (_COMBINING | {"Mul": Op.mul}).items()})
def scatter_rows(op: Op | None, x: Tensor, rows: Tensor, updates: Tensor) -> list[Tensor]:
    if updates.rank == 0:
        updates = broadcast_to(updates, [*rows.shape, *read(x).shape[1:]])
    return scatter_nd(op, x, views.unsqueeze(rows, [rows.rank]), updates)


@operator("ResourceStridedSliceAssign")
def assign_slice(
    x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, **masks: int
) -> list[Tensor]:
    old = read(x)
    places = x.graph.map(old.shape, DType.int64, lambda *i: row_major.flatten(i, old.shape))
    chosen = strided_slice(places, begin, end, strides, **masks)
    flat = views.reshape(old, [old.size])
    new = scatter(flat, broadcast_to(value, chosen.shape), lambda *i: [chosen[i]], from_end=False)
    return assign(x, views.reshape(new, old.shape))
