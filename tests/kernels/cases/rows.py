"""Softmax, norms and losses along rows, and the elementwise kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from sneppx_kernels.pointwise import rules as pointwise_rules
from sneppx_kernels.rows import rules as row_rules
from tests.kernels.cases.case import Case, random_mask, with_gain


def softmax(name, *shape, dim=-1):
    functions = functools.partial(sx.ops.softmax, dim=dim), functools.partial(jax.nn.softmax, axis=dim)
    return Case(f"softmax-{name}", *functions, (shape,), (3.0,))


def layer_norm(name, *shape):
    def reference(x, gamma, beta):
        return gamma * (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) + beta

    return Case(f"layer_norm-{name}", sx.ops.layer_norm, reference, (shape, shape[-1:], shape[-1:]))


def rms_norm(name, *shape):
    def reference(x, weight):
        return weight * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)

    return Case(f"rms_norm-{name}", sx.ops.rms_norm, reference, (shape, shape[-1:]))


def cross_entropy(name, *shape, share=0.7):
    labels, mask = (
        np.random.default_rng(4).integers(shape[-1], size=shape[:-1], dtype=np.int32),
        random_mask(*shape[:-1], share=share),
    )

    def reference(logits, gain):
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
        return -gain * (chosen * mask).sum() / max(mask.sum(), 1)

    def function(logits, gain, backend=None):
        loss = sx.ops.cross_entropy(logits, np.where(mask, labels, -100), mask, backend=backend)
        return gain * loss.astype(gain.dtype)

    return Case(f"cross_entropy-{name}", function, reference, (shape, (1,)), (3.0, 1.0))


def row_losses(name, *shape):
    """Some labels lie outside their rows."""
    labels = np.random.default_rng(4).integers(-1, shape[-1] + 1, size=shape[:-1], dtype=np.int32)

    def reference(logits):
        return jax.nn.logsumexp(logits, -1) - (jax.nn.one_hot(labels, shape[-1], dtype=logits.dtype) * logits).sum(-1)

    def function(logits, backend=None):
        return row_rules.row_losses(logits, labels, backend=backend).astype(logits.dtype)

    return Case(f"row_losses-{name}", function, reference, (shape,), (3.0,))


def mse_loss(name, *shape):
    def function(pred, target, backend=None):
        return sx.ops.mse_loss(pred, target, backend=backend).astype(pred.dtype)

    def reference(pred, target):
        return ((pred - target) ** 2).mean()

    return Case(f"mse_loss-{name}", function, reference, (shape, shape), dtypes=Case.dtypes[:2])


def dropout(name, *shape):
    def reference(x):
        return x * (jax.random.uniform(jax.random.key(5), shape, jnp.float32) >= 0.25) / 0.75

    def function(x, backend=None):
        return sx.ops.dropout(x, 0.25, jax.random.key(5), backend=backend)

    return Case(f"dropout-{name}", function, reference, (shape,))


def pointwise(name, batch, time, dim):
    """The rope on three query heads, a key head and a value head, and then SwiGLU over all their channels."""
    angles = np.random.default_rng(9).uniform(0, 7, (1, time, 1, dim // 2))
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def function(heads, backend=None):
        parts = pointwise_rules.rotate_and_split(heads, (cos, sin), 1, backend=backend)
        return pointwise_rules.swiglu(jnp.concatenate(parts, 2).reshape(batch, time, -1), backend=backend)

    def reference(heads):
        turned = (heads[..., : dim // 2] + 1j * heads[..., dim // 2 :]) * (cos + 1j * sin)
        rotated = jnp.concatenate([turned.real, turned.imag], -1).at[:, :, 4].set(heads[:, :, 4])
        gate, up = jnp.split(rotated.reshape(batch, time, -1), 2, -1)
        return gate / (1 + jnp.exp(-gate)) * up

    return Case(f"pointwise-{name}", function, reference, ((batch, time, 5, dim),), dtypes=Case.dtypes[:2])


SMALL = [
    layer_norm("small", 2, 3, 5),
    cross_entropy("small", 2, 3, 5),
    mse_loss("small", 2, 3),
    with_gain(softmax("small", 2, 3, 5)),
    with_gain(dropout("small", 3, 4)),
    with_gain(pointwise("small", 2, 3, 2)),
]

TYPICAL = [
    softmax("ragged", 3, 401, 77),
    layer_norm("ragged", 3, 401, 77),
    cross_entropy("ragged", 3, 401, 77),
    mse_loss("ragged", 3, 1001, 77),
    dropout("ragged", 3, 401, 77),
    pointwise("ragged", 2, 301, 38),
]

EDGES = [
    softmax("first-axis", 33, 2, 5, dim=0),
    softmax("long-vector", 150_001),
    softmax("no-rows", 0, 5),
    Case("log_softmax", sx.ops.log_softmax, jax.nn.log_softmax, ((9, 35),), (9.0,)),
    rms_norm("many-parts", 40_000, 3),
    rms_norm("one-example", 1, 1, 32),
    layer_norm("no-channels", 3, 0),
    cross_entropy("one-class", 4, 1),
    row_losses("ragged", 3, 41, 77),
    cross_entropy("all-masked", 4, 9, share=0),
    cross_entropy("no-rows", 0, 9),
    dropout("one-element", 1),
]
