"""The linear recurrence against `lax.scan` and `lax.associative_scan`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

import sneppx_jax as sx
from experiments.benchmarks.harness import normal, race, report, with_backward


def sequential(a: Array, b: Array) -> Array:
    def step(h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        return (inputs[0] * h + inputs[1],) * 2

    return lax.scan(step, jnp.zeros_like(b[:, 0]), (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)


def associative(a: Array, b: Array) -> Array:
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), axis=1)[1]


def main() -> None:
    for shape in ((1, 4096, 4096), (8, 1024, 256), (8, 256, 128), (3, 1001, 77), (1, 65536, 1)):
        a, b, dh = jax.nn.sigmoid(normal(*shape)), normal(*shape, seed=1), normal(*shape, seed=2)
        # A product has no recurrence, and with its backward pass reads three arrays and writes three.
        functions: dict[str, Callable[..., Array]] = {
            "ours": sx.ops.linear_scan,
            "scan": sequential,
            "associative_scan": associative,
            "a * b": jnp.multiply,
        }
        seconds = race({name: with_backward(f, dh, a, b) for name, f in functions.items()}, unchecked=["a * b"])
        report(f"{shape}, with backward", seconds, f"{8 * a.nbytes / seconds['ours'] / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
