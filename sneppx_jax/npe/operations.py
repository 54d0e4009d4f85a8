"""What each opcode takes, and the function of `ops` that it stands for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_jax import ops
from sneppx_jax._core.checks import check_array, check_choice
from sneppx_jax.npe.instruction import Constant, Instruction, Opcode
from sneppx_kernels.runtime.dispatch import BackendName

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": ops.relu,
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "gelu": ops.gelu,
    "silu": ops.silu,
}
"""Those that a MATMUL can apply to its result."""


class Context(NamedTuple):
    """What an instruction may use beside its operands."""

    dtype: np.dtype  # LOAD converts floats to this.
    key: Array | None = None
    backend: BackendName | None = None


class Operation(NamedTuple):
    """How to call an opcode's function: the sources by position, then the immediates and the context by keyword."""

    function: Callable[..., Array] | None  # None for an opcode that writes nothing.
    source_counts: Sequence[int]  # The numbers of sources that it accepts.
    immediates: tuple[str, ...] = ()  # The keyword of each immediate.
    required: int = 0  # How many of the immediates must be given.
    context: tuple[str, ...] = ()  # The fields of `Context` that it takes.


def _promote(*arrays: Array) -> list[Array]:
    dtype = jnp.result_type(*arrays)
    return [x.astype(dtype) for x in arrays]


