"""Make an eager call cost one dispatch, and not one for each check and each operation inside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

F = TypeVar("F", bound=Callable[..., Any])


def one_call(*static: str) -> Callable[[F], F]:
    """`jax.jit` with these static arguments. Inside another `jit` it is inlined, and adds no call to the program."""
    return functools.partial(jax.jit, static_argnames=static, inline=True)  # type: ignore[return-value]
