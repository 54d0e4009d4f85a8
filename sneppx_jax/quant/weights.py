"""Weights as symmetric integers, with a scale for each 32 along the input axis.

Args:
    x: The input, with its features last.
    weights: A matrix `[out, in]`, or a stack of them.
    precision: "int8", or "int4", for which each scale is searched for the least squared error.
    integers: The quantised weights, as `[out, in]` or a stack.
    scales: One for each row and each 32 inputs.
    bits: 8 or 4.
    rows: The numbers of the rows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt8

from sneppx_jax._core.checks import check_array, check_choice, check_range, known
from sneppx_jax._core.display import size_of
from sneppx_jax._core.eager import one_call
from sneppx_kernels.quant_matmul import layout, rules
from sneppx_kernels.quant_matmul.formats import FORMATS, WeightFormat
from sneppx_kernels.quant_matmul.layout import COLUMNS, QUAD
from sneppx_kernels.runtime.dispatch import BackendName

Precision = Literal["int8", "int4"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """A matrix [out, in], or a stack of them, packed for the integer kernel. It is a pytree.

    Attributes:
        values: The packed integers.
        scales: Their scales, in the same tiles.
        features: The numbers of outputs and inputs.
        format: The bits, the size of a group and the packing.
    """

    values: UInt8[Array, "*stack tiles groups bytes"]
    scales: Float[Array, "*stack tiles groups 32"]
    features: tuple[int, int] = dataclasses.field(metadata={"static": True})
    format: WeightFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_groups(
        cls, integers: Int[Array, "*stack out in"], scales: Float[Array, "*stack out groups"], bits: int
    ) -> Self:
        """Weights that are already quantised: `integers[j, k] * scales[j, k // 32]`."""
        check_choice((8, 4), bits=bits)
        format = FORMATS[f"int{bits}"]
        *stack, out, inner = check_array("integers", integers, "*batch out in", jnp.integer)
        wanted = *stack, out, -(-inner // format.group)
        if check_array("scales", scales, "*batch out groups") != wanted:
            raise ValueError(f"scales must have shape {wanted}, one for each {format.group} inputs; got {scales.shape}")
        if integers.size:
            for value in known(low=integers.min(), high=integers.max()).values():
                check_range(-format.zero_point, format.zero_point, integers=value)
        values, packed_scales = format.pack(jnp.asarray(integers), jnp.asarray(scales))
        return cls(values, packed_scales, (out, inner), format)

    def __repr__(self) -> str:
        return f"QuantizedWeights({self.format.name}, shape={self.shape}, {size_of(self)})"

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-3], *self.features)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @jax.jit
    def dequantize(self) -> Float[Array, "*stack out in"]:
        """The float32 weights that the integers stand for."""
        out, inner = self.features
        return self.format.dequantize(self.values, self.scales)[..., :out, :inner]

    def take(self, rows: Int[Array, " *batch"]) -> Float[Array, "*batch in"]:
        """`dequantize()[rows]` for one matrix, reading only those rows."""
        tiles, groups, block_bytes = self.values.shape
        row_bytes = block_bytes // COLUMNS
        tile, column = jnp.divmod(rows, COLUMNS)
        quads = self.values.reshape(tiles, groups, row_bytes // QUAD, COLUMNS, QUAD)
        # Each row becomes a matrix of one tile with one column.
        values = quads[tile, :, :, column].reshape(*rows.shape, 1, groups, row_bytes)
        scales = self.scales[tile, :, column].reshape(*rows.shape, 1, groups, 1)
        return self.format.dequantize(values, scales)[..., 0, : self.features[1]]


Weights = QuantizedWeights | Float[Array, "*stack out in"]


def format_of(precision: Precision) -> WeightFormat:
    check_choice(FORMATS, precision=precision)
    return FORMATS[precision]


@functools.partial(jax.jit, static_argnames="precision")
def quantize(weights: Float[Array, "*stack out in"], precision: Precision) -> QuantizedWeights:
    """Round weights to "int8" or "int4". With their scales they take 8.5 or 4.5 bits each.

    >>> quantize(jnp.array([[-8.0, 3.1, 0.0]]), "int4").dequantize().tolist()
    [[-8.0, 3.0, 0.0]]
    """
    format = format_of(precision)
    *stack, out, inner = check_array("weights", weights, "*batch out in")
    padded = layout.pad(weights, format.group)
    groups = padded.reshape(*stack, out, padded.shape[-1] // format.group, format.group)
    integers, scales = format.round(groups)
    values, packed_scales = format.pack(integers.reshape(padded.shape), scales)
    return QuantizedWeights(values, packed_scales, (out, inner), format)


@one_call("gated", "backend")
def matmul(
    x: Float[Array, "*batch in"],
    weights: Weights,
    *,
    index: ArrayLike | None = None,
    group_sizes: Int[Array, " groups"] | None = None,
    gated: bool = False,
    backend: BackendName | None = None,
) -> Float[Array, "*batch out"]:
    """`x @ weights.T`, for quantised weights or floats of any width, in the dtype of `x`.

    Beside quantised weights, `x` is rounded to INT8 in groups of 32; gradients pass straight through that.
    Beside float ones, a large product's rounding error may be relative to the norms of a row and a column.

    Args:
        index: Take `weights[index]` from a stack, without copying it. It may be traced, and is clipped to the stack.
        group_sizes: As in `ops.grouped_matmul`, with one matrix of `weights`, or of `weights[index]`, for each group.
        gated: Give `silu(gate) * up`, where these are the two halves of the outputs (SwiGLU).
        backend: Force a backend.
    """
    axes = "out in"
    if group_sizes is not None:
        axes = f"groups {axes}"
    if index is not None:
        axes = f"layers {axes}"
    as_floats = jax.ShapeDtypeStruct(weights.shape, float) if isinstance(weights, QuantizedWeights) else weights
    *stack, out, inner = check_array("weights", as_floats, axes)
    *batch, _ = check_array("x", x, "*batch in", jnp.floating, **{"in": inner})
    if group_sizes is not None:
        check_array("group_sizes", group_sizes, "groups", jnp.integer, groups=stack[-1])
    if gated and out % 2:
        raise ValueError(f"gated weights must have an even number of outputs, got {out}")

    # The kernel sees one axis of matrices, and starts at the first that this call uses.
    matrices = jax.tree.map(lambda array: array.reshape(math.prod(stack), *array.shape[len(stack) :]), weights)
    first = jnp.int32(0)
    if index is not None:
        check_array("index", index, "", jnp.integer)
        first = jnp.clip(index, 0, stack[0] - 1).astype(jnp.int32) * math.prod(stack[1:])

    rows = x.reshape(math.prod(batch), inner)
    if isinstance(matrices, QuantizedWeights):
        values, scales, format = matrices.values, matrices.scales, matrices.format
    else:
        values, scales, format = matrices, None, None
    y = rules.product(rows, values, scales, group_sizes, first, format, out, backend, gated)
    if group_sizes is not None and stack[-1] == 1:  # The kernel takes a single group for all the rows.
        y = jnp.where(jnp.arange(len(y))[:, None] < group_sizes[None], y, 0)
    return y.reshape(*batch, y.shape[1])
