"""Eight models in plain Flax NNX. Each is called with inputs and gives logits."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

HEAD_DIM = 64


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(width // HEAD_DIM, width, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)


class GPT(nnx.Module):
    def __init__(self, width: int, layers: int, vocabulary: int, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x += block.attention(block.norm1(x), mask=mask)
            x += block.down(nnx.gelu(block.up(block.norm2(x))))
        return self.tokens.attend(self.norm(x))


class BERT(GPT):
    """Token 0 is padding."""

    def __call__(self, tokens: Array) -> Array:
        x = self.norm(self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1])))
        mask = (tokens > 0)[:, None, None, :]
        for block in self.blocks:
            x = block.norm1(x + block.attention(x, mask=mask))
            x = block.norm2(x + block.down(nnx.gelu(block.up(x), approximate=False)))
        return self.tokens.attend(x)


def rope(x: Array) -> Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class GroupedAttention(nnx.Module):
    """By hand, with two query heads for each key head."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.query = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.key = nnx.Linear(width, width // 2, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(width, width // 2, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        batch, length, _ = x.shape
        q, k, v = (layer(x).reshape(batch, length, -1, HEAD_DIM) for layer in (self.query, self.key, self.value))
        q = rope(q).transpose(0, 2, 1, 3)
        k = jnp.repeat(rope(k), 2, axis=2).transpose(0, 2, 1, 3)
        v = jnp.repeat(v, 2, axis=2).transpose(0, 2, 1, 3)
        scores = q @ k.mT / jnp.sqrt(HEAD_DIM) + jnp.triu(jnp.full((length, length), -jnp.inf), 1)
        return self.out((jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape))


class SwiGLU(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.gate = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(3 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


class Experts(nnx.Module):
    """Each token visits its best two of eight."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.router = nnx.Linear(width, 8, use_bias=False, rngs=rngs)
        self.up = nnx.Param(rngs.normal((8, width, 2 * width)) / width**0.5)
        self.down = nnx.Param(rngs.normal((8, 2 * width, width)) / width**0.5)

    def __call__(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        scores, experts = jax.lax.top_k(self.router(rows), 2)
        order = jnp.argsort(experts.ravel())
        sizes = jnp.bincount(experts.ravel(), length=8)
        hidden = nnx.silu(jax.lax.ragged_dot(rows[order // 2], self.up[...], sizes))
        outputs = jax.lax.ragged_dot(hidden, self.down[...], sizes)[jnp.argsort(order)]
        return (outputs.reshape(len(rows), 2, -1) * jax.nn.softmax(scores)[..., None]).sum(1).reshape(x.shape)


class LlamaBlock(nnx.Module):
    def __init__(self, width: int, has_experts: bool, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.RMSNorm(width, rngs=rngs)
        self.attention = GroupedAttention(width, rngs)
        self.norm2 = nnx.RMSNorm(width, rngs=rngs)
        self.mlp = Experts(width, rngs) if has_experts else SwiGLU(width, rngs)


class Llama(nnx.Module):
    def __init__(self, width: int, layers: int, vocabulary: int, rngs: nnx.Rngs, has_experts: bool = False) -> None:
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.blocks = nnx.List([LlamaBlock(width, has_experts, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.tokens(tokens)
        for block in self.blocks:
            x += block.attention(block.norm1(x))
            x += block.mlp(block.norm2(x))
        return self.head(self.norm(x))


class ConvNorm(nnx.Module):
    def __init__(self, channels: int, out: int, taps: int, rngs: nnx.Rngs, stride: int = 1, groups: int = 1) -> None:
        self.conv = nnx.Conv(
            channels,
            out,
            (taps, taps),
            stride,
            padding=taps // 2,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(out, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(self, channels: int, out: int, rngs: nnx.Rngs) -> None:
        stride = out // channels
        self.first = ConvNorm(channels, out, 3, rngs, stride)
        self.second = ConvNorm(out, out, 3, rngs)
        self.shortcut = ConvNorm(channels, out, 1, rngs, stride) if stride > 1 else None

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.second(nnx.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    """With the stem for CIFAR, or for large images that for ImageNet."""

    def __init__(self, widths: tuple[int, ...], is_large: bool, rngs: nnx.Rngs) -> None:
        self.is_large = is_large
        self.stem = ConvNorm(3, widths[0], 7, rngs, stride=2) if is_large else ConvNorm(3, widths[0], 3, rngs)
        self.blocks = nnx.List([Residual(*pair, rngs) for pair in itertools.pairwise((widths[0], *widths))])
        self.head = nnx.Linear(widths[-1], 10, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = nnx.relu(self.stem(images))
        if self.is_large:
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class InvertedResidual(nnx.Module):
    def __init__(self, channels: int, out: int, rngs: nnx.Rngs) -> None:
        wide = 6 * channels
        self.expand = ConvNorm(channels, wide, 1, rngs)
        self.depthwise = ConvNorm(wide, wide, 3, rngs, stride=1 if out == channels else 2, groups=wide)
        self.project = ConvNorm(wide, out, 1, rngs)

    def __call__(self, x: Array) -> Array:
        y = self.project(nnx.relu6(self.depthwise(nnx.relu6(self.expand(x)))))
        return x + y if x.shape == y.shape else y


class MobileNet(nnx.Module):
    def __init__(self, widths: tuple[int, ...], rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, widths[0], 3, rngs, stride=2)
        self.blocks = nnx.List([InvertedResidual(*pair, rngs) for pair in itertools.pairwise(widths)])
        self.head = nnx.Linear(widths[-1], 10, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = nnx.relu6(self.stem(images))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class MLP(nnx.Module):
    def __init__(self, widths: tuple[int, ...], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)])
        self.head = nnx.Linear(widths[-1], 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x)


class LSTM(nnx.Module):
    def __init__(self, width: int, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(width, width, rngs=rngs))
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        return self.head(self.rnn(self.tokens(tokens)))
