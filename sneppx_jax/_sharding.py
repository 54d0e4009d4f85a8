"""What lets model code, which never mentions a mesh, run on one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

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

        def run(arrays: dict[int, Any]) -> T:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            return method(*args, **kwargs)

        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
        x = args[1] if len(args) > 1 else None
        batch = jax.typeof(x).sharding.spec[:1] if isinstance(x, jax.Array) else ()
        with jax.sharding.use_abstract_mesh(jax.typeof(sharded[0]).sharding.mesh):
            shapes = jax.eval_shape(jax.sharding.auto_axes(run, out_sharding=jax.P()), arrays)
            specs = jax.tree.map(lambda result: jax.P(*batch[: result.ndim]), shapes)
            return jax.sharding.auto_axes(run, out_sharding=specs)(arrays)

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
        return math.prod(self.mesh.shape[name] for name in axes or ())

    def along(self, dimension: int | None) -> PartitionSpec:
        """Divides this dimension of an array, or with None puts it whole on every device."""
        return jax.P() if dimension is None else jax.P(*[None] * dimension, self.axis)

    def put(self, tree: T, spec: PartitionSpec) -> T:
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def batch_axes(self, size: int, like: Any = None) -> tuple[str, ...] | None:
        """The other axes that divide a batch: the explicit ones of `like`, then the automatic ones that fit."""
        mesh, given = self._current_mesh(), () if like is None else jax.typeof(like).sharding.spec[:1]
        axes = [name for name in jax.tree.leaves(given) if name != self.axis]
        for name in mesh.auto_axes:
            if name != self.axis and size % self.size([*axes, name]) == 0:
                axes.append(name)
        return tuple(axes) or None

    def run(self, function: Callable[..., T], args: tuple[Any, ...], in_specs: tuple[Any, ...], out_specs: Any) -> T:
        """`jax.shard_map` over the whole mesh, so that each device runs the tuned kernels on its own share."""
        mesh = self._current_mesh()

        def typed(spec: PartitionSpec, tree: Any) -> Any:
            explicit = [tuple(name for name in jax.tree.leaves(axes) if name in mesh.explicit_axes) for axes in spec]
            return jax.sharding.reshard(tree, NamedSharding(mesh, jax.P(*(axes or None for axes in explicit))))

        args = jax.tree.map(typed, in_specs, args) if mesh.explicit_axes else args
        free = set(mesh.axis_names) - set(mesh.manual_axes)
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=free)(*args)

    def _current_mesh(self) -> Mesh | AbstractMesh:
        """The axes may have other types here, as inside `automatically_sharded` or the user's `shard_map`."""
        context = jax.sharding.get_abstract_mesh()
        if context.empty:
            return self.mesh
        if context.shape != self.mesh.shape:
            raise ValueError(f"this was sharded on {dict(self.mesh.shape)}, but the mesh is {dict(context.shape)}")
        return context
