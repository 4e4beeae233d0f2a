"""Lists of tensors, as recurrent layers and `tf.map_fn` use them. A list is its items, stacked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planish.errors import ModelError
from planish.frontends.tensorflow.registry import operator
from planish.frontends.tensorflow.tensors import dtype_named
from planish.ir.dims import Dim
from planish.ir.dtypes import DType
from planish.ops.builder import Tensor
from planish.ops.checks import only_element, only_size, same_shape, same_size
from planish.ops.core import creation, indexing
from planish.ops.core.scatter import scatter


@dataclass(frozen=True, eq=False)
class Unshaped(Tensor):
    """A list of zeros whose shape the first item to be set will tell. It has one axis."""

    def shaped(self, item: Sequence[Dim]) -> Tensor:
        return creation.full(self.graph, [self.size, *item], self.dtype, 0)


def _shape_if_full(shape: Tensor) -> list[Dim] | None:
    sizes = shape.graph.known_sizes(shape) if shape.rank == 1 else None
    is_full = sizes is not None and all(map(shape.graph.presume_nonnegative, sizes))
    return sizes if is_full else None


def _stacked(items: Tensor, item_shape: Tensor) -> Tensor:
    if not isinstance(items, Unshaped):
        return items
    if (shape := _shape_if_full(item_shape)) is None:
        raise ModelError("a list is read before anything tells the shape of its items")
    return items.shaped(shape)


@operator("TensorListReserve")
def reserve(item_shape: Tensor, count: Tensor, *, element_dtype: str) -> Tensor:
    zeros = creation.full(count.graph, [only_size(count)], dtype_named(element_dtype), 0)
    items, shape = Unshaped(zeros.graph, zeros.value), _shape_if_full(item_shape)
    return items if shape is None else items.shaped(shape)


@operator("TensorListFromTensor")
def from_tensor(x: Tensor, item_shape: Tensor) -> Tensor:
    return x


@operator("TensorListStack")
def stack(items: Tensor, item_shape: Tensor, *, num_elements: int = -1) -> Tensor:
    if num_elements != -1:
        same_size(items.graph, items.shape[0], num_elements, "the length and num_elements")
    return _stacked(items, item_shape)


@operator("TensorListLength")
def length(items: Tensor) -> Tensor:
    return creation.full(items.graph, (), DType.int32, items.shape[0])


@operator("TensorListGetItem", "TensorListGather")
def get_items(items: Tensor, indices: Tensor, item_shape: Tensor) -> Tensor:
    return indexing.gather_batched(_stacked(items, item_shape), indices, 0, 0)


@operator("TensorListSetItem")
def set_item(
    items: Tensor, position: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> Tensor:
    """A list does not grow: a position past its end fails the run."""
    if isinstance(items, Unshaped):
        items = items.shaped(item.shape)
    same_shape(item.graph, items.shape[1:], item.shape, "the shapes of a list's items")
    return scatter(items, item, lambda *index: [only_element(position), *index], from_end=False)
