"""The definition of the linear recurrence. The running state is at least float32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

Steps = Inexact[Array, "time width"]


def _in_order(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> Steps:
    def step(h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        h = inputs[0] * h + inputs[1]
        return h, h

    return lax.scan(step, h0, (a, b))[1]


def _as_tree(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> Steps:
    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return then[0] * first[0], then[0] * first[1] + then[1]

    return lax.associative_scan(compose, (a, b.at[:1].add(a[:1] * h0[None])))[1]


def forward(a: Steps, b: Steps, h0: Inexact[Array, " width"]) -> tuple[Steps]:
    wide = jnp.promote_types(b.dtype, jnp.float32)
    operands = (x.astype(wide) for x in (a, b, h0))
    return (lax.platform_dependent(*operands, cpu=_in_order, default=_as_tree).astype(b.dtype),)
