"""Time contenders on a device that runs behind the host, after checking that they agree."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from sneppx_kernels.runtime import dispatch

OURS = "ours, automatic"
"""What a user gets after tuning. Every race has it, and the targets are about it."""

Contender = Callable[[], Any]
"""Queues its work and returns its arrays, without waiting for them."""


class Race(NamedTuple):
    title: str
    amount: float  # Of operations or bytes in one call.
    unit: str  # "TFLOP/s" or "GB/s".
    tolerance: float  # As a share of a result's largest value.
    contenders: Mapping[str, Contender]  # The first that runs defines the result.
    unchecked: tuple[str, ...] = ()  # Contenders that compute something else.


class Target(NamedTuple):
    text: str
    peers: tuple[str, ...]  # The contenders of which the fastest counts.


def has_torch() -> bool:
    """Whether PyTorch runs on the device that JAX does."""
    return dispatch.default_platform() == ("cuda" if torch.cuda.is_available() else "cpu")


def normal(*shape: int, dtype: Any = jnp.float32, seed: int = 0) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def jitted(function: Callable[..., Any], *args: Any) -> Contender:
    return functools.partial(jax.jit(function), *args)


def to_torch(x: Array) -> torch.Tensor:
    return torch.from_dlpack(x.block_until_ready()).clone()


def _wait(results: Any) -> None:
    jax.block_until_ready(results)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(contender: Contender, budget: float) -> float:
    """The median of five rounds, for a contender that has run before.

    A round queues many calls and waits once, so that launches hide behind the work.
    """

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = contender()
        _wait(results)
        return (time.perf_counter() - start) / calls

    if (once := one_round(1)) > budget:
        return once
    calls = min(max(int(budget / 5 / once), 1), 200)
    return statistics.median(one_round(calls) for _ in range(5))


@jax.jit
def _error(actual: Array, expected: Array) -> Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return abs(actual - expected).max() / abs(expected).max()


def run(race: Race, budget: float) -> dict[str, float | str]:
    """Each contender's seconds, or why it has none."""
    outcomes: dict[str, float | str] = {}
    expected = None
    for name, contender in race.contenders.items():
        try:
            _wait(results := jax.tree.leaves(contender()))
            results = [jnp.from_dlpack(x.detach().contiguous()) if torch.is_tensor(x) else x for x in results]
            expected = expected or results
            error = np.max([_error(x, y) for x, y in zip(results, expected, strict=True)])
            is_right = error <= race.tolerance or name in race.unchecked
            outcomes[name] = seconds(contender, budget) if is_right else f"WRONG by {error:.1e}"
        except Exception as failure:  # One contender that lacks a card, a dtype or memory must not cost the others.
            outcomes[name] = f"did not run: {type(failure).__name__}: {failure}".splitlines()[0][:200]
    return outcomes


def copy_bandwidth(size: int, budget: float) -> float:
    """Bytes read and written a second by the faster of XLA's and PyTorch's copies of `size` bytes."""
    x = jnp.ones(size // 4)
    copies = [jitted(jnp.negative, x)]
    if has_torch():
        copies.append(functools.partial(to_torch(x).copy_, to_torch(x)))
    _wait([copy() for copy in copies])
    return 2 * size / min(seconds(copy, budget) for copy in copies)
