"""`x @ w.T` for consecutive groups of rows and consecutive matrices of a stack.

One example's operands are `x` and
    values, scales: the stack. Either packed in the `format`, or [matrices, columns, inner] floats and None.
    ends: as for the grouped product. If there is one, its group is every row.
    first: the matrix of the first group.
Beside integer weights, `x` is rounded to INT8 in groups of 32. Derivatives pass straight through that rounding.
"""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.grouped_matmul import rules as floats
from sneppx_kernels.pointwise.rules import swiglu
from sneppx_kernels.quant_matmul import unrounded, xla, xla_gpu
from sneppx_kernels.quant_matmul.formats import WeightFormat
from sneppx_kernels.quant_matmul.layout import COLUMNS
from sneppx_kernels.runtime.dispatch import Implementation, is_on_cpu
from sneppx_kernels.runtime.kernel import Kernel
from sneppx_kernels.runtime.rounding import pass_straight_through


def _define(name: str, rank: int) -> Kernel:
    kernel = Kernel(
        name,
        ranks={"x": 2, "values": rank, "scales": rank, "ends": 1, "first": 0},
        results=lambda x, *_, format, columns: [ShapeDtypeStruct((x.shape[0], columns), x.dtype)],
        xla=xla.product,
        tuned={name: Implementation(f"sneppx_kernels.quant_matmul.{name}", "product") for name in ("cpu", "triton")},
        xla_for_gpu=xla_gpu.product,
        xla_if_partitioned=True,
    )

    pass_straight_through(kernel, unrounded.product)
    return kernel


_integer = _define("quant_matmul", 4)
_float = _define("stacked_matmul", 3)

# Its definition, and so each of its derivatives, goes through the plain product's kernel.
_gated = Kernel(
    "gated_quant_matmul",
    ranks=_integer.signature.ranks,
    results=lambda x, *_, format, columns: [ShapeDtypeStruct((x.shape[0], columns // 2), x.dtype)],
    xla=lambda *operands, **params: [swiglu(_integer(*operands, **params, backend=None)[0], backend=None)],
    tuned={"cpu": Implementation("sneppx_kernels.quant_matmul.cpu", "gated_product")},
    xla_if_partitioned=True,
)


def product(
    x: Array,
    values: Array,
    scales: Array | None,
    sizes: Array | None,
    first: Array,
    format: WeightFormat | None,
    columns: int,
    backend: str | None,
    gated: bool = False,
) -> Array:
    ends = jnp.full(1, x.shape[0], jnp.int32) if sizes is None else floats.group_ends(sizes, x.shape[0])
    operands = x, values, scales, ends, first
    can_fuse = gated and format is not None and columns % (2 * COLUMNS) == 0
    if can_fuse and backend in (None, "cpu") and is_on_cpu():
        return _gated(*operands, format=format, columns=columns, backend=backend)[0]
    kernel = _float if format is None else _integer
    (y,) = kernel(*operands, format=format, columns=columns, backend=backend)
    gate_backend = backend if backend in (None, "cpu") else "xla"  # No accelerator has a kernel for the gates.
    return swiglu(y, backend=gate_backend) if gated else y
