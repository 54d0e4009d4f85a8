"""What lets model code, which never mentions a mesh, run on one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from sneppx_kernels.runtime.sharding import is_explicit

P = ParamSpec("P")
T = TypeVar("T")


def automatically_sharded(method: Callable[P, T]) -> Callable[P, T]:
    """Run `method(module, x, ...)` under JAX's automatic sharding if any array is sharded explicitly.

    Every result that has axes is then sharded along the first, as `x` is.
    """

    @functools.wraps(method)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        sharded = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and is_explicit(leaf)]
        if not sharded:
            return method(*args, **kwargs)

        # Only arrays can pass through `auto_axes`. The other leaves keep their places.
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

        def run(arrays: dict[int, jax.Array | np.ndarray]) -> T:
            new_leaves = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, new_leaves)
            return method(*args, **kwargs)

        x = args[1] if len(args) > 1 else None
        batch_spec = jax.typeof(x).sharding.spec[:1] if isinstance(x, jax.Array) else ()
        mesh = jax.typeof(sharded[0]).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh):
            # `auto_axes` needs a sharding for each result, so a first trace finds their ranks.
            results = jax.eval_shape(jax.sharding.auto_axes(run, out_sharding=jax.P()), arrays)
            out_specs = jax.tree.map(lambda result: jax.P(*batch_spec) if result.ndim else jax.P(), results)
            return jax.sharding.auto_axes(run, out_sharding=out_specs)(arrays)

    return wrapped


@dataclass(frozen=True)
class Place:
    """The mesh axis along which something is divided. The mesh's other axes are left to the batch."""

    mesh: Mesh
    axis: str

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    def size(self, axes: Sequence[str] | None) -> int:
        """The number of devices along these mesh axes together."""
        return math.prod(self.mesh.shape[name] for name in axes or ())

    def along(self, dimension: int | None) -> PartitionSpec:
        """Divides this dimension of an array, or with None puts it whole on every device."""
        if dimension is None:
            return jax.P()
        undivided = [None] * dimension
        return jax.P(*undivided, self.axis)

    def put(self, tree: T, spec: PartitionSpec) -> T:
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def batch_axes(self, size: int, like: jax.Array | None = None) -> tuple[str, ...] | None:
        """The other axes that divide a batch: the explicit ones of `like`, then the automatic ones that fit."""
        mesh = self._current_mesh()
        batch_spec = () if like is None else jax.typeof(like).sharding.spec[:1]
        axes = [name for name in jax.tree.leaves(batch_spec) if name != self.axis]
        for name in mesh.auto_axes:
            if name != self.axis and size % self.size([*axes, name]) == 0:
                axes.append(name)
        return tuple(axes) or None

    def run(
        self,
        function: Callable[..., T],
        args: tuple[PyTree, ...],
        in_specs: tuple[PyTree[PartitionSpec], ...],
        out_specs: PyTree[PartitionSpec],
    ) -> T:
        """`jax.shard_map` over the whole mesh, so that each device runs the tuned kernels on its own share."""
        mesh = self._current_mesh()

        def reshard(spec: PartitionSpec, tree: T) -> T:
            return jax.sharding.reshard(tree, NamedSharding(mesh, _only_axes(spec, mesh.explicit_axes)))

        if mesh.explicit_axes:  # Along these, `shard_map` requires its arguments to be sharded as `in_specs` says.
            args = jax.tree.map(reshard, in_specs, args)
        axis_names = set(mesh.axis_names) - set(mesh.manual_axes)
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axis_names)(*args)

    def _current_mesh(self) -> Mesh | AbstractMesh:
        """The axes may have other types here, as inside `automatically_sharded` or the user's `shard_map`."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty:
            return self.mesh
        if context.shape != self.mesh.shape:
            raise ValueError(f"this was sharded on {dict(self.mesh.shape)}, but the mesh is {dict(context.shape)}")
        return context


def _only_axes(spec: PartitionSpec, axes: Sequence[str]) -> PartitionSpec:
    """`spec` without any mesh axis that is not among `axes`."""
    entries = []
    for entry in spec:
        kept = tuple(name for name in jax.tree.leaves(entry) if name in axes)
        entries.append(kept or None)
    return jax.P(*entries)
