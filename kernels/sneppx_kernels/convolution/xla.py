"""The definition of the convolution, and its transposes by JAX's own rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_kernels.convolution.windows import Windows

Images = Float[Array, "images height width channels"]
Filters = Float[Array, "out taps_h taps_w channels"]
Outputs = Float[Array, "images out_h out_w out"]


def forward(x: Images, w: Filters, *, windows: Windows) -> tuple[Outputs]:
    y = jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=[window.stride for window in windows],
        padding=[window.padding for window in windows],
        rhs_dilation=[window.dilation for window in windows],
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
    )
    return (y,)


def to_images(y: Outputs, w: Filters, *, windows: Windows) -> tuple[Images]:
    x = jnp.zeros_like(y, shape=(len(y), windows[0].size, windows[1].size, w.shape[-1]))
    _, pullback = jax.vjp(lambda x: forward(x, w, windows=windows), x)
    return pullback((y,))


def to_filters(x: Images, y: Outputs, *, windows: Windows) -> tuple[Filters]:
    w = jnp.zeros_like(x, shape=(y.shape[-1], windows[0].taps, windows[1].taps, x.shape[-1]))
    _, pullback = jax.vjp(lambda w: forward(x, w, windows=windows), w)
    return pullback((y,))
