"""The grouped product against `lax.ragged_dot`, a loop in PyTorch, and one dense product of equal work."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import sneppx_jax as sx
from experiments.benchmarks.harness import normal, race, report, to_torch, with_backward


def compare(rows: int, inner: int, columns: int, groups: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    counts = rng.multinomial(rows, rng.dirichlet(np.ones(groups)))
    sizes = jnp.asarray(counts, jnp.int32)
    x, w, dy = normal(rows, inner), normal(groups, inner, columns, seed=1), normal(rows, columns, seed=2)
    inputs, cotangent = (to_torch(x, True), to_torch(w, True)), to_torch(dy)

    def loop() -> tuple[torch.Tensor, ...]:
        y = torch.cat(list(map(torch.mm, inputs[0].split(counts.tolist()), inputs[1].unbind())))
        return y, *torch.autograd.grad(y, inputs, cotangent)

    contenders = {
        "ours": with_backward(lambda x, w: sx.ops.grouped_matmul(x, w, sizes), dy, x, w),
        "ragged_dot": with_backward(lambda x, w: jax.lax.ragged_dot(x, w, sizes), dy, x, w),
        "our XLA backend": with_backward(lambda x, w: sx.ops.grouped_matmul(x, w, sizes, backend="xla"), dy, x, w),
        "PyTorch loop": loop,
        "dense in XLA": with_backward(jnp.dot, dy, x, w[0]),
        "dense in ops.linear": with_backward(sx.ops.linear, dy, x, w[0]),
    }
    return race(contenders, unchecked=["dense in XLA", "dense in ops.linear"])


def main() -> None:
    for rows, inner, columns, groups in (
        (4096, 256, 512, 16),
        (4096, 1024, 1024, 16),
        (1001, 77, 203, 16),
        (32, 512, 512, 8),
    ):
        report(f"{rows} x {inner} x {columns}, {groups} groups, with backward", compare(rows, inner, columns, groups))


if __name__ == "__main__":
    main()
