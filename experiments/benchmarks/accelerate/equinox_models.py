"""Two models in plain Equinox. Each is written for one image, with its channels first, and is vmapped."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

HEAD_DIM = 64


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm2: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width: int, key: Array) -> None:
        keys = jax.random.split(key, 3)
        self.norm1 = eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(width // HEAD_DIM, width, key=keys[0])
        self.norm2 = eqx.nn.LayerNorm(width)
        self.up = eqx.nn.Linear(width, 4 * width, key=keys[1])
        self.down = eqx.nn.Linear(4 * width, width, key=keys[2])

    def __call__(self, x: Array) -> Array:
        y = jax.vmap(self.norm1)(x)
        x += self.attention(y, y, y)
        y = jax.vmap(self.norm2)(x)
        return x + jax.vmap(self.down)(jax.nn.gelu(jax.vmap(self.up)(y)))


class ViT(eqx.Module):
    patches: eqx.nn.Conv2d
    positions: Array
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, width: int, layers: int, side: int, patch: int, key: Array) -> None:
        keys = jax.random.split(key, layers + 3)
        self.patches = eqx.nn.Conv2d(3, width, patch, patch, key=keys[0])
        self.positions = 0.02 * jax.random.normal(keys[1], ((side // patch) ** 2, width))
        self.head = eqx.nn.Linear(width, 10, key=keys[2])
        self.blocks = [Block(width, key) for key in keys[3:]]

    def __call__(self, image: Array) -> Array:
        patches = self.patches(image)
        x = patches.reshape(len(patches), -1).T + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(0))


class DoubleConv(eqx.Module):
    convs: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.GroupNorm]

    def __init__(self, channels: int, out: int, key: Array) -> None:
        first, second = jax.random.split(key)
        self.convs = [eqx.nn.Conv2d(n, out, 3, padding=1, key=key) for n, key in ((channels, first), (out, second))]
        self.norms = [eqx.nn.GroupNorm(4, out) for _ in range(2)]

    def __call__(self, x: Array) -> Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.silu(norm(conv(x)))
        return x


class UNet(eqx.Module):
    """It gives two logits for each pixel."""

    downs: list[DoubleConv]
    ups: list[eqx.nn.ConvTranspose2d]
    merges: list[DoubleConv]
    head: eqx.nn.Conv2d

    def __init__(self, widths: tuple[int, ...], key: Array) -> None:
        keys = iter(jax.random.split(key, 3 * len(widths)))
        upwards = list(itertools.pairwise(reversed(widths)))
        self.downs = [DoubleConv(*pair, next(keys)) for pair in itertools.pairwise((3, *widths))]
        self.ups = [eqx.nn.ConvTranspose2d(*pair, 2, 2, key=next(keys)) for pair in upwards]
        self.merges = [DoubleConv(2 * out, out, next(keys)) for _, out in upwards]
        self.head = eqx.nn.Conv2d(widths[0], 2, 1, key=next(keys))

    def __call__(self, x: Array) -> Array:
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = eqx.nn.MaxPool2d(2, 2)(skips[-1])
        x = self.downs[-1](x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(jnp.concatenate([up(x), skips.pop()]))
        return self.head(x).transpose(1, 2, 0)
