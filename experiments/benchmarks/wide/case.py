"""One feature at one size, and the ways in which users call it."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from experiments.benchmarks.harness import Contender, normal, race

MODES = ("eager", "compile", "jit", "grad", "vmap")
CLOSE = 1.2
"""Below this ratio, short rounds cannot tell who wins. Such a case is timed again for longer, and that time counts."""
STALLED = 50
"""So is one above this ratio to PyTorch, whose threads may have waited for a core that another process held."""


class Size(NamedTuple):
    batch: int
    length: int
    width: int
    dtype: str = "float32"

    def array(self, *shape: int, seed: int = 0) -> jax.Array:
        """By default [batch, length, width]."""
        return normal(*shape or self[:3], seed=seed).astype(self.dtype)

    def images(self) -> jax.Array:
        side = max(3, round(self.length**0.55))
        return self.array(self.batch, side, side + 2, self.width // 4)


SIZES = {
    "tiny": Size(1, 7, 24),
    "odd": Size(3, 203, 88),
    "bfloat16": Size(3, 203, 88, "bfloat16"),
    "large": Size(5, 1001, 264),
}


class Case(NamedTuple):
    """Three functions of the same arguments. `vmap` maps the first of those, and `grad` takes all that are floats."""

    ours: Callable[..., Any]
    stock: Callable[..., Any]
    arguments: tuple[Any, ...]
    pytorch: Callable[..., Any] | None = None
    skip: tuple[str, ...] = ()
    tolerance: float = 2e-3
    outliers: float = 0.0


def _with_gradient(function: Callable[..., Any], *arguments: Any) -> Any:
    moving = {i: x for i, x in enumerate(arguments) if jnp.issubdtype(jax.tree.leaves(x)[0].dtype, jnp.floating)}
    y, pullback = jax.vjp(lambda moved: function(*(moved.get(i, x) for i, x in enumerate(arguments))), moving)
    return y, *pullback(y)[0].values()


def _pytorch(function: Callable[..., Any], arguments: tuple[Any, ...], gradient: bool) -> Contender:
    tensors = [torch.from_dlpack(x).clone() for x in arguments]
    moving = [x.requires_grad_(gradient) for x in tensors if x.is_floating_point()]

    def call() -> Any:
        y = function(*tensors)
        return (y, *torch.autograd.grad(y, moving, y)) if gradient else y

    return call


def _waiting(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return jax.block_until_ready(function(*arguments))


def _compile_seconds(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    jax.jit(lambda *x: function(*x)).lower(*arguments).compile()
    return time.perf_counter() - start


def measure(case: Case, size: Size, modes: tuple[str, ...], seconds: float) -> Iterator[tuple[str, dict[str, float]]]:
    """The contenders' times in each mode. Compile times leave out the kernels' own, which `startup` covers."""
    functions = {"ours": case.ours, "JAX": case.stock}
    transforms: dict[str, Callable[[Any], Any]] = {
        "eager": lambda f: f,
        "jit": jax.jit,
        "grad": lambda f: jax.jit(functools.partial(_with_gradient, f)),
        "vmap": lambda f: jax.jit(jax.vmap(f, (0, *[None] * (len(case.arguments) - 1)))),
    }
    for mode in (mode for mode in modes if mode not in case.skip):
        arguments = case.arguments
        if mode == "compile":
            yield mode, {name: _compile_seconds(function, arguments) for name, function in functions.items()}
        else:
            if mode == "vmap":
                arguments = jax.tree.map(lambda x: jnp.asarray(np.stack([x] * 3)), arguments[0]), *arguments[1:]
            calls = {name: functools.partial(_waiting, transforms[mode](f), arguments) for name, f in functions.items()}
            peers = {}
            if case.pytorch and mode in ("jit", "grad"):
                peers["PyTorch"] = _pytorch(case.pytorch, arguments, mode == "grad")
            tolerance = max(case.tolerance, 0.25 if size.dtype == "bfloat16" else 0)
            run = functools.partial(race, calls | peers, tolerance=tolerance, outliers=case.outliers)
            times = run(rounds=3, seconds=seconds)
            is_close = times["JAX"] <= CLOSE * times["ours"]
            has_stalled = times.get("PyTorch", 0) > STALLED * times["ours"]
            yield mode, run(rounds=9, seconds=2 * seconds) if is_close or has_stalled else times
