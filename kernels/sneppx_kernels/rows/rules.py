"""An example is a whole array, so each rank has its own kernels, and XLA can divide the definition along any axis."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.interpreters import ad
from jaxtyping import Array, Bool, Float, Integer

from sneppx_kernels.rows import xla
from sneppx_kernels.rows.xla import PerColumn, Rows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import Arrays, define_derivatives
from sneppx_kernels.runtime.dispatch import ADVICE, Implementation
from sneppx_kernels.runtime.kernel import Kernel, WithTangents
from sneppx_kernels.runtime.operands import Ranks, Static

SMALL = 64
"""Fewer elements than this are left to XLA. With more, a norm's definition is large enough that JAX hands the program
to another thread, which takes ten times as long as the kernel."""


def _like_x(x: ShapeDtypeStruct, *_: object, **__: object) -> list[ShapeDtypeStruct]:
    return [x]


def _loss_and_statistics(logits: ShapeDtypeStruct, *_: object) -> list[ShapeDtypeStruct]:
    wide = xla.wide_type(logits)
    rows = logits.shape[:-1]
    return [ShapeDtypeStruct(shape, wide) for shape in ((), (), rows, rows)]


def _kernel(name: str, ranks: Ranks, results: Callable[..., list[ShapeDtypeStruct]]) -> Kernel:
    return Kernel(
        name,
        ranks=ranks,
        results=results,
        xla=getattr(xla, name),
        tuned={"cpu": Implementation(f"sneppx_kernels.rows.cpu_{name}", "forward", has_tangent=False, least=SMALL)},
        xla_if_partitioned=True,
    )


@functools.cache
def _softmax_kernel(rank: int) -> Kernel:
    kernel = _kernel("softmax", {"x": rank}, _like_x)
    define_derivatives(kernel, differentiable=["x"], result_ranks={"y": rank})
    return kernel


@functools.cache
def _normalize_kernel(rank: int) -> Kernel:
    kernel = _kernel("normalize", {"x": rank, "gain": 1, "bias": 1}, _like_x)
    define_derivatives(kernel, differentiable=["x", "gain", "bias"], result_ranks={"y": rank})
    return kernel


@functools.cache
def _cross_entropy_kernel(row_rank: int) -> Kernel:
    kernel = _kernel(
        "cross_entropy", {"logits": row_rank + 1, "labels": row_rank, "mask": row_rank}, _loss_and_statistics
    )
    result_ranks = {"loss": 0, "count": 0, "tops": row_rank, "sums": row_rank}
    define_derivatives(kernel, differentiable=["logits"], result_ranks=result_ranks)
    return kernel


def _first_result(kernel: Kernel, operands: Sequence[Array], backend: str | None, **params: Static) -> Array:
    traced = hasattr(params.get("epsilon"), "dtype")
    if traced and backend not in (None, "xla"):
        raise ValueError(f"backend={backend!r} cannot run {kernel.name}: epsilon must be a Python number{ADVICE}")
    if traced or sharding.left_to_xla(backend, *operands):
        return kernel.xla(*operands, **params)[0]
    return kernel(*operands, backend=backend, **params)[0]


def softmax(x: Rows, *, log: bool = False, backend: str | None) -> Rows:
    return _first_result(_softmax_kernel(x.ndim), [x], backend, log=log)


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
    gain = jnp.ones(x.shape[-1], wide) if gain is None else jnp.asarray(gain, wide)
    bias = jnp.zeros(x.shape[-1], wide) if bias is None else jnp.asarray(bias, wide)
    return _first_result(_normalize_kernel(x.ndim), [x, gain, bias], backend, centered=centered, epsilon=epsilon)


def cross_entropy(
    logits: Rows, labels: Integer[Array, " *rows"], mask: Bool[Array, " *rows"], *, backend: str | None
) -> Float[Array, ""]:
    if labels.dtype.itemsize < 4:
        labels = labels.astype(jnp.int32)
    return _first_result(_cross_entropy_kernel(labels.ndim), [logits, labels, mask], backend)


@functools.cache
def _row_losses_kernel(row_rank: int) -> Kernel:
    def results(logits: ShapeDtypeStruct, labels: ShapeDtypeStruct) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct(labels.shape, xla.wide_type(logits))] * 3

    kernel = _kernel("row_losses", {"logits": row_rank + 1, "labels": row_rank}, results)
    result_ranks = dict.fromkeys(["losses", "tops", "sums"], row_rank)
    define_derivatives(kernel, differentiable=["logits"], result_ranks=result_ranks)
    return kernel


def row_losses(logits: Rows, labels: Integer[Array, " *rows"], *, backend: str | None) -> Float[Array, " *rows"]:
    """Each row's cross entropy: its log-sum-exp, less the logit of its int32 label if that lies in the row."""
    return _first_result(_row_losses_kernel(labels.ndim), [logits, labels], backend)


@functools.cache
def _squared_error_kernel(rank: int) -> Kernel:
    def results(pred: ShapeDtypeStruct, target: ShapeDtypeStruct) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct((), jnp.finfo(xla.wide_type(pred)).dtype)]

    kernel = _kernel("squared_error", {"pred": rank, "target": rank}, results)

    @kernel.define_jvp
    def jvp(arrays: Arrays, tangents: Arrays, **params: Static) -> WithTangents:
        """In plain JAX, so that XLA fuses the gradient into what reads it."""
        wide = xla.wide_type(arrays["pred"])
        error = arrays["pred"].astype(wide) - arrays["target"].astype(wide)
        dpred, dtarget = (ad.instantiate_zeros(tangents[name]).astype(wide) for name in ("pred", "target"))
        change = 2 * jnp.mean((error.conj() * (dpred - dtarget)).real, tuple(range(-rank, 0)))
        return kernel.call_by_name(arrays, **params), [change]

    return kernel


def squared_error(pred: Array, target: Array, *, backend: str | None) -> Float[Array, ""]:
    """The mean of `|pred - target| ** 2`, for arrays of one shape and one inexact dtype."""
    return _first_result(_squared_error_kernel(pred.ndim), [pred, target], backend)
