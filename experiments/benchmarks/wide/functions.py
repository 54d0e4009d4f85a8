"""Array functions, each beside what one would write with JAX, Flax or Optax alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import linen
from jax import Array, lax

from experiments.benchmarks.wide.case import Case, Size
from sneppx_jax import autodiff, ops, optim, photonic, quant, tensor

WINDOW = ops.ConvGeometry(3, 3, 2, 2, pad_top=1, pad_left=1)
PADDING = (1, 1), (1, 1)


def channels_first(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *xs: function(*(x.permute(0, 3, 1, 2) if x.ndim == 4 else x for x in xs)).permute(0, 2, 3, 1)


def _attention(s: Size, queries: int) -> Case:
    def pytorch(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1).transpose(1, 2)

    qkv = tuple(s.array(s.batch, n, 4, s.width // 4, seed=i) for i, n in enumerate((queries, s.length, s.length)))
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=queries > 1)
    return Case(functools.partial(ops.attention, causal=True), stock, qkv, pytorch)


def attention(s: Size) -> Case:
    return _attention(s, s.length)


def attention_of_one_query(s: Size) -> Case:
    return _attention(s, 1)


def rope(s: Size) -> Case:
    def stock(x: Array) -> Array:
        half = x.shape[-1] // 2
        angles = jnp.arange(s.length)[:, None, None] * 1e4 ** -(jnp.arange(half) / half)
        cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    return Case(ops.rope, stock, (s.array(s.batch, s.length, 4, s.width // 4),))


def linear_scan(s: Size) -> Case:
    def stock(a: Array, b: Array) -> Array:
        steps = a.swapaxes(0, 1), b.swapaxes(0, 1)
        return lax.scan(step, jnp.zeros_like(b[:, 0]), steps)[1].swapaxes(0, 1)

    def step(h: Array, ab: tuple[Array, Array]) -> tuple[Array, Array]:
        return (h := ab[0] * h + ab[1]), h

    return Case(ops.linear_scan, stock, (jax.nn.sigmoid(s.array(seed=1)), s.array()))


def linear(s: Size) -> Case:
    return Case(ops.linear, jnp.matmul, (s.array(), s.array(s.width, 2 * s.width + 1)), torch.matmul)


def grouped_matmul(s: Size) -> Case:
    rows = s.batch * s.length
    sizes = jnp.asarray(np.random.default_rng(0).multinomial(rows, [0.5, 0.25, 0.2, 0.05, 0]))
    arguments = s.array(rows, s.width), s.array(5, s.width, s.width + 1)
    ours, stock = (functools.partial(f, group_sizes=sizes) for f in (ops.grouped_matmul, lax.ragged_dot))
    return Case(ours, stock, arguments, skip=("vmap",))  # `ragged_dot` cannot be mapped over its rows alone.


def softmax(s: Size) -> Case:
    return Case(tensor.softmax, jax.nn.softmax, (s.array(),), lambda x: x.softmax(-1))


def layer_norm(s: Size) -> Case:
    arguments = s.array(), s.array(s.width), s.array(s.width, seed=1)
    peer = lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias)  # noqa: E731
    return Case(tensor.layer_norm, lambda x, gain, bias: jax.nn.standardize(x) * gain + bias, arguments, peer)


def rms_norm(s: Size) -> Case:
    def stock(x: Array, gain: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * gain

    return Case(ops.rms_norm, stock, (s.array(), s.array(s.width)), lambda x, g: F.rms_norm(x, g.shape, g, 1e-5))


def dropout(s: Size) -> Case:
    def stock(x: Array, key: Array) -> Array:
        return jnp.where(jax.random.uniform(key, x.shape) >= 0.1, x / 0.9, 0)

    return Case(lambda x, key: tensor.dropout(x, 0.1, key), stock, (s.array(), jax.random.key(0)))


def cross_entropy(s: Size) -> Case:
    def stock(logits: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def pytorch(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten().long())

    return Case(tensor.cross_entropy, stock, (s.array(), s.array(seed=1).argmax(-1)), pytorch)


def mse_loss(s: Size) -> Case:
    return Case(
        tensor.mse_loss, lambda x, y: optax.squared_error(x, y).mean(), (s.array(), s.array(seed=1)), F.mse_loss
    )


def add(s: Size) -> Case:
    return Case(ops.add, jnp.add, (s.array(), s.array(seed=1)), torch.add)


def conv2d(s: Size) -> Case:
    def stock(x: Array, w: Array, bias: Array) -> Array:
        return lax.conv_general_dilated(x, w, (2, 2), PADDING, dimension_numbers=("NHWC", "OHWI", "NHWC")) + bias

    arguments = s.images(), s.array(s.width // 3, 3, 3, s.width // 4), s.array(s.width // 3)
    peer = channels_first(functools.partial(F.conv2d, stride=2, padding=1))
    return Case(functools.partial(ops.conv2d, g=WINDOW), stock, arguments, peer)


def maxpool2d(s: Size) -> Case:
    peer = channels_first(lambda x: F.max_pool2d(x, 3, 2, 1))
    stock = functools.partial(linen.max_pool, window_shape=(3, 3), strides=(2, 2), padding=PADDING)
    return Case(lambda x: ops.maxpool2d(x, WINDOW)[0], stock, (s.images(),), peer)


def avgpool2d(s: Size) -> Case:
    peer = channels_first(lambda x: F.avg_pool2d(x, 3, 2, 1))
    stock = functools.partial(linen.avg_pool, window_shape=(3, 3), strides=(2, 2), padding=PADDING)
    return Case(lambda x: ops.avgpool2d(x, WINDOW), stock, (s.images(),), peer)


def batchnorm2d(s: Size) -> Case:
    def stock(x: Array, gain: Array, bias: Array) -> Array:
        return (jax.nn.standardize(x.astype(jnp.float32), (0, 1, 2)) * gain + bias).astype(x.dtype)

    peer = channels_first(lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True))
    arguments = s.images(), s.array(s.width // 4), s.array(s.width // 4, seed=1)
    return Case(lambda *x: ops.batchnorm2d(*x)[0], stock, arguments, peer)


def upsample2d(s: Size) -> Case:
    peer = channels_first(lambda x: F.interpolate(x, scale_factor=2))
    return Case(lambda x: ops.upsample2d(x, 2, 2), lambda x: x.repeat(2, 1).repeat(2, 2), (s.images(),), peer)


def int8_matmul(s: Size) -> Case:
    """Beside a product with the same weights as floats."""
    packed = quant.quantize(s.array(2 * s.width + 1, s.width), "int8")
    floats = packed.dequantize().astype(s.dtype).T
    return Case(lambda x: quant.matmul(x, packed), lambda x: x @ floats, (s.array(),), tolerance=0.02)


def photonic_matmul(s: Size) -> Case:
    stock = functools.partial(photonic.matmul, backend="xla")
    return Case(photonic.matmul, stock, (s.array(s.length, s.width), s.array(s.width + 1, s.width)))


def _weights(s: Size) -> list[Array]:
    return [s.array(*shape) for shape in [(s.length, s.width), (s.width, s.width), (s.width,)] * s.batch]


def adamw(s: Size) -> Case:
    def stock(grads: Any, weights: Any, state: Any) -> Any:
        return optax.apply_updates(weights, theirs.update(grads, state, weights)[0])

    ours, theirs, weights = optim.adamw(), optax.adamw(1e-3, weight_decay=1e-2), _weights(s)
    return Case(
        lambda grads, weights, states: optim.step(ours, weights, grads, states[0])[0],
        lambda grads, weights, states: stock(grads, weights, states[1]),
        (weights, weights, (ours.init(weights), theirs.init(weights))),
        skip=("grad",),
    )


def clip_grad_norm(s: Size) -> Case:
    def stock(grads: Any) -> Any:
        return optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState())[0]

    return Case(lambda grads: autodiff.clip_grad_norm(grads, 1.0), stock, (_weights(s),))


FEATURES = (
    attention, attention_of_one_query, rope, linear_scan, linear, grouped_matmul, softmax, layer_norm, rms_norm,
    dropout, cross_entropy, mse_loss, add, conv2d, maxpool2d, avgpool2d, batchnorm2d, upsample2d, int8_matmul,
    photonic_matmul, adamw, clip_grad_norm,
)  # fmt: skip
