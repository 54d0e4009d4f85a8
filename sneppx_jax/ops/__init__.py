"""Array functions that check their arguments, then call a kernel or `jax.numpy`.

This is the one home of operations: `tensor`, the graph builder and the program executor only refer to it.
"""

import jax
import jax.numpy as jnp

from sneppx_jax.ops._activations import (
    Activation,
    activation_backward,
    dropout,
    gelu,
    glu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from sneppx_jax.ops._attention import attention, rope
from sneppx_jax.ops._attention_drop_ins import dot_product_attention, flax_attention
from sneppx_jax.ops._channels import (
    BatchNormGrads,
    BatchNormResult,
    TensorLayout,
    batchnorm2d,
    batchnorm2d_backward,
    channel_affine,
    concat_channels,
    layout_convert,
    slice_channels,
    sum_channels,
)
from sneppx_jax.ops._convolutions import conv1d, conv2d, conv_transpose2d
from sneppx_jax.ops._creation import zeros
from sneppx_jax.ops._delta_rule import gated_delta_rule
from sneppx_jax.ops._elementwise import (
    add,
    cast,
    div,
    dynamic_scale,
    less_equal,
    maximum,
    minimum,
    mul,
    scalar_add,
    scale,
    select,
    sub,
)
from sneppx_jax.ops._linear_cross_entropy import linear_cross_entropy
from sneppx_jax.ops._losses import cross_entropy, mse_loss, nll_loss
from sneppx_jax.ops._matrices import bias_add, matmul, sum_rows
from sneppx_jax.ops._pooling import (
    PoolResult,
    avgpool2d,
    avgpool2d_backward,
    maxpool2d,
    maxpool2d_backward,
    spatial_mean,
    spatial_mean_backward,
    upsample2d,
    upsample2d_backward,
)
from sneppx_jax.ops._products import grouped_matmul, linear, linear_scan
from sneppx_jax.ops._reductions import mean, sum
from sneppx_jax.ops._row_norms import layer_norm, rms_norm
from sneppx_jax.ops._shapes import broadcast, concat, embedding, permute, reshape, slice, split, transpose
from sneppx_jax.ops._windows import ConvGeometry, col2im, im2col
from sneppx_kernels.runtime.kernel import which_backend

im2col_with_extents = im2col
col2im_with_extents = col2im
maxpool2d_with_extents = maxpool2d

# JAX's own functions.
abs = jnp.abs
atan = jnp.atan
cos = jnp.cos
exp = jnp.exp
log = jnp.log
max = jnp.max
neg = jnp.negative
pow = jnp.power
sin = jnp.sin
softplus = jax.nn.softplus
sqrt = jnp.sqrt

__all__ = [
    "Activation", "BatchNormGrads", "BatchNormResult", "ConvGeometry", "PoolResult", "TensorLayout", "abs",
    "activation_backward", "add", "atan", "attention", "avgpool2d", "avgpool2d_backward", "batchnorm2d",
    "batchnorm2d_backward", "bias_add", "broadcast", "cast", "channel_affine", "col2im", "col2im_with_extents",
    "concat", "concat_channels", "conv1d", "conv2d", "conv_transpose2d",
    "cos", "cross_entropy", "div", "dot_product_attention", "dropout", "dynamic_scale", "embedding",
    "exp", "flax_attention", "gated_delta_rule", "gelu", "glu",
    "grouped_matmul", "im2col", "im2col_with_extents", "layer_norm", "layout_convert",
    "leaky_relu", "less_equal", "linear", "linear_cross_entropy", "linear_scan",
    "log", "log_softmax", "matmul", "max", "maximum", "maxpool2d",
    "maxpool2d_backward", "maxpool2d_with_extents", "mean", "minimum", "mse_loss", "mul", "neg", "nll_loss",
    "permute", "pow",
    "relu", "reshape", "rms_norm", "rope", "scalar_add", "scale", "select", "sigmoid", "silu", "sin", "slice",
    "slice_channels", "softmax", "softplus", "spatial_mean", "spatial_mean_backward", "split", "sqrt", "sub", "sum",
    "sum_channels", "sum_rows", "tanh", "transpose", "upsample2d", "upsample2d_backward", "which_backend", "zeros",
]  # fmt: skip
