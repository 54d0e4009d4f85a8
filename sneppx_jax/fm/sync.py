"""Syncing the nodes, on one device or as a collective over a mesh axis. Both give the same shared bank.

Args:
    controller: The memory to sync.
    axis_name: The mesh axis along which the nodes are divided.
    private: As for `sync_all_reduce`.
    privacy_epsilon: As for `sync_all_reduce`.
    key: As for `sync_all_reduce`.

>>> from sneppx_jax.fm import FMConfig
>>> controller = Controller.create(FMConfig(dim=2, capacity=4, rounds=4))
>>> controller = sync_all_reduce(controller)
>>> print(controller.budget.rounds_left, f"{controller.budget.epsilon_spent():.2f}")
3 0.47
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sneppx_jax._core.checks import check_choice, check_range
from sneppx_jax._core.eager import one_call
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax._settings.stages import check_private
from sneppx_jax.fm import merging
from sneppx_jax.fm.bank import MemoryBank
from sneppx_jax.fm.config import FMConfig
from sneppx_jax.fm.controller import Controller, Node
from sneppx_jax.fm.entropy import replicated_axes
from sneppx_jax.fm.privacy import UNITS, Budget, noise_for, noise_multiplier
from sneppx_kernels.runtime.dispatch import BackendName


class _Settings(NamedTuple):
    """How one sync runs. These are static arguments of its compiled program."""

    private: bool
    cost: int | None  # In `UNITS` of the budget. None means an even share.
    backend: BackendName | None


def sync_all_reduce(
    controller: Controller,
    nodes: Sequence[Node] | None = None,
    *,
    private: bool | None = None,
    privacy_epsilon: float | None = None,
    key: PRNGKeyArray | None = None,
    backend: BackendName | None = None,
) -> Controller:
    """Rebuild the shared bank from the nodes' own. Once the budget cannot pay for it, a private sync does nothing.

    Args:
        nodes: Use these, as in `controller.with_nodes`.
        private: By default as the config says, which is True unless it was turned off there.
        privacy_epsilon: Make this round, taken alone, private at this epsilon and charge the budget for it. By default
            a round takes an even share.
        key: Draw the noise from this. Whoever knows it can subtract the noise. By default the operating system draws.
    """
    if nodes is not None:
        controller = controller.with_nodes(nodes)
    settings = _check_settings(controller.config, private, privacy_epsilon, backend)
    sync = functools.partial(_sync, axis=None, settings=settings)
    return automatically_sharded(sync)(controller, key=key)


def sync_nccl(
    controller: Controller,
    axis_name: str,
    *,
    mesh: jax.sharding.Mesh | None = None,
    private: bool | None = None,
    privacy_epsilon: float | None = None,
    key: PRNGKeyArray | None = None,
    backend: BackendName | None = None,
) -> Controller:
    """`sync_all_reduce` with the nodes divided along a mesh axis. A private sync is one all-reduce of the sums.

    Args:
        mesh: The devices. Without it, call this inside a `jax.shard_map` that takes the controller with
            `partition_specs`.
    """
    settings = _check_settings(controller.config, private, privacy_epsilon, backend)
    if mesh is None:
        return _sync(controller, key, axis_name, settings)
    check_choice(mesh.axis_names, axis_name=axis_name)
    devices = mesh.shape[axis_name]
    if controller.config.num_nodes % devices:
        raise ValueError(f"num_nodes={controller.config.num_nodes} must be a multiple of the axis's {devices} devices")
    specs = partition_specs(controller, axis_name)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    return _sync_on_mesh(jax.device_put(controller, shardings), key, mesh, axis_name, settings)


def tick(controller: Controller, key: PRNGKeyArray | None = None, *, backend: BackendName | None = None) -> Controller:
    """Count a step, and sync as the config says after every `sync_every` of them."""
    controller = dataclasses.replace(controller, step=controller.step + 1)

    def synced() -> tuple[MemoryBank, Budget]:
        after = sync_all_reduce(controller, key=key, backend=backend)
        return after.shared, after.budget

    def unchanged() -> tuple[MemoryBank, Budget]:
        return controller.shared, controller.budget

    due = controller.step % controller.config.sync_every == 0
    shared, budget = jax.lax.cond(due, synced, unchanged)
    return dataclasses.replace(controller, shared=shared, budget=budget)


def partition_specs(controller: Controller, axis_name: str) -> Controller:
    """The nodes' banks divided along a mesh axis, and the rest on every device."""
    replicated = jax.tree.map(lambda _: jax.P(), controller)
    divided_banks = jax.tree.map(lambda _: jax.P(axis_name), controller.banks)
    return dataclasses.replace(replicated, banks=divided_banks)


