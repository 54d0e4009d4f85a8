"""Tensor parallelism: each device runs the model on its shares, and two all-reduces a layer add up the outputs.

Args:
    tokens: Token ids, as `[batch, time]`.
    cache: The KV cache, from `init_cache` or an earlier call.
    counts: How many of each row's tokens are not padding.
    x: The last layer's output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from sneppx_jax._core.sharding import Place
from sneppx_jax.lm.protocol import Counts, Tokens
from sneppx_jax.parallel.cuts import Cut, cuts_of
from sneppx_jax.quant.weights import Precision, Weights
from sneppx_jax.zoo import Cache, Decoder
from sneppx_jax.zoo.architecture import Architecture, Arrays
from sneppx_jax.zoo.base_decoder import BaseDecoder, as_parameters, leaves_of, with_leaves
from sneppx_jax.zoo.decoder import quantize_arrays
from sneppx_jax.zoo.forward import Forward
from sneppx_jax.zoo.scope import Hidden
from sneppx_kernels.runtime.dispatch import BackendName

Rows = TypeVar("Rows")
Result = TypeVar("Result")


class ShardedDecoder(BaseDecoder):
    """A zoo model after `shard`. Its leaves hold the devices' shares in turn; `arrays()` restores their order.

    Args:
        model: The whole model.
        arrays: Its weights, already divided.
        place: The mesh, and the axis along which the weights are divided.
    """

    def __init__(self, model: BaseDecoder, arrays: Arrays, place: Place) -> None:
        self.config = model.config
        _copy_settings(model, to=self)
        self.weights = as_parameters(model.config.architecture, arrays)
        self.place = place

    @classmethod
    def divide(cls, model: BaseDecoder, place: Place) -> Self:
        """Divide a model among the devices, as `shard` does.

        Args:
            model: The whole model.
            place: The mesh, and the axis along which the weights are divided.
        """
        return cls(model, _on_devices(model.config.architecture, model.arrays(), place), place)

    def gathered(self) -> Decoder:
        """The ordinary model, with its weights on the host."""
        model = Decoder(self.config, make=lambda name, slot: np.empty(0))  # `with_leaves` replaces these weights.
        _copy_settings(self, to=model)
        return with_leaves(model, self.arrays())

    def arrays(self) -> Arrays:
        """The weights as the whole model has them, copied to the host."""
        return [
            {name: cuts[name].to_whole(x) if name in cuts else jax.device_get(x) for name, x in group.items()}
            for group, cuts in zip(leaves_of(self), self._cuts(), strict=True)
        ]

    @functools.partial(jax.jit, static_argnames="precision")
    def quantized(self, precision: Precision) -> Self:
        """The model with integer weights, each share quantised on its own device.

        Args:
            precision: "int8" or "int4".
        """
        for cuts in self._cuts():
            for cut in cuts.values():
                cut.in_blocks()  # It raises if the quantised shares could not be put together again.

        def quantize(share: Forward) -> Arrays:
            return quantize_arrays(share.architecture, share.arrays, precision)

        return with_leaves(self, self._on_shares(quantize, (), (), self._specs()))

    @functools.partial(jax.jit, static_argnames="backend")
    def cached_hidden(
        self, tokens: Tokens, cache: Cache, counts: Counts, backend: BackendName | None
    ) -> tuple[Hidden, Cache]:
        """Like `hidden` after the cached tokens."""
        batch_axes = self.place.batch_axes(len(tokens), jnp.asarray(tokens))
        rows = jax.P(batch_axes)
        cache_specs = self._cache_specs(batch_axes)
        args = tokens, cache, counts
        return self._on_shares(Forward.cached_hidden, args, (rows, cache_specs, rows), (rows, cache_specs), backend)

    @functools.partial(jax.jit, static_argnames="backend")
    def logits(self, x: Float[Array, "*batch width"], backend: BackendName | None = None) -> Array:
        """The head, on the last layer's output."""
        rows = jax.P(self.place.batch_axes(len(x), x) if x.ndim > 1 else None)
        return self._on_shares(Forward.logits, (x,), (rows,), rows, backend)

    @functools.partial(jax.jit, static_argnums=(1, 3))
    def _on_rows(self, function: Callable[[Forward, Rows], Result], rows: Rows, backend: BackendName | None) -> Result:
        first = jax.tree.leaves(rows)[0]
        by_rows = jax.P(self.place.batch_axes(len(first), first))
        return self._on_shares(function, (rows,), (by_rows,), by_rows, backend)

    @functools.partial(jax.jit, static_argnums=(1, 2, 3))
    def _empty_cache(self, batch: int, capacity: int, dtype: np.dtype) -> Cache:
        """Each device has the keys and values of its own heads."""
        batch_axes = self.place.batch_axes(batch)
        own_rows = batch // self.place.size(batch_axes)

        def empty(share: Forward) -> Cache:
            return Cache.empty(self.config, own_rows, capacity, dtype, share.mesh_axis)

        return self._on_shares(empty, (), (), self._cache_specs(batch_axes))

    def _placed(self, arrays: Arrays) -> Arrays:
        return _on_devices(self.config.architecture, arrays, self.place)

    def _on_shares(
        self,
        function: Callable[..., Result],
        args: tuple[PyTree, ...],
        in_specs: tuple[PyTree, ...],
        out_specs: PyTree,
        backend: BackendName | None = None,
    ) -> Result:
        """Call `function(share, *args)` on every device, where `share` is the model with that device's arrays."""
        architecture = self.config.architecture
        dtype = self.compute_dtype

        def on_device(arrays: Arrays, *args: PyTree) -> Result:
            return function(Forward(architecture, arrays, dtype, backend, self.tuning, self.place.axis), *args)

        return self.place.run(on_device, (leaves_of(self), *args), (self._specs(), *in_specs), out_specs)

    def _cuts(self) -> list[dict[str, Cut]]:
        return [cuts_of(slots, self.place.devices) for slots in self.config.architecture.slots]

    def _specs(self) -> list[dict[str, jax.P]]:
        return [
            {name: self.place.along(cuts[name].axis if name in cuts else None) for name in group}
            for group, cuts in zip(self.weights, self._cuts(), strict=True)
        ]

    def _cache_specs(self, batch_axes: tuple[str, ...] | None) -> PyTree:
        rows: PyTree = jax.P(batch_axes)
        whole: PyTree = jax.P()
        mixers = [stack.layer.attention for stack in self.config.architecture.stacks]
        return Cache(rows, tuple(mixer.cache_specs(batch_axes, self.place.axis) for mixer in mixers), whole)


def _copy_settings(model: BaseDecoder, *, to: BaseDecoder) -> None:
    """All that a model holds beside its config and weights."""
    to.source = model.source
    to.tuning = model.tuning
    to.deterministic = model.deterministic
    to.chosen_compute_dtype = model.chosen_compute_dtype
    to.generation_json = model.generation_json


def _on_devices(architecture: Architecture, arrays: Arrays, place: Place) -> Arrays:
    def put(whole: Weights, cut: Cut | None) -> Weights:
        if cut is None:
            return place.put(whole, jax.P())
        return place.put(cut.to_shares(whole), place.along(cut.axis))

    placed = []
    for group, slots in zip(arrays, architecture.slots, strict=True):
        cuts = cuts_of(slots, place.devices)
        placed.append({name: put(whole, cuts.get(name)) for name, whole in group.items()})
    return placed
