"""The small layers that the stages share.

Args:
    x: The input, with the channels last.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_int, check_state
from sneppx_jax._core.history import History, SegmentIds, checked_segment_ids
from sneppx_jax._core.module import Module
from sneppx_jax._core.numerics import per_column
from sneppx_kernels.rows.xla import Rows
from sneppx_kernels.runtime.dispatch import BackendName


class Linear(Module):
    """`x @ kernel`, in the dtype of `x`, through `ops.linear`.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
    """

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs) -> None:
        self.in_features = in_features
        self.out_features = out_features
        init = jax.nn.initializers.lecun_normal()
        self.kernel = nnx.Param(init(rngs.params(), (in_features, out_features), jnp.float32))

    def __call__(self, x: Float[Array, "*batch in"], backend: BackendName | None = None) -> Float[Array, "*batch out"]:
        """Multiply the last axis by the kernel."""
        return ops.linear(x, self.kernel[...].astype(x.dtype), backend=backend)


class RMSNorm(Module):
    """`ops.rms_norm` with a learned gain, in the wider of the two dtypes.

    Args:
        width: The number of channels.
    """

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.scale = nnx.Param(jax.nn.initializers.ones(rngs.params(), (width,), jnp.float32))

    def __call__(self, x: Rows, backend: BackendName | None = None) -> Rows:
        """Normalise along the last axis."""
        scale = self.scale[...]
        x = x.astype(jnp.result_type(x, scale))
        return ops.rms_norm(x, scale, epsilon=1e-6, backend=backend)


class ShortConvolution(Module):
    """A causal convolution of each channel by itself, over a token and the `size - 1` before it in its segment.

    Args:
        width: The number of channels.
        size: The number of taps.
    """

    def __init__(self, width: int, size: int, *, rngs: nnx.Rngs) -> None:
        check_int(2, size=size)
        init = jax.nn.initializers.lecun_normal()
        self.taps = nnx.Param(init(rngs.params(), (size, width), jnp.float32))  # Row i weighs the token i back.

    def init_state(self, batch: int) -> History:
        """The state before the first token.

        Args:
            batch: The number of sequences.
        """
        size, width = self.taps.shape
        return History.empty(batch, size - 1, (width,), jnp.promote_types(self.taps.dtype, jnp.float32))

    def __call__(
        self,
        x: Float[Array, "batch time width"],
        history: History | None = None,
        *,
        segment_ids: SegmentIds | None = None,
        counts: Int[Array | np.ndarray, " batch"] | None = None,
    ) -> tuple[Float[Array, "batch time width"], History]:
        """The output, and the history after the first `counts` tokens of each row, by default all.

        Args:
            history: The tokens before these, from `init_state` or an earlier call.
            segment_ids: A token reads only tokens with its own id.
            counts: How many of each row's tokens are not padding.
        """
        batch, time, _ = check_array("x", x, "batch time width", width=self.taps.shape[1])
        history = check_state(history, self.init_state(batch))
        earlier, history = history.look_back(x, checked_segment_ids(segment_ids, batch, time), counts)
        taps = self.taps[...].astype(x.dtype)
        terms = [per_column(tap, x) * values for tap, values in zip(taps, [x, *earlier], strict=True)]
        return functools.reduce(jnp.add, terms), history
