"""The photonic NPU, robustness, and the files of computation graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from experiments.benchmarks import autoattack, hardware_aware
from experiments.benchmarks.harness import jitted, normal, to_torch
from experiments.benchmarks.wide.task import Setting, Timings, timed
from sneppx_jax import graph, photonic


def npu_tiles(s: Setting) -> Timings:
    """A hardware-aware training step."""
    work = hardware_aware.Work(batch=s.size(3, 129), widths=(784, 392, 10), tile_size=196)
    operands = *hardware_aware.data(work), work.device()
    loss_error, gradient_error = hardware_aware.differences(*operands)
    assert loss_error < 1e-3
    assert gradient_error < 0.05
    steps = {
        "ours": hardware_aware.our_step(*operands),
        "aihwkit-lightning": hardware_aware.their_step(*operands, compiled=False),
    }
    yield f"{work.batch:,} rows", timed(steps, tolerance=None)


def dft(s: Setting) -> Timings:
    """On the ideal device, from bfloat16 to bfloat16."""
    x = normal(s.size(1, 65), s.choose(24, 1000), 2).astype(jnp.bfloat16)
    signals = torch.from_dlpack(x).clone()

    def theirs() -> torch.Tensor:
        return torch.view_as_real(torch.fft.fft(torch.view_as_complex(signals.float()))).bfloat16()

    yield "{} x {}".format(*x.shape), timed({"ours": jitted(photonic.dft, x), "PyTorch": theirs}, tolerance=0.01)


def robust_accuracy(s: Setting) -> Timings:
    """`arc.evaluate` beside AutoAttack, each timed once. The larger run takes all the digits that are held out."""
    case = autoattack.CASES["mlp-linf"]._replace(images=s.choose(9, autoattack.TEST_IMAGES))
    yield f"an MLP on {case.images:,} digits", autoattack.compare("MLP", case)


def graph_file(s: Setting) -> Timings:
    """Save an MLP with its weights, and load it. TorchScript is the quickest of PyTorch's formats that hold a graph."""
    depth = s.size(1, 4)
    width = s.choose(24, 500)
    x = normal(3, width)
    weights = {f"w{number}": normal(width, width, seed=number) / width**0.5 for number in range(depth)}

    g = graph.GraphBuilder()
    y = g.input(x.shape, "x")
    layers = torch.nn.Sequential()
    for name, matrix in weights.items():
        y = g.tanh(g.matmul(y, g.parameter(matrix.shape, name)))
        layers.extend([torch.nn.Linear(width, width, bias=False), torch.nn.Tanh()])
        layers[-2].weight.data = to_torch(matrix.T)
    g.label(y, "y")
    script = torch.jit.trace(layers, to_torch(x))

    def ours() -> graph.GraphBuilder:
        g.save(s.folder / "ours", weights)
        loaded = graph.load(s.folder / "ours")
        jax.block_until_ready(dict(loaded.weights))
        return loaded

    def theirs() -> torch.nn.Module:
        torch.jit.save(script, s.folder / "theirs")
        return torch.jit.load(s.folder / "theirs")

    loaded = ours()
    np.testing.assert_allclose(loaded.compile("y")(loaded.weights, {"x": x}), theirs()(to_torch(x)).detach(), atol=1e-4)
    yield f"{depth} layers of {width}", timed({"ours": ours, "TorchScript": theirs}, tolerance=None)


TASKS = npu_tiles, dft, robust_accuracy, graph_file
