"""Low-rank adapters (Hu et al. 2021)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sneppx_jax._checks import check_int
from sneppx_jax.zoo import inventory
from sneppx_jax.zoo.decoder import Decoder


def init_lora(model: Decoder, rank: int, key: PRNGKeyArray) -> list[dict[str, Array]]:
    """Float32 adapters for `model.with_lora`, which add `b @ a` to each matrix of the layers and start as no change.

    Routed experts, routers and latent expansions get none. Joined matrices, such as q, k and v, share their `a`.
    """
    check_int(1, rank=rank)
    adapters: list[dict[str, Array]] = []
    for group in inventory.slots(model.config)[1:]:
        adapters.append({})
        for name, slot in group.items():
            if slot.columns and not slot.experts and slot.min_bits < 16:
                (layers, rows, columns), (key, mine) = slot.shape, jax.random.split(key)
                a = jax.random.normal(mine, (layers, rank, columns), jnp.float32) / math.sqrt(columns)
                adapters[-1] |= {f"{name}_lora_a": a, f"{name}_lora_b": jnp.zeros((layers, rows, rank), jnp.float32)}
    return adapters
