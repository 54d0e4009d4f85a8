"""Low-rank adapters (Hu et al. 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sneppx_jax._core.checks import check_int
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.slots import Slot

Adapters = Sequence[Mapping[str, Array]]
"""The adapters' matrices by name, for each stack of layers."""


class _Model(Protocol):
    config: LLMConfig


def _adaptable(config: LLMConfig) -> list[list[Slot]]:
    stacks = config.architecture.slots[1:]
    return [[slot for slot in stack.values() if slot.takes_adapter] for stack in stacks]


def init_lora(model: _Model, rank: int, key: PRNGKeyArray) -> list[dict[str, Array]]:
    """Float32 adapters for `model.with_lora`, which add `b @ a` to each matrix of the layers and start as no change.

    Routed experts, routers and latent expansions get none. Joined matrices, such as q, k and v, share their `a`.
    """
    check_int(1, rank=rank)
    adapters: list[dict[str, Array]] = []
    for slots in _adaptable(model.config):
        arrays = {}
        for slot in slots:
            layers, rows, columns = slot.shape
            a_name, b_name = slot.adapter_names
            key, subkey = jax.random.split(key)
            arrays[a_name] = jax.random.normal(subkey, (layers, rank, columns), jnp.float32) / math.sqrt(columns)
            arrays[b_name] = jnp.zeros((layers, rows, rank), jnp.float32)
        adapters.append(arrays)
    return adapters


def check_adapters(config: LLMConfig, adapters: Adapters) -> None:
    """Require a dictionary for each stack, with pairs of the names and shapes that `init_lora` gives, at any rank."""
    stacks = _adaptable(config)
    if isinstance(adapters, Mapping) or len(adapters) != len(stacks):
        raise ValueError(f"adapters must be a list of {len(stacks)} dictionaries, as init_lora gives for this model")
    for slots, arrays in zip(stacks, adapters, strict=True):
        names = [name for slot in slots for name in slot.adapter_names]
        if unknown := [name for name in arrays if name not in names]:
            raise ValueError(f"the model has no place for the adapter {unknown[0]!r}; it takes {', '.join(names)}")
        for slot in slots:
            _check_pair(slot, arrays)


def _check_pair(slot: Slot, arrays: Mapping[str, Array]) -> None:
    a_name, b_name = slot.adapter_names
    if (a_name in arrays) != (b_name in arrays):
        raise ValueError(f"the adapters must have both {a_name} and {b_name}, or neither")
    if a_name not in arrays:
        return
    a = arrays[a_name]
    b = arrays[b_name]
    layers, rows, columns = slot.shape
    rank = a.shape[1] if a.ndim == 3 else None
    if a.shape != (layers, rank, columns) or b.shape != (layers, rows, rank):
        raise ValueError(
            f"{a_name} and {b_name} must have shapes [{layers}, rank, {columns}] and [{layers}, {rows}, rank]"
            f" for this model, got {a.shape} and {b.shape}"
        )
