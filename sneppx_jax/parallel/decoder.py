"""Tensor parallelism: each device runs a narrower decoder, and two all-reduces in each layer add up their outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from sneppx_jax._sharding import Place
from sneppx_jax.parallel import cuts
from sneppx_jax.quant.weights import Precision
from sneppx_jax.zoo import Cache, Decoder, LLMConfig
from sneppx_jax.zoo.layer import Layer
from sneppx_kernels.runtime.dispatch import BackendName

Arrays = list[dict[str, Any]]


def _parameters(arrays: Arrays) -> nnx.List:
    def wrap(name: str, x: Any) -> nnx.Param:
        return nnx.LoRAParam(x) if "_lora_" in name else nnx.Param(x)

    return nnx.List([nnx.Dict({name: wrap(name, x) for name, x in group.items()}) for group in arrays])


class _LayerShare(Layer):
    axis: str

    def array(self, name: str) -> Array:
        """A bias that is added before an all-reduce counts on one device only."""
        x = super().array(name)
        return jnp.where(lax.axis_index(self.axis) == 0, x, 0) if name.removesuffix("_bias") in cuts.BY_COLUMNS else x

    def linear(self, name: str, x: Array, sizes: Array | None = None) -> Array:
        y = super().linear(name, x, sizes)
        return lax.psum(y, self.axis) if name in cuts.BY_COLUMNS and sizes is None else y

    def _experts(self, x: Array) -> Array:
        return lax.psum(super()._experts(x), self.axis)


class _Share(Decoder):
    """One device's part of a model, inside `shard_map`."""

    def __init__(self, config: LLMConfig, arrays: Arrays, place: Place) -> None:
        self.config, self.weights = cuts.config_of_share(config, place.devices), _parameters(arrays)
        self.axis, self.vocab_size = place.axis, config.vocab_size

    def _layer(self, weights: dict[str, Any], number: Array | None, backend: BackendName | None) -> Layer:
        layer = _LayerShare(self.config, weights, number, backend)
        layer.axis = self.axis
        return layer

    def _embed(self, tokens: Array) -> Array:
        tokens = tokens.astype(jnp.int32)
        owner, row = jnp.divmod(tokens, self.config.vocab_size)
        rows = lax.psum(jnp.where((owner == lax.axis_index(self.axis))[..., None], super()._embed(row), 0), self.axis)
        return jnp.where(((tokens >= 0) & (tokens < self.vocab_size))[..., None], rows, jnp.nan)

    def logits(self, x: Array, backend: BackendName | None = None) -> Array:
        every = lax.all_gather(super().logits(x, backend), self.axis, axis=x.ndim - 1, tiled=True, to="invarying")
        return every[..., : self.vocab_size]


class ShardedDecoder(Decoder):
    """A zoo model after `shard`. Its leaves hold the devices' shares in turn; `arrays()` restores their order."""

    def __init__(self, model: Decoder, arrays: Arrays, place: Place) -> None:
        self.config, self.source, self.generation_json = model.config, model.source, model.generation_json
        self.weights = _parameters(arrays)
        self.place = place

    @classmethod
    def divide(cls, model: Decoder, place: Place) -> Self:
        return cls(model, _dealt(model.config, model.arrays(), place), place)

    def gathered(self) -> Decoder:
        arrays = self.arrays()
        model = Decoder(self.config, make=lambda *_: None, source=self.source)
        model.weights = _parameters(arrays)
        model.generation_json = self.generation_json
        return model

    def arrays(self) -> Arrays:
        """The weights as the whole model has them, copied to the host."""
        devices = self.place.devices
        return [
            {name: plan[name].join(x, devices) if name in plan else jax.device_get(x) for name, x in group.items()}
            for group, plan in zip(super().arrays(), cuts.cuts(self.config, devices), strict=True)
        ]

    def _with_adapters(self, adapters: Sequence[dict[str, Array]]) -> Self:
        """The adapters are those of the whole model, so they serve on any mesh."""
        return super()._with_adapters(_dealt(self.config, [{}, *adapters], self.place)[1:])

    @functools.partial(jax.jit, static_argnames="precision")
    def quantized(self, precision: Precision) -> Self:
        for plan in cuts.cuts(self.config, self.place.devices):
            for cut in plan.values():
                cut.in_blocks()
        arrays = self._run(lambda share: share.quantized(precision).arrays(), (), (), self._specs())
        return type(self)(self, arrays, self.place)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """Each device has the keys and values of its own heads."""
        return self._empty_cache(batch, capacity, None if dtype is None else jnp.dtype(dtype))

    @functools.partial(jax.jit, static_argnums=(1, 2, 3))
    def _empty_cache(self, batch: int, capacity: int, dtype: Any) -> Cache:
        jax.eval_shape(lambda: Decoder.init_cache(self, batch, capacity, dtype))  # For its checks.
        axes = self.place.batch_axes(batch)
        rows = batch // self.place.size(axes)
        return self._run(lambda share: share.init_cache(rows, capacity, dtype), (), (), self._cache_specs(axes))

    @functools.partial(jax.jit, static_argnames="backend")
    def hidden(self, tokens: Array, backend: BackendName | None = None) -> Array:
        rows = jax.P(self.place.batch_axes(len(tokens), tokens))
        return self._run(lambda share, tokens: share.hidden(tokens, backend), (tokens,), (rows,), rows)

    @functools.partial(jax.jit, static_argnames="backend")
    def cached_hidden(
        self, tokens: Array, cache: Cache, counts: Array, backend: BackendName | None
    ) -> tuple[Array, Cache]:
        axes = self.place.batch_axes(len(tokens), tokens)
        specs = jax.P(axes), self._cache_specs(axes), jax.P(axes)
        extend = functools.partial(_Share.cached_hidden, backend=backend)
        return self._run(extend, (tokens, cache, counts), specs, specs[:2])

    @functools.partial(jax.jit, static_argnames="backend")
    def logits(self, x: Array, backend: BackendName | None = None) -> Array:
        rows = jax.P(self.place.batch_axes(len(x), x) if x.ndim > 1 else None)
        return self._run(lambda share, x: share.logits(x, backend), (x,), (rows,), rows)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], specs: tuple[Any, ...], out_specs: Any) -> Any:
        def on_share(arrays: Arrays, *args: Any) -> Any:
            return function(_Share(self.config, arrays, self.place), *args)

        return self.place.run(on_share, (super().arrays(), *args), (self._specs(), *specs), out_specs)

    def _specs(self) -> Arrays:
        return [
            {name: self.place.along(plan[name].dimension if name in plan else None) for name in group}
            for group, plan in zip(self.weights, cuts.cuts(self.config, self.place.devices), strict=True)
        ]

    def _cache_specs(self, batch_axes: Any) -> Any:
        """All heads of latent attention read one vector, so every device keeps it."""
        entries: Any = jax.P(batch_axes, None, None, None if self.config.latent else self.place.axis)
        return Cache(jax.P(batch_axes), entries)  # type: ignore[arg-type]


def _dealt(config: LLMConfig, arrays: Arrays, place: Place) -> Arrays:
    def put(x: Any, cut: cuts.Cut | None) -> Any:
        if cut is None:
            return place.put(x, jax.P())
        return place.put(cut.deal(x, place.devices), place.along(cut.dimension))

    plans = cuts.cuts(config, place.devices)
    return [
        {name: put(x, plan.get(name)) for name, x in group.items()} for group, plan in zip(arrays, plans, strict=True)
    ]
