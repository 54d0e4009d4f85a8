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
        arrays = {}
        for name, slot in group.items():
            if slot.takes_adapter:
                layers, rows, columns = slot.shape
                key, subkey = jax.random.split(key)
                a = jax.random.normal(subkey, (layers, rank, columns), jnp.float32)
                arrays[f"{name}_lora_a"] = a / math.sqrt(columns)
                arrays[f"{name}_lora_b"] = jnp.zeros((layers, rows, rank), jnp.float32)
        adapters.append(arrays)
    return adapters
