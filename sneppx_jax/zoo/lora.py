"""Low-rank adapters (Hu et al. 2021)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sneppx_jax._core.checks import check_int, check_range
from sneppx_jax.zoo.config import LLMConfig
from sneppx_jax.zoo.slots import AdapterSlot

Adapters = Sequence[Mapping[str, Array]]
"""The adapters' matrices by name, for each stack of layers."""

ALL_LINEAR = "all-linear"
"""PEFT's word for every module that takes an adapter."""


class _Model(Protocol):
    config: LLMConfig


def adapter_slots(config: LLMConfig) -> list[list[AdapterSlot]]:
    """Every adapter that each stack of layers can have."""
    stacks = config.architecture.slots[1:]
    return [[adapter for slot in stack.values() for adapter in slot.adapters] for stack in stacks]


def is_named_by(target: str, module: str) -> bool:
    """As in PEFT, a target is the end of a module's path."""
    return f".{module}".endswith(f".{target}")


def targeted(config: LLMConfig, targets: str | Sequence[str] | None) -> list[list[AdapterSlot]]:
    """Those that `init_lora` makes."""
    stacks = adapter_slots(config)
    if targets is None:
        return [[adapter for adapter in stack if adapter.is_whole] for stack in stacks]

    def is_target(adapter: AdapterSlot, target: str) -> bool:
        return not adapter.is_whole and (target == ALL_LINEAR or is_named_by(target, *adapter.modules))

    names = [targets] if isinstance(targets, str) else list(targets)
    every = [adapter for stack in stacks for adapter in stack]
    unknown = [name for name in names if not any(is_target(adapter, name) for adapter in every)]
    if unknown or not names:
        known = dict.fromkeys(module.rpartition(".")[2] for adapter in every for module in adapter.modules)
        raise ValueError(f"LoRA targets must be {ALL_LINEAR} or some of {', '.join(known)}; got {unknown}")
    return [[adapter for adapter in stack if any(is_target(adapter, name) for name in names)] for stack in stacks]


def init_lora(
    model: _Model, rank: int, key: PRNGKeyArray, *, targets: str | Sequence[str] | None = None
) -> list[dict[str, Array]]:
    """Float32 adapters for `model.with_lora`, which add `b @ a` to matrices of the layers and start as no change.

    Routed experts, routers and latent expansions get none.

    Args:
        model: The model to adapt.
        rank: The inner size of `b @ a`.
        key: Draws each `a`.
        targets: Modules such as "q_proj", or "all-linear". As in PEFT, each gets an adapter of its own. By default
            every matrix gets one, and those that read the same input, such as q, k and v, share their `a`.
    """
    check_int(1, rank=rank)
    adapters: list[dict[str, Array]] = []
    for stack in targeted(model.config, targets):
        arrays = {}
        for adapter in stack:
            a_shape, b_shape = adapter.shapes(rank)
            key, subkey = jax.random.split(key)
            arrays[adapter.a] = jax.random.normal(subkey, a_shape, jnp.float32) / math.sqrt(adapter.columns)
            arrays[adapter.b] = jnp.zeros(b_shape, jnp.float32)
        adapters.append(arrays)
    return adapters


def scale_of(adapters: Adapters, alpha: float | None) -> float:
    """What `b @ a` is multiplied by."""
    if alpha is None:
        return 1.0
    check_range(0, open_low=True, alpha=alpha)
    ranks = {x.shape[1] for arrays in adapters for name, x in arrays.items() if name.endswith("_lora_a")}
    if len(ranks) != 1:
        raise ValueError(f"alpha needs adapters of one rank, got the ranks {sorted(ranks)}")
    return float(alpha) / ranks.pop()


def check_adapters(config: LLMConfig, adapters: Adapters) -> None:
    """Require a dictionary for each stack, with pairs of the names and shapes that `init_lora` gives, at any rank."""
    stacks = adapter_slots(config)
    if isinstance(adapters, Mapping) or len(adapters) != len(stacks):
        raise ValueError(f"adapters must be a list of {len(stacks)} dictionaries, as init_lora gives for this model")
    for stack, arrays in zip(stacks, adapters, strict=True):
        names = [name for adapter in stack for name in (adapter.a, adapter.b)]
        if unknown := [name for name in arrays if name not in names]:
            raise ValueError(f"the model has no place for the adapter {unknown[0]!r}; it takes {', '.join(names)}")
        for adapter in stack:
            _check_pair(adapter, arrays)


def _check_pair(adapter: AdapterSlot, arrays: Mapping[str, Array]) -> None:
    if (adapter.a in arrays) != (adapter.b in arrays):
        raise ValueError(f"the adapters must have both {adapter.a} and {adapter.b}, or neither")
    if adapter.a not in arrays:
        return
    a = arrays[adapter.a]
    b = arrays[adapter.b]
    if a.ndim != 3 or (a.shape, b.shape) != adapter.shapes(a.shape[1]):
        layers = len(adapter.layers)
        raise ValueError(
            f"{adapter.a} and {adapter.b} must have shapes [{layers}, rank, {adapter.columns}] and "
            f"[{layers}, {adapter.rows}, rank] for this model, got {a.shape} and {b.shape}"
        )
