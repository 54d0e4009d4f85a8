"""The kernels take the data of JAX's default kind of key, and leave any other to JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_kernels.random_numbers import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

SMALL = 1024
"""Fewer numbers than this gain nothing that would pay for compiling a kernel."""

_uniform = Kernel(
    "uniform",
    ranks={"key": 1},
    results=lambda key, shape: [ShapeDtypeStruct(shape, jnp.float32)],
    xla=xla.uniform,
    tuned={"cpu": Implementation("sneppx_kernels.random_numbers.cpu", "uniform")},
    xla_if_partitioned=True,
)

_normal_table = Kernel(
    "normal_table",
    ranks={"key": 1},
    results=lambda key, shape, transposed: [ShapeDtypeStruct(shape, jnp.float32)],
    xla=xla.normal_table,
    tuned={"cpu": Implementation("sneppx_kernels.random_numbers.cpu_table", "normal_table")},
    xla_if_partitioned=True,
)


def uniform(key: PRNGKeyArray, shape: tuple[int, ...], *, backend: str | None) -> Float[Array, "*shape"]:
    """`jax.random.uniform` in float32."""
    is_default_key = jax.random.key_impl(key) == "threefry2x32" and jax.config.values["jax_threefry_partitionable"]
    size = math.prod(shape)
    worth_a_kernel = backend is not None or (not jax.export.is_symbolic_dim(size) and size >= SMALL)
    if is_default_key and worth_a_kernel:
        data = jax.random.key_data(key)
        if data.ndim == 1:
            return _uniform(data, shape=shape, backend=backend)[0]
    return jax.random.uniform(key, shape, jnp.float32)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], *, backend: str | None) -> Float[Array, "*shape"]:
    """`jax.random.normal` in float32, which is the inverse error function on (-1, 1)."""
    low = np.nextafter(np.float32(-1), np.float32(0))
    return np.float32(math.sqrt(2)) * jax.lax.erf_inv(2 * uniform(key, shape, backend=backend) + low)


def normal_table(
    key: PRNGKeyArray, shape: tuple[int, int], *, transposed: bool, backend: str | None
) -> Float[Array, "_ _"]:
    """The top left of a Threefry key's endless table of normal numbers, or of its transpose."""
    return _normal_table(jax.random.key_data(key), shape=shape, transposed=transposed, backend=backend)[0]
