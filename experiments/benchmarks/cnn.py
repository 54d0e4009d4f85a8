"""The residual CNN's training step, and its layers one by one, beside stock JAX and PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import sneppx_jax as sx
from experiments import digits_cnn
from experiments.benchmarks.harness import Contender, normal, race, report, to_torch, with_backward

RATE = 0.01
STEPS = {"digits": ((64, 8, 8, 1), 16), "wide digits": ((128, 8, 8, 1), 32), "32 x 32": ((32, 32, 32, 3), 32)}
FORMATS = {"PyTorch": torch.contiguous_format, "channels last": torch.channels_last}


def channels_first(x: Any, memory: torch.memory_format, requires_grad: bool = False) -> torch.Tensor:
    t = to_torch(x)
    return (t.permute(0, 3, 1, 2).clone(memory_format=memory) if t.ndim == 4 else t).requires_grad_(requires_grad)


def channels_last(t: torch.Tensor) -> torch.Tensor:
    return t.permute(0, 2, 3, 1) if t.ndim == 4 else t


def stock_conv(x: jax.Array, w: jax.Array, stride: int = 1, groups: int = 1) -> jax.Array:
    padding = [(w.shape[1] // 2,) * 2] * 2
    layouts = "NHWC", "OHWI", "NHWC"
    return jax.lax.conv_general_dilated(x, w, (stride, stride), padding, None, None, layouts, groups)


def stock_pool(x: jax.Array, size: int = 2) -> jax.Array:
    pad = ((size - 1) // 2,) * 2
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), pad, pad, (0, 0)])


def stock_norm(x: jax.Array, gamma: jax.Array, beta: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, (0, 1, 2)) * gamma + beta


def torch_norm(x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, None, None, gamma, beta, training=True)


def features(p: dict[str, Any], x: Any, conv: Any, norm: Any, relu: Any, pool: Any) -> Any:
    """The two stages of `digits_cnn.build`, from any library's layers."""

    def convolve(x: Any, name: str) -> Any:
        return norm(conv(x, p[f"{name}.filters"]), p[f"{name}.gamma"], p[f"{name}.beta"])

    def stage(x: Any, name: str) -> Any:
        x = relu(convolve(x, f"{name}.0"))
        return relu(x + convolve(relu(convolve(x, f"{name}.1")), f"{name}.2"))

    return stage(pool(stage(x, "first")), "second")


