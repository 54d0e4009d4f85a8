"""Operations that join several steps in one kernel, and the other kinds of convolution."""

import functools

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F
from jax import Array, lax

from experiments.benchmarks.wide.case import Case, Size
from experiments.benchmarks.wide.functions import channels_first
from sneppx_jax import ops, optim

LAYOUT = "NHWC", "OHWI", "NHWC"


def linear_with_gelu(s: Size) -> Case:
    def pytorch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.gelu(F.linear(x, w.T, bias), approximate="tanh")

    arguments = s.array(), s.array(s.width, 2 * s.width + 1) / s.width**0.5, s.array(2 * s.width + 1)
    ours = functools.partial(ops.linear, activation="gelu")
    return Case(ours, lambda x, w, bias: jax.nn.gelu(x @ w + bias), arguments, pytorch)


def linear_cross_entropy(s: Size) -> Case:
    def stock(x: Array, head: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ head.T, labels).mean()

    def pytorch(x: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.linear(x, head).flatten(0, 1), labels.flatten().long())

    arguments = s.array(), s.array(4 * s.width + 1, s.width) / s.width**0.5, s.array(seed=1).argmax(-1)
    return Case(ops.linear_cross_entropy, stock, arguments, pytorch)


def attention_with_bias(s: Size) -> Case:
    def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)

    qkv = (s.array(s.batch, s.length, 4, s.width // 4, seed=seed) for seed in range(3))
    bias = s.array(1, 4, s.length, s.length)
    return Case(ops.dot_product_attention, jax.nn.dot_product_attention, (*qkv, bias), pytorch)


def gated_delta_rule(s: Size) -> Case:
    dim = s.width // 4

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, decay, beta = token
        state *= jnp.exp(decay)[..., None, None]
        correction = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state += k[..., None] * correction[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) / dim**0.5

    def stock(*inputs: Array) -> Array:
        tokens = tuple(x.astype(jnp.float32).swapaxes(0, 1) for x in inputs)
        _, outputs = lax.scan(step, jnp.zeros((s.batch, 4, dim, dim)), tokens)
        return outputs.swapaxes(0, 1).astype(s.dtype)

    q, k, v = (s.array(s.batch, s.length, 4, dim, seed=seed) for seed in range(3))
    beta = jax.nn.sigmoid(s.array(s.batch, s.length, 4))
    arguments = q, k / jnp.linalg.norm(k, axis=-1, keepdims=True), v, -beta / 8, beta
    return Case(lambda *inputs: ops.gated_delta_rule(*inputs)[0], stock, arguments)


def depthwise_conv2d(s: Size) -> Case:
    channels = s.width // 4

    def ours(x: Array, w: Array) -> Array:
        return ops.conv2d(x, w, None, ops.ConvGeometry.square(3, pad=1), groups=channels)

    def stock(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAYOUT, feature_group_count=channels)

    peer = channels_first(functools.partial(F.conv2d, padding=1, groups=channels))
    return Case(ours, stock, (s.images(), s.array(channels, 3, 3, 1)), peer)


def conv_transpose2d(s: Size) -> Case:
    def ours(x: Array, w: Array) -> Array:
        return ops.conv_transpose2d(x, w, None, ops.ConvGeometry.square(4, stride=2, pad=1))

    def stock(x: Array, w: Array) -> Array:
        return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=LAYOUT, transpose_kernel=True)

    peer = channels_first(functools.partial(F.conv_transpose2d, stride=2, padding=1))
    return Case(ours, stock, (s.images(), s.array(s.width // 4, 4, 4, s.width // 8)), peer)


def conv1d(s: Size) -> Case:
    def stock(x: Array, w: Array, bias: Array) -> Array:
        return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "OWI", "NWC")) + bias

    def pytorch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """As an image of one row, since only `conv2d` keeps the channels last."""
        return channels_first(functools.partial(F.conv2d, padding=(0, 1)))(x[:, None], w[:, None], bias)[:, 0]

    arguments = s.array(), s.array(s.width // 2, 3, s.width), s.array(s.width // 2)
    return Case(functools.partial(ops.conv1d, padding=1), stock, arguments, pytorch)


def muon(s: Size) -> Case:
    """The first update, at a learning rate of 1."""

    def first_update(optimizer: optax.GradientTransformation, grads: list[Array]) -> optax.Updates:
        return optimizer.update(grads, optimizer.init(grads), grads)[0]

    ours = functools.partial(first_update, optim.muon(1.0, weight_decay=0.0))
    stock = functools.partial(first_update, optax.contrib.muon(1.0, consistent_rms=0.2))
    grads = [s.array(s.length, s.width), s.array(s.width, s.width)] * s.batch
    return Case(ours, stock, (grads,), skip=("grad",), tolerance=0.05)


FEATURES = (
    linear_with_gelu, linear_cross_entropy, attention_with_bias, gated_delta_rule, depthwise_conv2d, conv_transpose2d,
    conv1d, muon,
)  # fmt: skip
