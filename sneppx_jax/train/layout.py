"""Where runs lie on the devices: one run over a mesh, or many side by side. No model or loss knows which."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import PyTree

from sneppx_jax._checks import check_choice

Sharding = Literal["data", "full"]


def shardings(tree: PyTree, mesh: Mesh, sharding: Sharding) -> PyTree:
    """Where each array of a training state goes: whole on every device for "data", and divided for "full".

    An array is divided along its longest axis that the devices divide evenly. Counters and keys stay whole.
    """
    check_choice(("data", "full"), sharding=sharding)

    def place(x: Any) -> NamedSharding:
        even = [(size, axis) for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        if sharding == "data" or not even or x.size <= 2:
            return NamedSharding(mesh, jax.P())
        return NamedSharding(mesh, jax.P(*[None] * max(even)[1], mesh.axis_names))

    return jax.tree.map(place, tree)


@dataclass(frozen=True)
class Alone:
    """One run, with its batch divided over a mesh, which may be a single device."""

    mesh: Mesh
    sharding: Sharding = "data"
    width = 1

    @classmethod
    def create(cls, sharding: Sharding | None) -> "Alone":
        """Without `sharding`, one process takes one device, and many are data parallel."""
        devices = jax.devices() if sharding or jax.process_count() > 1 else jax.devices()[:1]
        return cls(Mesh(np.array(devices), ("data",), (AxisType.Auto,)), sharding or "data")

    @property
    def single(self) -> "Alone":
        return self

    def shardings(self, tree: PyTree) -> PyTree:
        return shardings(tree, self.mesh, self.sharding)

    def share(self, tree: PyTree) -> PyTree:
        """Place arrays that every process has whole, or that are in place already."""

        def put(x: Any, sharding: NamedSharding) -> jax.Array:
            if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
                return jax.device_put(x, sharding, may_alias=True)
            return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

        return jax.tree.map(put, tree, self.shardings(tree))

    def join(self, trees: Sequence[PyTree]) -> PyTree:
        return trees[0]

    def join_shapes(self, shapes: PyTree) -> PyTree:
        return shapes

    def join_batches(self, batches: Sequence[PyTree], axis: int) -> PyTree:
        """The global batch from this process's rows, which lie along `axis`."""
        if self.mesh.size == 1:
            return batches[0]
        sharding = NamedSharding(self.mesh, jax.P(*[None] * axis, "data"))
        return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), batches[0])

    def split(self, state: PyTree, count: int) -> list[PyTree]:
        return [state]

    def constrain(self, state: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(state, self.shardings(state))

    def map(self, function: Callable[..., tuple[PyTree, PyTree]], shared: PyTree, *own: PyTree) -> Any:
        """`function(shared, *own)` gives a state and results. The results get a leading axis of runs."""
        state, results = function(shared, *own)
        everywhere = NamedSharding(self.mesh, jax.P())
        return state, jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x[None], everywhere), results)


@dataclass(frozen=True)
class Stacked:
    """`width` runs under one `vmap`, in equal shares on the devices, which never talk to each other."""

    mesh: Mesh
    width: int

    @classmethod
    def create(cls, runs: int) -> "Stacked":
        """Room for at least this many, on no more devices than shorten the time."""
        each = -(-runs // jax.local_device_count())
        devices = jax.local_devices()[: -(-runs // each)]
        return cls(Mesh(np.array(devices), ("runs",), (AxisType.Auto,)), each * len(devices))

    @property
    def single(self) -> Alone:
        """Where each run's state is made or restored."""
        return Alone.create(None)

    def share(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, NamedSharding(self.mesh, jax.P()), may_alias=True)

    def join(self, trees: Sequence[PyTree]) -> PyTree:
        """Spare places repeat the last run."""
        padded = [*trees, *[trees[-1]] * (self.width - len(trees))]
        stacked = jax.tree.map(functools.partial(on_host, lambda *x: np.stack(x)), *padded)
        return jax.device_put(stacked, NamedSharding(self.mesh, jax.P("runs")))

    def join_shapes(self, shapes: PyTree) -> PyTree:
        sharding = NamedSharding(self.mesh, jax.P("runs"))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.width, *x.shape), x.dtype, sharding=sharding), shapes)

    def join_batches(self, batches: Sequence[PyTree], axis: int) -> PyTree:
        return self.join(batches)

    def split(self, state: PyTree, count: int) -> list[PyTree]:
        """Each run's own copy, in the host's memory."""
        state = jax.tree.map(functools.partial(on_host, np.asarray), state)
        return [jax.tree.map(functools.partial(on_host, lambda x, i=i: np.array(x[i])), state) for i in range(count)]

    def constrain(self, state: PyTree) -> PyTree:
        return state

    def map(self, function: Callable[..., tuple[PyTree, PyTree]], shared: PyTree, *own: PyTree) -> Any:
        def on_device(shared: PyTree, own: PyTree) -> Any:
            if self.width == self.mesh.size:  # Even over one run, `vmap` slows the step.
                return jax.tree.map(lambda x: x[None], function(shared, *jax.tree.map(lambda x: x[0], own)))
            return jax.vmap(functools.partial(function, shared))(*own)

        runs = jax.P("runs")
        spread = jax.shard_map(on_device, mesh=self.mesh, in_specs=(jax.P(), runs), out_specs=runs, check_vma=False)
        return spread(shared, own)


Layout = Alone | Stacked


def on_host(function: Callable[..., Any], *arrays: Any) -> Any:
    """A NumPy function of arrays that may be PRNG keys. Unlike JAX's own, it compiles nothing."""
    if isinstance(arrays[0], jax.Array) and jax.dtypes.issubdtype(arrays[0].dtype, jax.dtypes.prng_key):
        data = function(*(np.asarray(jax.random.key_data(key)) for key in arrays))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(arrays[0]))
    return function(*arrays)
