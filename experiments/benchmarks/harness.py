"""Time contenders side by side, after checking that they agree."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

Contender = Callable[[], Any]


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def to_torch(x: jax.Array, requires_grad: bool = False) -> torch.Tensor:
    return torch.tensor(np.asarray(x), requires_grad=requires_grad)


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*args))


def with_backward(function: Callable[..., jax.Array], cotangent: jax.Array, *args: jax.Array) -> Contender:
    """The result and the gradient in every argument."""

    def both(cotangent: jax.Array, *args: jax.Array) -> tuple[jax.Array, ...]:
        result, pullback = jax.vjp(function, *args)
        return result, *pullback(cotangent)

    return jitted(both, cotangent, *args)


def _check_equal(name: str, actual: Any, expected: Any, tolerance: float, outliers: float) -> None:
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = (np.asarray(x.detach().float() if isinstance(x, torch.Tensor) else x, np.float32) for x in pair)
        limit = tolerance * max(1.0, np.abs(y).max())
        if x.shape != y.shape or not np.mean(np.isclose(x, y, rtol=0, atol=limit)) >= 1 - outliers:
            np.testing.assert_allclose(x, y, rtol=0, atol=limit, err_msg=name)


def _one_round(contender: Contender, seconds: float) -> float:
    # The previous contender's threads may still be spinning, or freeing its memory.
    time.sleep(max(0.025, seconds / 4))
    contender()
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        contender()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(
    contenders: Mapping[str, Contender],
    unchecked: Sequence[str] = (),
    rounds: int = 5,
    seconds: float = 0.2,
    tolerance: float = 2e-4,
    outliers: float = 0.0,
) -> dict[str, float]:
    """Median seconds over alternating rounds.

    All but the `unchecked` must give the first one's result, apart from a share of `outliers`.
    """
    expected = None
    for name, contender in contenders.items():
        result = contender()
        expected = result if expected is None else expected
        if name not in unchecked:
            _check_equal(name, result, expected, tolerance, outliers)
    times = [[_one_round(contender, seconds) for contender in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, np.median(times, axis=0).tolist(), strict=True))


def report(work: str, seconds: Mapping[str, float], note: str = "") -> None:
    """Print our time, which comes first, and each other one as a multiple of it."""
    (_, ours), *others = seconds.items()
    ratios = ", ".join(f"{name} {theirs / ours:.2f}x" for name, theirs in others)
    print(f"{work:<52} {ours * 1e3:9.3f} ms  {ratios}  {note}", flush=True)


def summarize(ratios: Mapping[str, Sequence[float]]) -> None:
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{name}: geometric mean {mean:.2f} of {len(values)}, from {min(values):.2f} to {max(values):.2f}")


def matmul_rate() -> float:
    """Operations a second in the faster of XLA's and PyTorch's large float32 products."""
    x = normal(2048, 2048)
    y = to_torch(x)
    seconds = race({"XLA": jitted(jnp.dot, x, x), "PyTorch": lambda: y @ y})
    rates = {name: 2 * len(x) ** 3 / time for name, time in seconds.items()}
    print("Dense products:", ", ".join(f"{name} {rate / 1e9:.0f} GFLOP/s" for name, rate in rates.items()))
    return max(rates.values())
