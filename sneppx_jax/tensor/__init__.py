"""The SNEPPX tensor operations as pure functions. A tensor is a `jax.Array`.

Where JAX already has the operation, the name here is JAX's own function.

>>> from sneppx_jax import tensor
>>> a = tensor.reshape(tensor.arange(0, 1, 6, tensor.DType.FLOAT32), (2, 3))
>>> print(tensor.sum(tensor.slice(a, dim=1, start=1, end=3), dim=-1))
[3. 9.]
"""

from sneppx_jax.tensor._algebra import (
    add,
    argmax,
    argmin,
    batch_matmul,
    concat,
    div,
    exp,
    expand,
    log,
    matmul,
    max,
    mean,
    min,
    mul,
    neg,
    pad,
    permute,
    pow,
    reshape,
    slice,
    sqrt,
    squeeze,
    sub,
    sum,
    transpose,
    unsqueeze,
    var,
)
from sneppx_jax.tensor._creation import arange, copy, create, from_buffer, full, identity, ones, randn, zeros
from sneppx_jax.tensor._layers import (
    conv2d,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    mse_loss,
    relu,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from sneppx_jax.tensor._types import DType, Shape, as_axis, as_dtype, as_shape

__all__ = [
    "DType", "Shape", "add", "arange", "argmax", "argmin", "as_axis", "as_dtype", "as_shape", "batch_matmul", "concat",
    "conv2d", "copy", "create", "cross_entropy", "div", "dropout", "exp", "expand", "from_buffer", "full", "gelu",
    "identity", "layer_norm", "log", "matmul", "max", "mean", "min", "mse_loss", "mul", "neg", "ones", "pad", "permute",
    "pow", "randn", "relu", "reshape", "sigmoid", "silu", "slice", "softmax", "sqrt", "squeeze", "sub", "sum", "tanh",
    "transpose", "unsqueeze", "var", "zeros",
]  # fmt: skip
