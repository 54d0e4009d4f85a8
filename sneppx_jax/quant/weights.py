"""Weights as symmetric integers, with a scale for each 32 along the input axis."""

import dataclasses
import functools
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt8

from sneppx_jax._checks import check_array, check_choice, check_range, known
from sneppx_jax._eager import one_call
from sneppx_kernels.quant_matmul import layout, rules
from sneppx_kernels.quant_matmul.layout import COLUMNS, GROUP
from sneppx_kernels.runtime.dispatch import BackendName

Precision = Literal["int8", "int4"]
BITS = {"int8": 8, "int4": 4}

_INT4_REACH = np.linspace(6.8, 9.2, 13)
"""The codes that a group's extreme value is tried at. Beyond 8 it is clipped, which buys the others finer steps."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights:
    """A matrix [out, in], or a stack of them, packed for the integer kernel. It is a pytree."""

    values: UInt8[Array, "*stack tiles groups bytes"]
    scales: Float[Array, "*stack tiles groups 32"]
    features: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_groups(
        cls, integers: Int[Array, "*stack out in"], scales: Float[Array, "*stack out groups"], bits: int
    ) -> Self:
        """Weights that are already quantised: `integers[j, k] * scales[j, k // 32]`."""
        check_choice(BITS.values(), bits=bits)
        *rows, inner = check_array("integers", integers, "*batch out in", jnp.integer)
        if check_array("scales", scales, "*batch out groups") != (wanted := (*rows, -(-inner // GROUP))):
            raise ValueError(f"scales must have shape {wanted}, one for each {GROUP} inputs; got {scales.shape}")
        if integers.size:
            for value in known(low=integers.min(), high=integers.max()).values():
                check_range(-(2 ** (bits - 1)), 2 ** (bits - 1), integers=value)
        return cls(*layout.pack(jnp.asarray(integers), jnp.asarray(scales), bits), (rows[-1], inner))

    @property
    def bits(self) -> int:
        return layout.bits_of(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-3], *self.features)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @jax.jit
    def dequantize(self) -> Float[Array, "*stack out in"]:
        """The float32 weights that the integers stand for."""
        return layout.scaled(*layout.unpack(self.values, self.scales))[..., : self.features[0], : self.features[1]]

    def take(self, rows: Int[Array, " *batch"]) -> Float[Array, "*batch in"]:
        """`dequantize()[rows]` for one matrix, reading only those rows."""
        tiles, groups, size = self.values.shape
        tile, column = jnp.divmod(rows, COLUMNS)
        codes = self.values.reshape(tiles, groups, size // (4 * COLUMNS), COLUMNS, 4)[tile, :, :, column]
        scales = self.scales[tile, :, column].reshape(*rows.shape, 1, groups, 1)
        integers, scales = layout.unpack(codes.reshape(*rows.shape, 1, groups, size // COLUMNS), scales)
        return layout.scaled(integers, scales)[..., 0, : self.features[1]]


@functools.partial(jax.jit, static_argnames="bits")
def round_groups(
    groups: Float[Array, "*batch 32"], bits: int
) -> tuple[Int[Array, "*batch 32"], Float[Array, "*batch"]]:
    """Integers, and a bfloat16 scale for each group. For INT4 the scale is searched for the least squared error."""
    groups, limit = groups.astype(jnp.float32), 2 ** (bits - 1)

    def attempt(scale: Array) -> tuple[Array, Array]:
        scale = lax.reduce_precision(scale, 8, 7)
        return jnp.clip(jnp.rint(groups / jnp.where(scale == 0, 1, scale)), -limit, limit - 1), scale

    def improve(best: tuple[Array, Array], reach: Array) -> tuple[tuple[Array, Array], None]:
        integers, scale = attempt(-extreme / reach)
        error = (((integers * scale - groups) / extreme) ** 2).sum(-1, keepdims=True)
        return (jnp.where(error < best[1], scale, best[0]), jnp.fmin(error, best[1])), None

    # The extreme value goes to the negative end, which has one more code.
    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    extreme = jnp.where(jnp.isfinite(groups).all(-1, keepdims=True), jnp.where(high > -low, high, low), jnp.nan)
    scale = extreme / (-127.5 if bits == 8 else -8)
    if bits == 4:
        (scale, _), _ = lax.scan(improve, (scale, jnp.full_like(scale, jnp.inf)), jnp.float32(_INT4_REACH))
    integers, scale = attempt(scale)
    return integers.astype(jnp.int8), scale[..., 0].astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="precision")
def quantize(weights: Float[Array, "*stack out in"], precision: Precision) -> QuantizedWeights:
    """Round weights to "int8" or "int4". With their scales they take 8.5 or 4.5 bits each.

    >>> quantize(jnp.array([[-8.0, 3.1, 0.0]]), "int4").dequantize().tolist()
    [[-8.0, 3.0, 0.0]]
    """
    check_choice(BITS, precision=precision)
    *_, out, inner = check_array("weights", weights, "*batch out in")
    padded = layout.pad(weights, GROUP)
    integers, scales = round_groups(padded.reshape(*weights.shape[:-1], -(-inner // GROUP), GROUP), BITS[precision])
    return QuantizedWeights(*layout.pack(integers.reshape(padded.shape), scales, BITS[precision]), (out, inner))


@one_call("backend")
def matmul(
    x: Float[Array, "*batch in"],
    weights: QuantizedWeights | Float[Array, "*stack out in"],
    *,
    index: ArrayLike | None = None,
    group_sizes: Int[Array, " groups"] | None = None,
    backend: BackendName | None = None,
) -> Float[Array, "*batch out"]:
    """`x @ weights.T`, for quantised weights or floats of any width, in the dtype of `x`.

    Beside quantised weights, `x` is rounded to INT8 in groups of 32; gradients pass straight through that.

    Args:
        index: Take `weights[index]` from a stack, without copying it. It may be traced, and is clipped to the stack.
        group_sizes: As in `ops.grouped_matmul`, with one matrix of `weights`, or of `weights[index]`, for each group.
        backend: Force a backend.
    """
    axes = "layers " * (index is not None) + "groups " * (group_sizes is not None) + "out in"
    quantized = isinstance(weights, QuantizedWeights)
    *stack, out, inner = check_array(
        "weights", jax.ShapeDtypeStruct(weights.shape, float) if quantized else weights, axes
    )
    *batch, _ = check_array("x", x, "*batch in", **{"in": inner})
    first = jnp.int32(0)
    if index is not None:
        check_array("index", index, "", jnp.integer)
        first = jnp.clip(index, 0, stack[0] - 1).astype(jnp.int32) * math.prod(stack[1:])
    if group_sizes is not None:
        check_array("group_sizes", group_sizes, "groups", jnp.integer, groups=stack[-1])

    def flat(array: Any) -> Array:
        return array.reshape(math.prod(stack), *array.shape[len(stack) :])

    values, scales = map(flat, jax.tree.leaves(weights)) if quantized else (flat(weights), None)
    y = rules.product(x.reshape(math.prod(batch), inner), values, scales, group_sizes, first, out, backend)
    if group_sizes is not None and stack[-1] == 1:
        y = jnp.where(jnp.arange(len(y))[:, None] < group_sizes[None], y, 0)
    return y.reshape(*batch, out)
