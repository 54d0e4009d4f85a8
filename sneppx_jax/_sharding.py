"""Let model code, which never mentions a mesh, take explicitly sharded arrays."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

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
