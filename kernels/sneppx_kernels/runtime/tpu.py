"""What Pallas kernels for TPUs share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Ref: TypeAlias = Any
"""A kernel's reference to a block of memory, which it reads and writes by indexing."""

SUBLANES, LANES = 8, 128
"""The shape of a register, of which the last two axes of a block must be multiples."""

SCALAR_WORDS = 1 << 17
"""The most integers that a call prefetches: half of the 1 MiB of scalar memory on TPU v4 and later."""


def padded(x: Array, *multiples: int) -> Array:
    """`x` with zeros after each of its last axes, up to a positive multiple."""
    ends = [max(-size % m, m - size) for size, m in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(ends)) + [(0, end) for end in ends])


def product(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    """`a @ b` or `a @ b.T` in float32. By default the matrix unit would round float32 factors to bfloat16."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (int(transpose_b),)), ((), ())
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, preferred_element_type=jnp.float32)


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    grid: tuple[int, ...],
    ordered: int,
    scalars: Sequence[Array],
    operands: Sequence[tuple[Array, pl.BlockSpec]],
    results: Sequence[tuple[ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[tuple[int, ...]] = (),
) -> list[Array]:
    """Run `kernel(*scalars, *operands, *results, *scratch)`. The last `ordered` axes of the grid run in order."""
    arrays, in_specs = zip(*operands, strict=True)
    shapes, out_specs = zip(*results, strict=True)
    semantics: Any = ("parallel",) * (len(grid) - ordered) + ("arbitrary",) * ordered
    call = pl.pallas_call(
        kernel,
        # Inside `shard_map`, Pallas wants to be told that the results vary over devices as the operands do.
        out_shape=[x.update(manual_axis_type=jax.typeof(arrays[0]).manual_axis_type) for x in shapes],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=grid,
            in_specs=in_specs,
            out_specs=out_specs,
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        name=f"sneppx_{name}",
    )
    with jax.enable_x64(False):  # A TPU has no 64-bit numbers, so literals in a kernel must not become such.
        return list(call(*(x.ravel() for x in scalars), *arrays))
