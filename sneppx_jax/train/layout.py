"""Where runs lie on the devices: one run over a mesh, or many side by side. No model or loss knows which."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import Array, PyTree

from sneppx_jax._core.checks import check_choice

Sharding = Literal["data", "full"]
PerRun = Callable[..., tuple[PyTree, PyTree]]
"""`(what all runs share, *one run's own) -> (its state, its results)`"""


def shardings(tree: PyTree, mesh: Mesh, sharding: Sharding) -> PyTree:
    """Where each array of a training state goes: whole on every device for "data", and divided for "full".

    An array is divided along its longest axis that the devices divide evenly. Counters and keys stay whole.

    Args:
        tree: A `TrainState`, or any other pytree of arrays.
        mesh: The devices.
        sharding: "data" or "full".
    """
    check_choice(("data", "full"), sharding=sharding)

    def place(x: Array) -> NamedSharding:
        divisible = [(size, axis) for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        if sharding == "data" or not divisible or x.size <= 2:
            return NamedSharding(mesh, jax.P())
        _, longest_axis = max(divisible)
        return NamedSharding(mesh, _along(longest_axis, mesh.axis_names))

    return jax.tree.map(place, tree)


def _along(axis: int, mesh_axes: str | tuple[str, ...]) -> jax.P:
    return jax.P(*[None] * axis, mesh_axes)


def _put(x: Array, sharding: NamedSharding) -> Array:
    spans_hosts = isinstance(x, jax.Array) and not x.is_fully_addressable
    if sharding.is_fully_addressable or spans_hosts or is_key(x):
        return jax.device_put(x, sharding, may_alias=True)
    whole = np.asarray(x)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


@dataclass(frozen=True)
class OneRun:
    """One run, with its batch divided over a mesh, which may be a single device."""

    mesh: Mesh
    sharding: Sharding = "data"
    whole_batches: bool = False  # Every process has all the rows of a batch, and not only its own.
    width = 1

    @classmethod
    def create(cls, sharding: Sharding | None, *, whole_batches: bool = False) -> "OneRun":
        """Without `sharding`, one process takes one device, and many are data parallel."""
        devices = jax.devices() if sharding or jax.process_count() > 1 else jax.devices()[:1]
        return cls(Mesh(np.array(devices), ("data",), (AxisType.Auto,)), sharding or "data", whole_batches)

    @property
    def single(self) -> "OneRun":
        return self

    def shardings(self, tree: PyTree) -> PyTree:
        return shardings(tree, self.mesh, self.sharding)

    def place(self, tree: PyTree) -> PyTree:
        """Place arrays that every process has whole, or that are in place already."""
        return jax.tree.map(_put, tree, self.shardings(tree))

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        (tree,) = trees
        return tree

    def stack_shapes(self, shapes: PyTree) -> PyTree:
        return shapes

    def stack_batches(self, batches: Sequence[PyTree], axis: int) -> PyTree:
        """The global batch from this process's rows, which lie along `axis`."""
        (batch,) = batches
        if self.mesh.size == 1:
            return batch
        by_rows = NamedSharding(self.mesh, _along(axis, "data"))
        if not self.whole_batches:
            return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, by_rows), batch)

        def place(x: Array) -> Array:
            """What does not divide, such as a scalar or a short last batch, is whole on every device."""
            divides = np.ndim(x) > axis and x.shape[axis] % self.mesh.size == 0
            return _put(x, by_rows if divides else NamedSharding(self.mesh, jax.P()))

        return jax.tree.map(place, batch)

    def unstack(self, state: PyTree, count: int) -> list[PyTree]:
        return [state]

    def constrain(self, state: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(state, self.shardings(state))

    def map(self, function: PerRun, shared: PyTree, *own: PyTree) -> tuple[PyTree, PyTree]:
        """The results get a leading axis of runs."""
        state, results = function(shared, *own)
        everywhere = NamedSharding(self.mesh, jax.P())
        return state, jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x[None], everywhere), results)


@dataclass(frozen=True)
class StackedRuns:
    """`width` runs under one `vmap`, in equal shares on the devices, which never talk to each other."""

    mesh: Mesh
    width: int

    @classmethod
    def create(cls, runs: int, max_devices: int) -> "StackedRuns":
        """Room for at least this many, on no more devices than shorten the time."""
        runs_a_device = math.ceil(runs / max_devices)
        devices = jax.local_devices()[: math.ceil(runs / runs_a_device)]
        return cls(Mesh(np.array(devices), ("runs",), (AxisType.Auto,)), runs_a_device * len(devices))

    @property
    def single(self) -> OneRun:
        """Where each run's state is made or restored."""
        return OneRun.create(None)

    def place(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, NamedSharding(self.mesh, jax.P()), may_alias=True)

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        """Spare places repeat the last run."""
        spares = [trees[-1]] * (self.width - len(trees))
        stacked = map_on_host(lambda *arrays: np.stack(arrays), *trees, *spares)
        return jax.device_put(stacked, NamedSharding(self.mesh, jax.P("runs")))

    def stack_shapes(self, shapes: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, jax.P("runs"))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.width, *x.shape), x.dtype, sharding=sharding), shapes)

    def stack_batches(self, batches: Sequence[PyTree], axis: int) -> PyTree:
        return self.stack(batches)

    def unstack(self, state: PyTree, count: int) -> list[PyTree]:
        """Each run's own copy, in the host's memory."""
        state = map_on_host(np.asarray, state)

        def copy_of(run: int) -> PyTree:
            return map_on_host(lambda x: np.array(x[run]), state)

        return [copy_of(run) for run in range(count)]

    def constrain(self, state: PyTree) -> PyTree:
        return state

    def map(self, function: PerRun, shared: PyTree, *own: PyTree) -> tuple[PyTree, PyTree]:
        def on_device(shared: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
            if self.width > self.mesh.size:
                return jax.vmap(functools.partial(function, shared))(*own)
            only_run = jax.tree.map(lambda x: x[0], own)  # Even over one run, `vmap` slows the step.
            return jax.tree.map(lambda x: x[None], function(shared, *only_run))

        if self.mesh.size == 1:
            return on_device(shared, own)
        runs = jax.P("runs")
        spread = jax.shard_map(on_device, mesh=self.mesh, in_specs=(jax.P(), runs), out_specs=runs, check_vma=False)
        return spread(shared, own)


Layout = OneRun | StackedRuns


def is_key(x: object) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def to_numpy(x: Array) -> np.ndarray:
    """An array's data, or a PRNG key's."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def map_on_host(function: Callable[..., np.ndarray], *trees: PyTree) -> PyTree:
    """Map a NumPy function over arrays that may be PRNG keys. Unlike JAX's own functions, it compiles nothing."""

    def apply(*arrays: Array) -> Array | np.ndarray:
        if not is_key(arrays[0]):
            return function(*arrays)
        data = function(*map(to_numpy, arrays))
        return jax.random.wrap_key_data(jax.device_put(data), impl=jax.random.key_impl(arrays[0]))

    return jax.tree.map(apply, *trees)
