"""The definition of the linear recurrence. The running state is at least float32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

Steps = Inexact[Array, "time width"]


def _in_order(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> Steps:
    def step(h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        decay, drive = inputs
        h = decay * h + drive
        return h, h

    return lax.scan(step, h0, (a, b))[1]


def _as_tree(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> Steps:
    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        first_decay, first_drive = first
        decay, drive = then
        return decay * first_decay, decay * first_drive + drive

    from_zero = b.at[:1].add(a[:1] * h0[None])  # The first step takes in the initial state.
    _, h = lax.associative_scan(compose, (a, from_zero))
    return h


def forward(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> tuple[Steps]:
    wide = jnp.promote_types(b.dtype, jnp.float32)
    operands = (x.astype(wide) for x in (a, b, h0))
    return (lax.platform_dependent(*operands, cpu=_in_order, default=_as_tree).astype(b.dtype),)