def _broadcasting(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """A function of `ops`, which needs operands of one shape and dtype, with NumPy's broadcasting and promotion."""

    def broadcast_and_call(a: Array, b: Array) -> Array:
        a, b = _promote(a, b)
        a, b = jnp.broadcast_arrays(a, b)
        return function(a, b)

    return broadcast_and_call


def _load(named: Array | None = None, *, source: Constant | str, dtype: np.dtype) -> Array:
    """A constant, or the weight or memory cell that `source` names, which arrives as the operand."""
    value = source.value if isinstance(source, Constant) else named
    assert value is not None
    is_floating = jnp.issubdtype(value.dtype, jnp.floating)
    return jnp.asarray(value, dtype if is_floating else None)


def _store(x: Array, *, name: str) -> Array:
    """The machine writes this result to the cell `name`."""
    return x


def _matmul(
    a: Array, b: Array, bias: Array | None = None, *, activation: str | None = None, backend: BackendName | None
) -> Array:
    check_choice((None, *ACTIVATIONS), activation=activation)
    a, b = _promote(a, b)
    # A vector is usually one of many under `vmap`, which XLA's product merges into one matrix.
    y = ops.matmul(a[None], b, backend="xla")[0] if a.ndim == 1 else ops.matmul(a, b, backend=backend)
    if bias is not None:
        y = _broadcasting(ops.add)(y, bias)
    if activation is not None:
        y = ACTIVATIONS[activation](y)
    return y


def _attention(
    q: Array, k: Array, v: Array, *, scale: float | None = None, causal: bool = False, backend: BackendName | None
) -> Array:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_array(name, x, "*batch time dim")
        if x.shape[:-2] != q.shape[:-2]:
            raise ValueError(f"{name} must have the batch axes of q, {q.shape[:-2]}; got {x.shape[:-2]}")
    operands = [_as_one_head(x) for x in _promote(q, k, v)]
    y = ops.attention(*operands, scale=scale, causal=causal, backend=backend)
    return y.reshape(*q.shape[:-1], v.shape[-1])


def _as_one_head(x: Array) -> Array:
    """`[..., time, dim]` as the `[batch, time, heads, dim]` of `ops.attention`."""
    *batch, time, dim = x.shape
    return x.reshape(math.prod(batch), time, 1, dim)


def _power(x: Array, y: Array | None = None, *, exponent: float | None = None) -> Array:
    if y is not None and exponent is None:
        return _broadcasting(ops.pow)(x, y)
    if y is None and exponent is not None:
        return ops.pow(x, exponent)
    raise ValueError("the exponent must be either a second source or the immediate")


def _dropout(x: Array, *, rate: float, stream: int, key: Array | None, backend: BackendName | None) -> Array:
    """The machine has already folded `stream` into `key`."""
    return x if key is None else ops.dropout(x, rate, key, backend=backend)


def _conv2d(
    x: Array, w: Array, bias: Array | None = None, *, g: ops.ConvGeometry | None = None, backend: BackendName | None
) -> Array:
    _, kernel_h, kernel_w, _ = check_array("weight", w, "out kernel_h kernel_w channels")
    if g is None:
        g = ops.ConvGeometry(kernel_h, kernel_w)
    return ops.conv2d(x, w, bias, g, backend=backend)


def _pool2d(x: Array, *, g: ops.ConvGeometry, mode: str = "max", backend: BackendName | None) -> Array:
    check_choice(("max", "avg"), mode=mode)
    return ops.maxpool2d(x, g, backend=backend).output if mode == "max" else ops.avgpool2d(x, g)


def _batchnorm(x: Array, gamma: Array, beta: Array, *, epsilon: float = 1e-5, backend: BackendName | None) -> Array:
    *batch, channels = check_array("x", x, "*batch channels")
    images = x.reshape(math.prod(batch), 1, 1, channels)
    return ops.batchnorm2d(images, gamma, beta, epsilon, backend=backend).output.reshape(x.shape)


def _concat(*parts: Array, axis: int = -1) -> Array:
    return ops.concat(_promote(*parts), axis)


OPERATIONS: dict[Opcode, Operation] = {
    Opcode.NOP: Operation(None, [0]),
    Opcode.HALT: Operation(None, [0]),
    Opcode.BRANCH: Operation(None, [0, 1], ("target",), required=1),
    Opcode.LOAD: Operation(_load, [0], ("source",), required=1, context=("dtype",)),
    Opcode.STORE: Operation(_store, [1], ("name",), required=1),
    Opcode.NEG: Operation(ops.neg, [1]),
    Opcode.EXP: Operation(ops.exp, [1]),
    Opcode.LOG: Operation(ops.log, [1]),
    Opcode.SQRT: Operation(ops.sqrt, [1]),
    Opcode.SIN: Operation(ops.sin, [1]),
    Opcode.COS: Operation(ops.cos, [1]),
    Opcode.RELU: Operation(ops.relu, [1]),
    Opcode.TANH: Operation(ops.tanh, [1]),
    Opcode.SIGMOID: Operation(ops.sigmoid, [1]),
    Opcode.GELU: Operation(ops.gelu, [1]),
    Opcode.SILU: Operation(ops.silu, [1]),
    Opcode.ADD: Operation(_broadcasting(ops.add), [2]),
    Opcode.SUB: Operation(_broadcasting(ops.sub), [2]),
    Opcode.MUL: Operation(_broadcasting(ops.mul), [2]),
    Opcode.DIV: Operation(_broadcasting(ops.div), [2]),
    Opcode.POW: Operation(_power, [1, 2], ("exponent",)),
    Opcode.MATMUL: Operation(_matmul, [2, 3], ("activation",), context=("backend",)),
    Opcode.SOFTMAX: Operation(ops.softmax, [1], ("dim",), context=("backend",)),
    Opcode.LAYERNORM: Operation(ops.layer_norm, [1, 2, 3], ("eps",), context=("backend",)),
    Opcode.ATTENTION: Operation(_attention, [3], ("scale", "causal"), context=("backend",)),
    Opcode.DROPOUT: Operation(_dropout, [1], ("rate", "stream"), required=1, context=("key", "backend")),
    Opcode.CONV2D: Operation(_conv2d, [2, 3], ("g",), context=("backend",)),
    Opcode.POOL2D: Operation(_pool2d, [1], ("g", "mode"), required=1, context=("backend",)),
    Opcode.BATCHNORM: Operation(_batchnorm, [3], ("epsilon",), context=("backend",)),
    Opcode.EMBEDDING: Operation(ops.embedding, [2]),
    Opcode.CROSSENTROPY: Operation(ops.cross_entropy, [2], context=("backend",)),
    Opcode.MSE: Operation(ops.mse_loss, [2]),
    Opcode.CONCAT: Operation(_concat, range(1, 17), ("axis",)),
    Opcode.SPLIT: Operation(ops.split, [1], ("parts", "index", "axis")),
}


def bind(instruction: Instruction, context: Context) -> Callable[..., Array]:
    """The function from what an instruction reads to what it writes."""
    operation = OPERATIONS[instruction.opcode]
    assert operation.function is not None
    # The immediates that are left out keep the function's defaults.
    keywords = dict(zip(operation.immediates, instruction.immediates, strict=False))
    for field in operation.context:
        keywords[field] = getattr(context, field)
    return functools.partial(operation.function, **keywords)


def float_type(x: Array | ShapeDtypeStruct | None) -> np.dtype:
    """The type that a run computes in: its input's, or float32 if that is no float."""
    if x is not None and jnp.issubdtype(x.dtype, jnp.floating):
        return x.dtype
    return np.dtype(np.float32)
