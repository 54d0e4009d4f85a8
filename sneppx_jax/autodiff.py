"""Gradients of functions over pytrees, Flax NNX modules included.

A gradient has the structure of its argument, with `None` at each leaf that was not differentiated: those
that `requires_grad` freezes, and those that are not parameters, such as integers, PRNG keys and running statistics.

Args:
    requires_grad: Which leaves to differentiate: a bool, a pytree of bools in which one may cover a subtree, or a
        function from the parameters to either.
    has_aux: `fn` returns a pair, whose second part is passed on and not differentiated.
    var: Any pytree of arrays, such as a Flax NNX module.

>>> params = {"w": 3.0, "b": 1.0, "steps": 7}
>>> grads = grad(lambda p: p["w"] ** 2 + p["b"], requires_grad={"w": True, "b": False, "steps": True})(params)
>>> print(grads["w"], grads["b"], grads["steps"])
6.0 None None
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sneppx_jax import tensor
from sneppx_jax._core.checks import check_range, known
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.norms import scaled_norm
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.parameters import select
from sneppx_jax._core.trees import Mask, differentiable, floating, is_variable, merge

P = ParamSpec("P")
T = TypeVar("T")

# A pullback. It is itself a pytree, so it can enter and leave `jax.jit` and `jax.vmap`.
Tape = jax.tree_util.Partial

# Every JAX function is differentiable as it stands, so the gradient ops are the tensor ops.
add = tensor.add
sub = tensor.sub
mul = tensor.mul
div = tensor.div
matmul = tensor.matmul
relu = tensor.relu
sigmoid = tensor.sigmoid
tanh = tensor.tanh
softmax = tensor.softmax
layer_norm = tensor.layer_norm
dropout = tensor.dropout
concat = tensor.concat
conv2d = tensor.conv2d
mse_loss = tensor.mse_loss
cross_entropy = tensor.cross_entropy


def value_and_grad(
    fn: Callable[..., Any], *, requires_grad: Mask = True, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Make `fn(params, ...) -> loss` return `(loss, d loss / d params)`.

    With `has_aux`, `fn` returns `(loss, aux)` and the result is `((loss, aux), grads)`.

    Args:
        fn: A function whose first argument is the parameters, and whose result is a scalar loss.
    """

    @functools.wraps(fn)
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        bound = functools.partial(fn, **kwargs)
        value, tape = record(bound, params, *args, requires_grad=requires_grad, has_aux=has_aux)
        return value, backward(tape)

    return wrapped


def grad(fn: Callable[..., Any], *, requires_grad: Mask = True, has_aux: bool = False) -> Callable[..., Any]:
    """Make `fn(params, ...) -> loss` return d loss / d params, or `(grads, aux)` with `has_aux`.

    Args:
        fn: A function whose first argument is the parameters, and whose result is a scalar loss.
    """

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(fn, requires_grad=requires_grad, has_aux=has_aux)(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def record(
    fn: Callable[..., Any], params: PyTree, *args: Any, requires_grad: Mask = True, has_aux: bool = False
) -> tuple[Any, Tape]:
    """Run `fn(params, *args)`, and return its result with a tape that leads back to `params`.

    As under `nnx.grad`, the NNX variables of `params` keep what `fn` writes to them, such as running statistics.

    Args:
        fn: A function whose first argument is the parameters.
        params: The pytree to differentiate in.
        *args: Further arguments of `fn`.

    >>> y, tape = record(jnp.square, jnp.array([1.0, 2.0]))
    >>> print(y, backward(tape, jnp.array([1.0, 10.0])))
    [1. 4.] [ 2. 40.]
    """
    live = select(params, requires_grad)
    if not jax.tree.leaves(live):
        raise ValueError("params has no floating-point leaf that is a parameter and for which requires_grad is true")

    def run(live: PyTree) -> tuple[Any, Any]:
        model = merge(params, live)
        variables = _variables(model)
        before = [variable.get_raw_value() for variable in variables]
        result = fn(model, *args)
        after = [variable.get_raw_value() for variable in variables]
        written = {number: value for number, value in enumerate(after) if value is not before[number]}
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux, fn must return (output, aux), got {type(result).__name__}")
        output, aux = result if has_aux else (result, None)
        return output, (aux, written)

    output, pullback, (aux, written) = jax.vjp(run, live, has_aux=True)
    originals = _variables(params) if written else []
    for number, value in written.items():
        originals[number].set_raw_value(value)
    return (output, aux) if has_aux else output, Tape(_pull_back, pullback, output)


def backward(tape: Tape, cotangent: PyTree = None) -> PyTree:
    """The gradient of sum(cotangent * output). A scalar loss needs no cotangent; a tape can be reused.

    Args:
        tape: From `record`.
        cotangent: The gradient in the output, with the output's structure.
    """
    return tape(cotangent)


def detach(var: T) -> T:
    """The same values, through which no gradient flows."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, var)


def set_requires_grad(var: T, requires_grad: Mask) -> T:
    """Detach the leaves where `requires_grad` is false, so that plain `jax.grad` gives them zeros."""
    return merge(detach(var), select(var, requires_grad))


def no_grad(fn: Callable[P, T] | None = None) -> Callable[P, T]:
    """Make the results of `fn` constants for differentiation, whatever it takes or closes over.

    It wraps a function because a `with` block cannot reach the arrays computed inside it.

    Args:
        fn: The function to wrap.

    >>> print(grad(lambda x: x * no_grad(jnp.square)(x))(3.0))
    9.0
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, got {fn!r}: write no_grad(fn)(x), @no_grad or detach(x). "
            "A `with` block cannot stop gradients in JAX"
        )

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        # Detached arguments let `fn` use operations that have no derivative, such as callbacks.
        return detach(fn(*detach(args), **detach(kwargs)))

    return wrapped


