"""Layers that run on the chip. The device is an argument of each call, so a checkpoint never fixes it.

Args:
    in_features: The width of the input.
    out_features: The width of the output.
    x: The input, with its features last.
    device: The chip to emulate.
    key: Draws the noise of a noisy device.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax._core.module import Module
from sneppx_jax.photonic import emulation
from sneppx_jax.photonic.chip import prepare
from sneppx_jax.photonic.device import IDEAL, Device


class PhotonicLinear(Module):
    """`x @ weights.T` on the chip, plus a digital bias.

    Args:
        use_bias: Whether to add the bias.
    """

    def __init__(self, in_features: int, out_features: int, *, use_bias: bool = True, rngs: nnx.Rngs) -> None:
        check_int(1, in_features=in_features, out_features=out_features)
        init = jax.nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        self.weights = nnx.Param(init(rngs.params(), (out_features, in_features), jnp.float32))
        self.bias = nnx.data(nnx.Param(jnp.zeros(out_features, jnp.float32)) if use_bias else None)

    def __call__(
        self, x: Float[Array, "*batch in"], *, device: Device = IDEAL, key: Array | None = None
    ) -> Float[Array, "*batch out"]:
        """The layer's output on a device."""
        _, in_features = self.weights.shape
        check_array("x", x, "*batch in", jnp.floating, **{"in": in_features})
        y = emulation.matmul(x, self.weights[...], device=device, key=key)
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...], y.shape).astype(y.dtype)


class FourierLayer(Module):
    """A Kolmogorov-Arnold layer: `y[j] = b[j] + sum of a[j, i, k] tcos(k x[i] + phi[j, i, k])` over i and k = 1..G.

    Each term comes from the chip's periodic nonlinearity; the phases and the sum are digital.

    Args:
        grid_size: G, the number of frequencies for each input.
    """

    def __init__(self, in_features: int, out_features: int, grid_size: int, *, rngs: nnx.Rngs) -> None:
        check_int(1, in_features=in_features, out_features=out_features, grid_size=grid_size)
        shape = out_features, in_features, grid_size
        std = 1 / math.sqrt(in_features * grid_size)
        self.amplitudes = nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))
        self.phases = nnx.Param(jax.random.uniform(rngs.params(), shape, jnp.float32, -math.pi, math.pi))
        self.bias = nnx.Param(jnp.zeros(out_features, jnp.float32))

    def __call__(
        self, x: Float[Array, "*batch in"], *, device: Device = IDEAL, key: Array | None = None
    ) -> Float[Array, "*batch out"]:
        """The layer's output on a device."""
        out_features, in_features, grid_size = self.phases.shape
        *batch, _ = check_array("x", x, "*batch in", jnp.floating, **{"in": in_features})
        chip = prepare(device, key)

        # The axes of the terms are [row, out, in, order].
        orders = jnp.arange(1, grid_size + 1, dtype=jnp.float32).reshape(1, 1, 1, -1)
        phases = orders * x.reshape(-1, 1, in_features, 1) + self.phases[...][None]
        # bfloat16 has few digits for a large phase, so whole periods are taken off first.
        phases -= math.tau * jnp.rint(phases / math.tau)
        amplitudes = jnp.broadcast_to(self.amplitudes[...], phases.shape)
        terms = emulation.periodic(phases.ravel(), amplitudes.ravel(), device.tcos, chip, None)
        y = terms.reshape(phases.shape).sum((2, 3)) + self.bias[...][None]
        return y.reshape(*batch, out_features).astype(x.dtype)
