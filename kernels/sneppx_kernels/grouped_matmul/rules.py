"""Two bilinear kernels whose derivatives, of every order, are each other.

`ends[g]` is the row after group `g`'s last. It never falls and never passes the number of rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.interpreters import ad
from jaxtyping import Array, Inexact, Integer

from sneppx_kernels.grouped_matmul import xla
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

_product = Kernel(
    "grouped_matmul",
    ranks=(2, 3, 1),
    results=lambda x, w, ends, transposed: [
        ShapeDtypeStruct((len(x), w.shape[1 if transposed else 2]), x.dtype)
    ],
    xla=xla.product,
    tuned={"cpu": Implementation("sneppx_kernels.grouped_matmul.cpu", "product")},
)
_outer = Kernel(
    "grouped_outer",
    ranks=(2, 2, 1),
    results=lambda x, y, ends: [ShapeDtypeStruct((len(ends), x.shape[1], y.shape[1]), x.dtype)],
    xla=xla.outer,
    tuned={"cpu": Implementation("sneppx_kernels.grouped_matmul.cpu", "outer")},
)


def _product_rule(kernel: Kernel, operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    (x, y, ends), (dx, dy, _) = operands, tangents
    pairs = [pair for pair in ((dx, y), (x, dy)) if not any(isinstance(factor, ad.Zero) for factor in pair)]
    terms = [kernel(*pair, ends, **params)[0] for pair in pairs]
    return kernel(*operands, **params), [functools.reduce(jnp.add, terms)]


def _transpose_product(
    cts: Sequence[Array], x: Any, w: Any, ends: Array, *, transposed: bool, **params: Any
) -> Any:
    if ad.is_undefined_primal(x):
        return *_product(cts[0], w, ends, transposed=not transposed, **params), None, None
    return None, *_outer(*((cts[0], x) if transposed else (x, cts[0])), ends, **params), None


def _transpose_outer(cts: Sequence[Array], x: Any, y: Any, ends: Array, **params: Any) -> Any:
    if ad.is_undefined_primal(x):
        return *_product(y, cts[0], ends, transposed=True, **params), None, None
    return None, *_product(x, cts[0], ends, transposed=False, **params), None


for _kernel, _transpose in ((_product, _transpose_product), (_outer, _transpose_outer)):
    _kernel.define_jvp(functools.partial(_product_rule, _kernel))
    _kernel.define_transpose(_transpose)  # type: ignore[arg-type]


def grouped_matmul(
    x: Inexact[Array, "rows inner"],
    w: Inexact[Array, "groups inner columns"],
    group_sizes: Integer[Array, " groups"],
    *,
    backend: str | None,
) -> Inexact[Array, "rows columns"]:
    """Negative sizes count as 0, and groups stop at the last row."""
    rows = len(x)
    sizes = jnp.clip(group_sizes, 0, min(rows, jnp.iinfo(group_sizes.dtype).max)).astype(jnp.int32)
    if rows * len(sizes) < 2**31:
        ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), rows)
    else:
        ends = lax.associative_scan(lambda left, right: left + jnp.minimum(right, rows - left), sizes)
    return _product(x, w, ends, transposed=False, backend=backend)[0]