def global_norm(grads: PyTree) -> Float[Array, ""]:
    """sqrt(sum of |g|^2) over all floating and complex leaves, in float32 or better.

    Args:
        grads: A pytree of gradients.
    """
    return _norm([g for g in jax.tree.leaves(grads) if differentiable(g)])


@one_call()
def _norm(arrays: list[Array]) -> Array:
    norm, scale = scaled_norm(arrays)
    return norm / scale


def clip_grad_norm(grads: T, max_norm: float | Array) -> T:
    """grads * min(1, max_norm / global_norm(grads)), each leaf in its own dtype.

    Args:
        grads: A pytree of gradients.
        max_norm: The largest global norm of the result.

    >>> print(clip_grad_norm(jnp.array([6.0, 8.0]), max_norm=5.0))
    [3. 4.]
    """
    check_range(0, open_low=True, **known(max_norm=max_norm))
    return merge(grads, _clip(floating(grads), max_norm))


@one_call()
def _clip(grads: T, max_norm: float | Array) -> T:
    norm, scale = scaled_norm(jax.tree.leaves(grads))
    within = norm / scale <= max_norm
    # max_norm / global_norm may underflow, so each leaf is first brought to length 1.
    scale = jnp.where(within, 1, scale)
    inverse = 1 / jnp.where(within, 1, norm)  # XLA fuses a product into each of its users, but stores a quotient.
    length = jnp.where(within, 1, max_norm)
    return jax.tree.map(lambda g: (widen(g) * scale * inverse * length).astype(g.dtype), grads)


def zero_grad(var: PyTree, requires_grad: Mask = True) -> PyTree:
    """Zeros with the structure of the gradient of `var`: where a sum over micro-batches starts."""
    return jax.tree.map(jnp.zeros_like, select(var, requires_grad))


def copy(var: T) -> T:
    """A pytree whose arrays have new buffers. Gradients flow through it."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array | np.ndarray) else x, var)


def numel(var: PyTree) -> int:
    """The number of elements in all leaves."""
    return sum(math.prod(np.shape(x)) for x in jax.tree.leaves(var))


def item(var: PyTree) -> bool | int | float | complex:
    """The only element of `var`, as a Python number. It needs a value, so call it outside `jax.jit`."""
    if numel(var) != 1:
        raise ValueError(f"var must have exactly one element, got {numel(var)}")
    return next(np.asarray(x).item() for x in jax.tree.leaves(var) if numel(x))


def _variables(tree: PyTree) -> list[Any]:
    """The NNX variables that hold a value."""
    nodes = jax.tree.leaves(tree, is_leaf=is_variable)
    return [node for node in nodes if is_variable(node) and node.get_raw_value() is not None]


def _pull_back(pullback: Callable[[PyTree], tuple[PyTree]], output: PyTree, cotangent: PyTree = None) -> PyTree:
    if cotangent is None:
        if getattr(output, "shape", None) != () or not jnp.issubdtype(output.dtype, jnp.floating):
            raise TypeError(
                f"the output must be a real scalar loss, got {jax.tree.map(jax.typeof, output)}: "
                "reduce it, set has_aux, or pass backward a cotangent of that shape"
            )
        cotangent = jnp.ones_like(output)
    return pullback(cotangent)[0]
