"""Find what can be divided in a pytree, and place it."""

from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from sneppx_jax._core.checks import check_choice
from sneppx_jax._core.sharding import Place
from sneppx_jax.parallel.decoder import ShardedDecoder
from sneppx_jax.ser import Expert
from sneppx_jax.sparse import SparseMatrix, Transposed
from sneppx_jax.sparse.sharded import RowSharded
from sneppx_jax.zoo.base_decoder import BaseDecoder

T = TypeVar("T")


def _divisible(node: object) -> bool:
    return isinstance(node, BaseDecoder | Expert | SparseMatrix)


def _is_array(node: object) -> bool:
    return isinstance(node, jax.Array | np.ndarray)


def _with_place(experts: Expert, place: Place | None) -> Expert:
    copy = jax.tree.map(lambda leaf: leaf, experts)
    copy.place = place
    return copy


def _divide_experts(experts: Expert, place: Place) -> Expert:
    shape = experts.w_in.shape
    if len(shape) != 3:
        raise ValueError(f"experts must be one layer's, with w_in of shape [experts, width, hidden]; got {shape}")
    if shape[0] % place.devices:
        raise ValueError(f"the {place.devices} devices along {place.axis!r} must divide num_experts={shape[0]}")
    return _with_place(place.put(experts, place.along(0)), place)


def _whole(node: PyTree) -> PyTree:
    if isinstance(node, Transposed):
        return _whole(node.matrix).T
    if isinstance(node, Expert) and node.place is not None:
        return _with_place(jax.device_get(node), None)
    return node.gathered() if isinstance(node, ShardedDecoder | RowSharded) else node


def shard(tree: T, mesh: Mesh, axis: str | None = None) -> T:
    """Divide each zoo model, SER layer and sparse matrix in `tree` along a mesh axis, by default the last.

    A zoo model is divided by heads, hidden units and vocabulary, an SER layer by experts and a matrix by rows. Every
    other array goes whole to each device. The mesh's other axes divide the batch.

    Args:
        tree: Any pytree.
        mesh: The devices, as from `jax.make_mesh`.
        axis: The name of the mesh axis, which may be automatic or explicit.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh; got a {type(mesh).__name__}")
    check_choice((None, *mesh.axis_names), axis=axis)
    if not any(map(_divisible, jax.tree.leaves(tree, is_leaf=_divisible))):
        raise TypeError(f"tree must hold a zoo model, an SER layer or a sparse matrix; got a {type(tree).__name__}")
    place = Place(mesh, mesh.axis_names[-1] if axis is None else axis)

    def placed(node: PyTree) -> PyTree:
        if isinstance(node, Transposed):
            return placed(node.matrix).T
        if isinstance(node, BaseDecoder):
            return ShardedDecoder.divide(node, place)
        if isinstance(node, Expert):
            return _divide_experts(_whole(node), place)
        if isinstance(node, SparseMatrix):
            return RowSharded.divide(_whole(node), place)
        return place.put(node, jax.P()) if _is_array(node) else node

    return jax.tree.map(placed, tree, is_leaf=_divisible)


def gather(tree: T) -> T:
    """Undo `shard`, also for gradients and optimizer states. The arrays come back on the default device.

    Args:
        tree: A result of `shard`, or a pytree of the same structure.
    """
    whole = jax.tree.map(_whole, tree, is_leaf=_divisible)
    return jax.tree.map(lambda x: jax.device_put(jax.device_get(x)) if _is_array(x) else x, whole)