def _check_settings(
    config: FMConfig, private: bool | None, privacy_epsilon: float | None, backend: BackendName | None
) -> _Settings:
    private = config.private if private is None else private
    check_private(private)
    if privacy_epsilon is None:
        return _Settings(private, None, backend)
    check_range(0, open_low=True, privacy_epsilon=privacy_epsilon)
    if not private:
        raise ValueError("privacy_epsilon was given, but private is False")

    # A round costs mu ** 2, and mu is the inverse of its noise multiplier.
    budget_multiplier = noise_multiplier(config.epsilon, config.delta)
    round_multiplier = noise_multiplier(privacy_epsilon, config.delta)
    cost = int((budget_multiplier / round_multiplier) ** 2 * UNITS)
    if privacy_epsilon > config.epsilon or cost < 1:
        raise ValueError(f"privacy_epsilon={privacy_epsilon} is no usable part of the budget, epsilon={config.epsilon}")
    return _Settings(True, cost, backend)


@functools.partial(jax.jit, static_argnames=("mesh", "axis", "settings"))
def _sync_on_mesh(
    controller: Controller, key: Array | None, mesh: jax.sharding.Mesh, axis: str, settings: _Settings
) -> Controller:
    specs = partition_specs(controller, axis)
    on_shard = functools.partial(_sync, axis=axis, settings=settings)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=(specs, jax.P()), out_specs=specs)(controller, key)


@one_call("axis", "settings")
def _sync(controller: Controller, key: Array | None, axis: str | None, settings: _Settings) -> Controller:
    config = controller.config
    banks = jax.lax.stop_gradient(controller.banks)
    devices = 1 if axis is None else jax.lax.axis_size(axis)
    num_banks = devices * len(banks.keys)
    if num_banks != config.num_nodes:
        raise ValueError(f"the controller must hold num_nodes={config.num_nodes} banks in all, got {num_banks}")

    if settings.private:
        sums = merging.anchor_sums(banks, controller.anchors, config, settings.backend)
        cost = controller.budget.cost if settings.cost is None else jnp.int32(settings.cost)
        shared, budget = _release(controller, sums, cost, key, axis)
    else:
        if axis is not None:
            banks = jax.lax.all_gather(banks, axis, tiled=True, to="invarying")
        shared = merging.merge(banks, config, settings.backend)
        budget = controller.budget._replace(exposed=jnp.bool(True))
    return dataclasses.replace(controller, shared=shared, budget=budget)


def _release(
    controller: Controller, sums: Array, cost: Array, key: Array | None, axis: str | None
) -> tuple[MemoryBank, Budget]:
    """The shared bank from the noisy sums and the charged budget, or both as they were if the budget cannot pay."""
    config = controller.config
    budget = controller.budget
    noise_std = budget.multiplier(cost) * merging.sensitivity(config)
    noise = noise_for(sums, noise_std, key, budget.used)
    if key is None:
        # Devices that hold copies of the sums must publish one draw, or the mean of theirs would have less noise.
        for replica_axis in replicated_axes(sums):
            noise = jax.lax.psum(_on_first_device(noise, replica_axis), replica_axis)
    # An all-reduce must add the noise only once.
    noisy = sums + noise if axis is None else jax.lax.psum(sums + _on_first_device(noise, axis), axis)

    shared = merging.from_sums(noisy, noise_std, controller.anchors, config)
    charged = budget._replace(used=budget.used + cost)
    can_pay = cost <= UNITS - budget.used
    return jax.tree.map(functools.partial(jnp.where, can_pay), (shared, charged), (controller.shared, budget))


def _on_first_device(x: Array, axis: str) -> Array:
    """`x` on the first device along a mesh axis, and zeros on the others."""
    return jnp.where(jax.lax.axis_index(axis) == 0, x, 0)
