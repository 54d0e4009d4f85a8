"""Which attention weights dropout keeps, decided weight by weight with nothing stored for each.

Every query of every head, and every key, has a random seed of 32 bits. A weight is kept if a hash of its two seeds
reaches a threshold. So the choice is the same for any block size, sharding and backend. The seeds alone make any
three weights independent, and the hash breaks the tie between the four corners of a rectangle.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, PRNGKeyArray

FIRST_FACTOR = 0x21F0AAAD
SECOND_FACTOR = 0x735A2D97
SHIFT = 15
"""Those of a 32-bit mixer from Wellons's hash prospector. The factors are odd, so each step is one to one."""


def seeds(
    key: PRNGKeyArray, batch: int, queries: int, heads: int, keys: int
) -> tuple[Int32[Array, "batch heads queries"], Int32[Array, "batch keys"]]:
    bits = jax.random.bits(key, (batch, heads * queries + keys), jnp.uint32)
    q_seeds, k_seeds = jnp.split(lax.bitcast_convert_type(bits, jnp.int32), [heads * queries], axis=1)
    return q_seeds.reshape(batch, heads, queries), k_seeds


def threshold(rate: float) -> int:
    """The signed 32-bit number below which this share of all lie."""
    return int(rate * 2**32) - 2**31


def kept(q_seeds: Int32[Array, "*#shape"], k_seeds: Int32[Array, "*#shape"], rate: float) -> Bool[Array, "*shape"]:
    bits = (q_seeds ^ k_seeds) * FIRST_FACTOR
    bits ^= lax.shift_right_logical(bits, np.int32(SHIFT))
    return bits * SECOND_FACTOR >= threshold(rate)