def stock_loss(p: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    x = features(p, batch["images"], stock_conv, stock_norm, jax.nn.relu, stock_pool).mean((1, 2))
    return -jnp.sum(batch["targets"] * jax.nn.log_softmax(x @ p["head.filters"].T + p["head.beta"]), 1).mean()


def torch_loss(p: dict[str, torch.Tensor], images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    x = features(p, images, lambda x, w: F.conv2d(x, w, padding=1), torch_norm, F.relu, lambda x: F.max_pool2d(x, 2))
    return F.cross_entropy(F.linear(x.mean((2, 3)), p["head.filters"], p["head.beta"]), labels)


def training_step(name: str) -> None:
    """All take Adam steps from the same start. The second loss, which the first update decides, is checked."""
    (shape, width), rng = STEPS[name], np.random.default_rng(0)
    network, labels = digits_cnn.build(shape, width), rng.integers(10, size=shape[0])
    start = jax.device_put(digits_cnn.initial_parameters(network.g, rng))
    batch = {"images": normal(*shape), "targets": jax.nn.one_hot(labels, 10)}

    def in_jax(loss: Callable[..., jax.Array]) -> Contender:
        optimizer = sx.optim.adam(RATE)
        step, carry = digits_cnn.training_step(loss, optimizer), [start, optimizer.init(start)]

        def run() -> jax.Array:
            *carry[:], value = step(*carry, batch)
            return value.block_until_ready()

        return run

    def in_torch(loss: Callable[..., torch.Tensor], memory: torch.memory_format) -> Contender:
        p = {name: channels_first(x, memory, requires_grad=True) for name, x in start.items()}
        optimizer = torch.optim.Adam(p.values(), RATE, fused=True)
        data = channels_first(batch["images"], memory), torch.tensor(labels)

        def run() -> torch.Tensor:
            optimizer.zero_grad()
            (value := loss(p, *data)).backward()
            optimizer.step()
            return value

        return run

    contenders = {"ours": in_jax(network.g.compile(network.loss)), "JAX": in_jax(stock_loss)}
    contenders |= {peer: in_torch(torch_loss, memory) for peer, memory in FORMATS.items()}
    contenders["compiled"] = in_torch(torch.compile(torch_loss, dynamic=False), torch.channels_last)
    for contender in contenders.values():
        contender()
    report(f"Step, {name}: {shape}, width {width}", race(contenders, rounds=3))


def layer(work: str, ours: Any, stock: Any, theirs: Any, *args: jax.Array) -> None:
    cotangent = normal(*jax.eval_shape(ours, *args).shape, seed=9)

    def in_torch(memory: torch.memory_format) -> Contender:
        leaves, dy = [channels_first(x, memory, requires_grad=True) for x in args], channels_first(cotangent, memory)
        return lambda: tuple(map(channels_last, (y := theirs(*leaves), *torch.autograd.grad(y, leaves, dy))))

    contenders = {"ours": with_backward(ours, cotangent, *args), "JAX": with_backward(stock, cotangent, *args)}
    report(work, race(contenders | {peer: in_torch(memory) for peer, memory in FORMATS.items()}, rounds=3))


def convolutions() -> None:
    for shape, out, size, stride, groups in [
        ((64, 8, 8, 16), 16, 3, 1, 1),
        ((32, 32, 32, 32), 32, 3, 1, 1),
        ((32, 32, 32, 64), 128, 3, 2, 1),
        ((8, 14, 14, 256), 256, 3, 1, 1),
        ((4, 112, 112, 3), 64, 7, 2, 1),
        ((8, 28, 28, 32), 192, 1, 1, 1),
        ((8, 28, 28, 192), 192, 3, 1, 192),
        ((8, 28, 28, 192), 192, 3, 2, 192),
        ((8, 14, 14, 256), 256, 3, 1, 32),
    ]:
        g = sx.ops.ConvGeometry.square(size, stride, pad=size // 2)
        layer(
            f"conv2d {shape} to {out}, {size} x {size}, stride {stride}, {groups} groups",
            functools.partial(sx.ops.conv2d, bias=None, g=g, groups=groups),
            functools.partial(stock_conv, stride=stride, groups=groups),
            functools.partial(F.conv2d, stride=stride, padding=size // 2, groups=groups),
            normal(*shape),
            normal(out, size, size, shape[-1] // groups, seed=1),
        )
    layer(
        "conv_transpose2d (8, 32, 32, 128) to 64, 2 x 2, stride 2",
        functools.partial(sx.ops.conv_transpose2d, bias=None, g=sx.ops.ConvGeometry.square(2, stride=2)),
        lambda x, w: jax.lax.conv_transpose(x, w, (2, 2), "VALID", None, ("NHWC", "OHWI", "NHWC"), True),
        functools.partial(F.conv_transpose2d, stride=2),
        normal(8, 32, 32, 128),
        normal(128, 2, 2, 64, seed=1),
    )
    layer(
        "conv1d (4, 1024, 512), causal and depthwise, 4 taps",
        functools.partial(sx.ops.conv1d, padding="causal", groups=512),
        lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), [(3, 0)], None, None, ("NWC", "OWI", "NWC"), 512),
        lambda x, w: F.conv1d(x.mT, w.mT, padding=3, groups=512)[..., :-3].mT,
        normal(4, 1024, 512),
        normal(512, 4, 1, seed=1),
    )


def layers() -> None:
    convolutions()
    x = normal(32, 32, 32, 32)
    for size in (2, 3):
        g = sx.ops.ConvGeometry.square(size, 2, pad=(size - 1) // 2)
        layer(
            f"maxpool2d {x.shape}, {size} x {size}, stride 2",
            lambda x, g=g: sx.ops.maxpool2d(x, g).output,
            functools.partial(stock_pool, size=size),
            functools.partial(F.max_pool2d, kernel_size=size, stride=2, padding=g.pad_top),
            x,
        )
    gamma, beta = normal(2, 32, seed=1)
    layer(
        f"batchnorm2d {x.shape}", lambda *args: sx.ops.batchnorm2d(*args).output, stock_norm, torch_norm, x, gamma, beta
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["layers", *STEPS]:
        layers() if part == "layers" else training_step(part)
