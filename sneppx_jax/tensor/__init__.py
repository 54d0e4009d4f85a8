"""The SNEPPX tensor operations as pure functions. A tensor is a `jax.Array`.

Each name stands for a function of `ops` or of JAX, with the arguments of the C API.

>>> from sneppx_jax import tensor
>>> a = tensor.reshape(tensor.arange(0, 1, 6, tensor.DType.FLOAT32), (2, 3))
>>> print(tensor.sum(tensor.slice(a, dim=1, start=1, end=3), dim=-1))
[3. 9.]
"""

from sneppx_jax.ops import (
    cross_entropy,
    dropout,
    exp,
    gelu,
    layer_norm,
    log,
    max,
    mean,
    mse_loss,
    neg,
    pow,
    relu,
    sigmoid,
    silu,
    softmax,
    sqrt,
    sum,
    tanh,
    zeros,
)
from sneppx_jax.ops._creation import arange, copy, from_buffer, full, identity, ones, randn
from sneppx_jax.ops._reductions import var
from sneppx_jax.ops._types import DType, Shape, as_axis, as_dtype, as_shape
from sneppx_jax.tensor._adapters import (
    add,
    argmax,
    argmin,
    batch_matmul,
    concat,
    conv2d,
    div,
    expand,
    matmul,
    min,
    mul,
    pad,
    permute,
    reshape,
    slice,
    squeeze,
    sub,
    transpose,
    unsqueeze,
)

create = zeros

__all__ = [
    "DType", "Shape", "add", "arange", "argmax", "argmin", "as_axis", "as_dtype", "as_shape", "batch_matmul", "concat",
    "conv2d", "copy", "create", "cross_entropy", "div", "dropout", "exp", "expand", "from_buffer", "full", "gelu",
    "identity", "layer_norm", "log", "matmul", "max", "mean", "min", "mse_loss", "mul", "neg", "ones", "pad", "permute",
    "pow", "randn", "relu", "reshape", "sigmoid", "silu", "slice", "softmax", "sqrt", "squeeze", "sub", "sum", "tanh",
    "transpose", "unsqueeze", "var", "zeros",
]  # fmt: skip
