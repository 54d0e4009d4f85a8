"""What each opcode takes, and the function of `ops` that it stands for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax import ops
from sneppx_jax._checks import check_array, check_choice
from sneppx_jax.npe.instruction import Constant, Instruction, Opcode
from sneppx_kernels.runtime.dispatch import BackendName

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    name: getattr(ops, name) for name in ("relu", "tanh", "sigmoid", "gelu", "silu")
}


class Context(NamedTuple):
    """What an instruction may use beside its operands."""

    dtype: np.dtype  # LOAD converts floats to this.
    key: Array | None = None
    backend: BackendName | None = None


class Operation(NamedTuple):
    function: Callable[..., Array] | None  # None for an opcode that writes nothing.
    sources: Sequence[int]  # How many it may have.
    immediates: tuple[str, ...] = ()  # The keywords that they go under.
    required: int = 0  # Immediates without a default.
    context: tuple[str, ...] = ()  # The fields of `Context` that it takes.


def _promoted(*arrays: Array) -> list[Array]:
    return [x.astype(jnp.result_type(*arrays)) for x in arrays]


def _broadcasting(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(*jnp.broadcast_arrays(*_promoted(a, b)))


def _load(value: Any = None, *, source: Constant | str, dtype: np.dtype) -> Array:
    value = source.value if isinstance(source, Constant) else value
    return jnp.asarray(value, dtype if jnp.issubdtype(value.dtype, jnp.floating) else None)


def _matmul(
    a: Array, b: Array, bias: Array | None = None, *, activation: str | None = None, backend: BackendName | None
) -> Array:
    check_choice((None, *ACTIVATIONS), activation=activation)
    a, b = _promoted(a, b)
    # A vector is usually one of many under `vmap`, which XLA's product merges into one matrix.
    y = ops.matmul(a[None], b, backend="xla")[0] if a.ndim == 1 else ops.matmul(a, b, backend=backend)
    y = y if bias is None else _broadcasting(ops.add)(y, bias)
    return y if activation is None else ACTIVATIONS[activation](y)


def _attention(q: Array, k: Array, v: Array, **options: Any) -> Array:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_array(name, x, "*batch time dim")
        if x.shape[:-2] != q.shape[:-2]:
            raise ValueError(f"{name} must have the batch axes of q, {q.shape[:-2]}; got {x.shape[:-2]}")
    one_head = (x.reshape(math.prod(x.shape[:-2]), x.shape[-2], 1, x.shape[-1]) for x in _promoted(q, k, v))
    return ops.attention(*one_head, **options).reshape(*q.shape[:-1], v.shape[-1])


def _power(x: Array, y: Array | None = None, *, exponent: float | None = None) -> Array:
    if y is not None and exponent is None:
        return _broadcasting(ops.pow)(x, y)
    if y is not None or exponent is None:
        raise ValueError("the exponent must be either a second source or the immediate")
    return ops.pow(x, exponent)


def _dropout(x: Array, *, rate: float, stream: int, key: Array | None, backend: BackendName | None) -> Array:
    return x if key is None else ops.dropout(x, rate, key, backend=backend)


def _conv2d(
    x: Array, w: Array, bias: Array | None = None, *, g: ops.ConvGeometry | None = None, backend: BackendName | None
) -> Array:
    _, *window, _ = check_array("weight", w, "out kernel_h kernel_w channels")
    return ops.conv2d(x, w, bias, ops.ConvGeometry(*window) if g is None else g, backend=backend)


def _pool2d(x: Array, *, g: ops.ConvGeometry, mode: str = "max", backend: BackendName | None) -> Array:
    check_choice(("max", "avg"), mode=mode)
    return ops.maxpool2d(x, g, backend=backend).output if mode == "max" else ops.avgpool2d(x, g)


def _batchnorm(x: Array, gamma: Array, beta: Array, **options: Any) -> Array:
    *batch, channels = check_array("x", x, "*batch channels")
    return ops.batchnorm2d(x.reshape(math.prod(batch), 1, 1, channels), gamma, beta, **options).output.reshape(x.shape)


_UNARY = "neg", "exp", "log", "sqrt", "sin", "cos", *ACTIVATIONS
_BINARY = "add", "sub", "mul", "div"

OPERATIONS: dict[Opcode, Operation] = {
    Opcode.NOP: Operation(None, [0]),
    Opcode.HALT: Operation(None, [0]),
    Opcode.BRANCH: Operation(None, [0, 1], ("target",), 1),
    Opcode.LOAD: Operation(_load, [0], ("source",), 1, ("dtype",)),
    Opcode.STORE: Operation(lambda x, name: x, [1], ("name",), 1),
    **{Opcode[name.upper()]: Operation(getattr(ops, name), [1]) for name in _UNARY},
    **{Opcode[name.upper()]: Operation(_broadcasting(getattr(ops, name)), [2]) for name in _BINARY},
    Opcode.POW: Operation(_power, [1, 2], ("exponent",)),
    Opcode.MATMUL: Operation(_matmul, [2, 3], ("activation",), context=("backend",)),
    Opcode.SOFTMAX: Operation(ops.softmax, [1], ("dim",), context=("backend",)),
    Opcode.LAYERNORM: Operation(ops.layer_norm, [1, 2, 3], ("eps",), context=("backend",)),
    Opcode.ATTENTION: Operation(_attention, [3], ("scale", "causal"), context=("backend",)),
    Opcode.DROPOUT: Operation(_dropout, [1], ("rate", "stream"), 1, ("key", "backend")),
    Opcode.CONV2D: Operation(_conv2d, [2, 3], ("g",), context=("backend",)),
    Opcode.POOL2D: Operation(_pool2d, [1], ("g", "mode"), 1, ("backend",)),
    Opcode.BATCHNORM: Operation(_batchnorm, [3], ("epsilon",), context=("backend",)),
    Opcode.EMBEDDING: Operation(ops.embedding, [2]),
    Opcode.CROSSENTROPY: Operation(ops.cross_entropy, [2], context=("backend",)),
    Opcode.MSE: Operation(ops.mse_loss, [2]),
    Opcode.CONCAT: Operation(lambda *parts, axis=-1: ops.concat(_promoted(*parts), axis), range(1, 17), ("axis",)),
    Opcode.SPLIT: Operation(ops.split, [1], ("parts", "index", "axis")),
}


def bound(instruction: Instruction, context: Context) -> Callable[..., Array]:
    """The function from what an instruction reads to what it writes."""
    operation = OPERATIONS[instruction.opcode]
    assert operation.function is not None
    immediates = dict(zip(operation.immediates, instruction.immediates, strict=False))
    return functools.partial(operation.function, **immediates, **{x: getattr(context, x) for x in operation.context})


def float_type(x: Any) -> np.dtype:
    """The type that a run computes in: its input's, or float32 if that is no float."""
    return x.dtype if x is not None and jnp.issubdtype(x.dtype, jnp.floating) else np.dtype(np.float32)
