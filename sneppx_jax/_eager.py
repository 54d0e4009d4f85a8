"""Make an eager call cost one dispatch, and not one for each check and each operation inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

F = TypeVar("F", bound=Callable[..., Any])


def one_call(*static: str) -> Callable[[F], F]:
    """`jax.jit`, which leaves no trace inside another. The function sees the values of only these arguments."""
    return functools.partial(jax.jit, static_argnames=static, inline=True)  # type: ignore[return-value]
