"""The small layers that the stages share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sneppx_jax import ops
from sneppx_kernels.rows.xla import Rows
from sneppx_kernels.runtime.dispatch import BackendName


class Linear(nnx.Module):
    """`x @ kernel`, in the dtype of `x`, through `ops.linear`."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs) -> None:
        self.in_features = in_features
        self.out_features = out_features
        init = jax.nn.initializers.lecun_normal()
        self.kernel = nnx.Param(init(rngs.params(), (in_features, out_features), jnp.float32))

    def __call__(self, x: Float[Array, "*batch in"], backend: BackendName | None = None) -> Float[Array, "*batch out"]:
        return ops.linear(x, self.kernel[...].astype(x.dtype), backend=backend)


class RMSNorm(nnx.Module):
    """`ops.rms_norm` with a learned gain, in the wider of the two dtypes."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.scale = nnx.Param(jax.nn.initializers.ones(rngs.params(), (width,), jnp.float32))

    def __call__(self, x: Rows, backend: BackendName | None = None) -> Rows:
        scale = self.scale[...]
        x = x.astype(jnp.result_type(x, scale))
        return ops.rms_norm(x, scale, epsilon=1e-6, backend=backend)
