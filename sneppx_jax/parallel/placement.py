"""Find what can be divided in a pytree, and place it."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from sneppx_jax._checks import check_choice
from sneppx_jax._sharding import Place
from sneppx_jax.parallel.decoder import ShardedDecoder
from sneppx_jax.parallel.experts import ShardedExperts
from sneppx_jax.ser import Expert
from sneppx_jax.sparse import SparseMatrix, Transposed
from sneppx_jax.sparse.sharded import RowSharded
from sneppx_jax.zoo import Decoder

T = TypeVar("T")

_SHARDED: dict[type, Any] = {Decoder: ShardedDecoder, Expert: ShardedExperts, SparseMatrix: RowSharded}


def _divisible(node: object) -> bool:
    return isinstance(node, tuple(_SHARDED))


def _is_array(node: object) -> bool:
    return isinstance(node, jax.Array | np.ndarray)


def _whole(node: Any) -> Any:
    if isinstance(node, Transposed):
        return _whole(node.matrix).T
    return node.gathered() if isinstance(node, ShardedDecoder | ShardedExperts | RowSharded) else node


def shard(tree: T, mesh: Mesh, axis: str | None = None) -> T:
    """Divide each zoo model, SER layer and sparse matrix in `tree` along a mesh axis, by default the last.

    A zoo model is divided by heads, hidden units and vocabulary, an SER layer by experts and a matrix by rows. Every
    other array goes whole to each device. The mesh's other axes divide the batch.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh; got a {type(mesh).__name__}")
    check_choice((None, *mesh.axis_names), axis=axis)
    if not any(map(_divisible, jax.tree.leaves(tree, is_leaf=_divisible))):
        raise TypeError(f"tree must hold a zoo model, an SER layer or a sparse matrix; got a {type(tree).__name__}")
    place = Place(mesh, mesh.axis_names[-1] if axis is None else axis)

    def placed(node: Any) -> Any:
        if isinstance(node, Transposed):
            return placed(node.matrix).T
        for kind, sharded in _SHARDED.items():
            if isinstance(node, kind):
                return sharded.divide(_whole(node), place)
        return place.put(node, jax.P()) if _is_array(node) else node

    return jax.tree.map(placed, tree, is_leaf=_divisible)


def gather(tree: T) -> T:
    """Undo `shard`, also for gradients and optimizer states. The arrays come back on the default device."""
    whole = jax.tree.map(_whole, tree, is_leaf=_divisible)
    return jax.tree.map(lambda x: jax.device_put(jax.device_get(x)) if _is_array(x) else x, whole)
