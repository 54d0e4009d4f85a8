"""An example is a whole array, so each rank has its own kernels, and XLA can divide the definition along any axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jaxtyping import Array, Bool, Float, Integer

from sneppx_kernels.rows import xla
from sneppx_kernels.rows.xla import PerColumn, Rows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import ADVICE, Implementation
from sneppx_kernels.runtime.kernel import Kernel

SMALL = 512
"""Fewer elements than this gain nothing that would pay for compiling a kernel."""


def _like_x(x: ShapeDtypeStruct, *_: Any, **__: Any) -> list[ShapeDtypeStruct]:
    return [x]


def _loss_and_statistics(logits: ShapeDtypeStruct, *_: Any) -> list[ShapeDtypeStruct]:
    wide, rows = xla.wide_type(logits), logits.shape[:-1]
    return [ShapeDtypeStruct(shape, wide) for shape in ((), (), rows, rows)]


@functools.cache
def _kernel(
    name: str, ranks: tuple[int, ...], results: Callable[..., Any], result_ranks: tuple[int, ...], variables: int
) -> Kernel:
    kernel = Kernel(
        name,
        ranks=ranks,
        results=results,
        xla=getattr(xla, name),
        tuned={"cpu": Implementation(f"sneppx_kernels.rows.cpu_{name}", "forward", has_tangent=False, least=SMALL)},
        xla_if_partitioned=True,
    )
    define_derivatives(kernel, variables=variables, result_ranks=result_ranks)
    return kernel


def _first_result(kernel: Kernel, operands: Sequence[Array], backend: str | None, **params: Any) -> Array:
    traced = hasattr(params.get("epsilon"), "dtype")
    if traced and backend not in (None, "xla"):
        raise ValueError(f"backend={backend!r} cannot run {kernel.name}: epsilon must be a Python number{ADVICE}")
    if traced or sharding.left_to_xla(backend, *operands):
        return kernel.xla(*operands, **params)[0]
    return kernel(*operands, backend=backend, **params)[0]


def softmax(x: Rows, *, log: bool = False, backend: str | None) -> Rows:
    return _first_result(_kernel("softmax", (x.ndim,), _like_x, (x.ndim,), 1), [x], backend, log=log)


def normalize(
    x: Rows,
    gain: PerColumn | None,
    bias: PerColumn | None,
    *,
    centered: bool,
    epsilon: float | Array,
    backend: str | None,
) -> Rows:
    """An `epsilon` that is an array may have a derivative, which only the definition gives."""
    wide = xla.wide_type(x)
    vectors = [
        jnp.full(x.shape[-1], neutral, wide) if vector is None else jnp.asarray(vector, wide)
        for vector, neutral in ((gain, 1), (bias, 0))
    ]
    kernel = _kernel("normalize", (x.ndim, 1, 1), _like_x, (x.ndim,), 3)
    return _first_result(kernel, [x, *vectors], backend, centered=centered, epsilon=epsilon)


def cross_entropy(
    logits: Rows, labels: Integer[Array, " *rows"], mask: Bool[Array, " *rows"], *, backend: str | None
) -> Float[Array, ""]:
    rows, labels = labels.ndim, labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    kernel = _kernel("cross_entropy", (rows + 1, rows, rows), _loss_and_statistics, (0, 0, rows, rows), 1)
    return _first_result(kernel, [logits, labels, mask], backend)
