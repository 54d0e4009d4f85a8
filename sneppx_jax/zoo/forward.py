"""Run an architecture with its arrays: over whole sequences, or after a cache."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from sneppx_jax import ops
from sneppx_jax._core.trees import nbytes
from sneppx_jax.lm import KVCache
from sneppx_jax.lm.cache import Heads
from sneppx_jax.lm.protocol import Counts, Tokens
from sneppx_jax.quant.weights import QuantizedWeights, Weights
from sneppx_jax.zoo import checkpointing
from sneppx_jax.zoo.architecture import Architecture, Arrays, Pattern, Stack, Stores
from sneppx_jax.zoo.cache import Cache
from sneppx_jax.zoo.inputs import Inputs
from sneppx_jax.zoo.ordered_backward import call_in_order
from sneppx_jax.zoo.scope import Hidden, Loan, Mixed, Positions, Scope, Store, Tuning
from sneppx_jax.zoo.slots import Slot
from sneppx_kernels.runtime.dispatch import BackendName, is_on_cpu

LONG_CHUNK = 128
"""From this many tokens, the last layer stands outside the scan. For a prompt it then computes just keys and values."""

UNROLLED_BYTES = 4 << 20
"""A scan copies each layer's activations into a stack and out again. From this size, a CPU's training unrolls it."""

LARGE_BYTES = 32 << 20
"""Below this size, an unrolled layer also keeps what is cheap to compute again, which is half as much again."""

HiddenStates = Float[Array, "batch layers+1 time width"]

Lent = list[tuple[Heads, Heads] | None]
"""For each of a pattern's stacks, the keys and values that it lends."""


class Forward(NamedTuple):
    """An architecture with its arrays: all of them or, inside `shard_map`, one device's shares."""

    architecture: Architecture
    arrays: Arrays
    dtype: DTypeLike  # Of the activations.
    backend: BackendName | None
    tuning: Tuning
    mesh_axis: str | None = None

    def embed(self, tokens: Tokens) -> Hidden:
        x = self.architecture.embedding.embed(self._scope(self.arrays[0]), tokens).astype(self.dtype)
        scale = self.architecture.embedding_scale
        return x if scale is None else x * scale

    def hidden(self, inputs: Inputs, for_training: bool = False) -> Hidden:
        """The last layer's output."""
        x, _ = self._run_layers(inputs, with_inputs=False, for_training=for_training)
        return x

    def hidden_states(self, inputs: Inputs) -> HiddenStates:
        """Each layer's input, and then the last one's output after the final norm."""
        x, layer_inputs = self._run_layers(inputs, with_inputs=True)
        last = self.architecture.norm(self._scope(self.arrays[0]), x)
        return jnp.concatenate([*layer_inputs, last[None]]).swapaxes(0, 1)

    def cached_hidden(self, tokens: Tokens, cache: Cache, counts: Counts) -> tuple[Hidden, Cache]:
        """Like `hidden` after the cached tokens. Layers are picked by index, since `scan` would copy their weights."""
        time = tokens.shape[1]
        x, positions = self._start(Inputs(tokens), cache.lengths[:, None] + jnp.arange(time)[None], counts)
        if self.architecture.max_rewind is not None:  # A window or a recurrent state is never full by itself.
            x = jnp.where((cache.lengths + counts <= cache.capacity)[:, None, None], x, jnp.nan)

        def run_pattern(
            pattern: Pattern, arrays: Arrays, positions: Positions, carry: tuple[Hidden, Stores], repeat: Array
        ) -> tuple[tuple[Hidden, Stores], Lent]:
            x, stores = carry
            results = []
            for stack, own_arrays, store in zip(pattern.stacks, arrays, stores, strict=True):
                results.append(stack.layer(self._layer_scope(stack, own_arrays, repeat), x, positions, store))
                x = results[-1].x
            return (x, tuple(result.cache for result in results)), [result.lent for result in results]

        extended: list[Store] = []
        for pattern, stacks in self._patterns():
            step = functools.partial(run_pattern, pattern, self.arrays[1:][stacks], positions)
            before = cache.stores[stacks]
            stores = tuple(_with_room(*pair, time, counts) for pair in zip(pattern.stacks, before, strict=True))
            ends_apart = stacks.stop == len(cache.stores) and time >= LONG_CHUNK
            scanned = pattern.repeats - ends_apart
            (x, stores), lent = lax.scan(step, (x, stores), jnp.arange(scanned, dtype=jnp.int32))
            if ends_apart:
                (x, stores), _ = step((x, stores), jnp.int32(scanned))
            positions = _with_loans(positions, pattern, lent, stores)
            extended += stores
        cache_after = cache._replace(stores=tuple(extended)).advanced(counts)
        trimmed = map(_trimmed, self.architecture.stacks, cache_after.stores, cache.stores)
        return x, cache_after._replace(stores=tuple(trimmed))

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        scope = self._scope(self.arrays[0])
        logits = self.architecture.head.logits(scope, self.architecture.norm(scope, x))
        softcap = self.architecture.logit_softcap
        return logits if softcap is None else softcap * jnp.tanh(logits / softcap)

    def loss(
        self, x: Hidden, targets: Int[Array, "batch time"], mask: Bool[Array, "batch time"] | None
    ) -> Float[Array, ""]:
        """The head and the cross entropy, for a model that is not divided among devices."""
        outside = self.arrays[0]
        normed = self.architecture.norm(self._scope(outside), x)
        head = outside[self.architecture.head.table.name]
        softcap = self.architecture.logit_softcap
        return ops.linear_cross_entropy(normed, head, targets, mask, softcap=softcap, backend=self.backend)

    def _run_layers(self, inputs: Inputs, with_inputs: bool, for_training: bool = False) -> tuple[Hidden, list[Array]]:
        """The last layer's output and, if asked, the inputs of each pattern's layers."""
        numbers = jnp.arange(inputs.given.shape[1])[None] if inputs.positions is None else inputs.positions
        x, positions = self._start(inputs, jnp.asarray(numbers), None)
        recomputes = self._recomputes_layers(x)
        policy = None if recomputes else checkpointing.is_costly
        unroll = for_training and not recomputes and is_on_cpu() and self._layer_bytes(x) >= UNROLLED_BYTES
        keeps_everything = unroll and self._has_room_for_everything(x)

        def run_layer(
            stack: Stack,
            whole: Mapping[str, Weights],
            positions: Positions,
            x: Hidden,
            own: Mapping[str, Weights],
            repeat: Array,
        ) -> Mixed:
            scope = self._layer_scope(stack, whole, repeat)._replace(sliced=own)
            if inputs.dropout_keys is not None:
                assert scope.number is not None
                keys = jax.vmap(jax.random.fold_in, (0, None))(inputs.dropout_keys, scope.number)
                scope = scope._replace(dropout_keys=keys)
            return stack.layer(scope, x, positions, None)

        def run_pattern(
            pattern: Pattern, arrays: Arrays, positions: Positions, x: Hidden, step: tuple[Arrays, Array]
        ) -> tuple[Hidden, tuple[Array | None, Lent]]:
            sliced, repeat = step
            # A scan keeps XLA from reusing the first computation, except between the layers of one step.
            checkpoint = functools.partial(jax.checkpoint, policy=policy, prevent_cse=len(pattern.stacks) > 1)
            seen = []
            lent = []
            for stack, whole, own in zip(pattern.stacks, arrays, sliced, strict=True):
                seen.append(x)
                layer: Callable[..., Mixed]
                layer = functools.partial(run_layer, stack, _without_gradients(whole, own), positions)
                if not keeps_everything:
                    layer = functools.partial(call_in_order, checkpoint(layer)) if unroll else checkpoint(layer)
                x, _, own_lent = layer(x, own, repeat)
                lent.append(own_lent)
            return x, (jnp.stack(seen) if with_inputs else None, lent)

        layer_inputs = []
        for pattern, stacks in self._patterns():
            arrays = self.arrays[1:][stacks]
            sliced = list(map(_to_slice, arrays, self.architecture.slots[1:][stacks]))
            steps = sliced, jnp.arange(pattern.repeats, dtype=jnp.int32)
            step = functools.partial(run_pattern, pattern, arrays, positions)
            x, outputs = lax.scan(step, x, steps, unroll=unroll)
            seen, lent = outputs
            positions = _with_loans(positions, pattern, lent, (None,) * len(lent))
            if seen is not None:
                layer_inputs.append(seen.reshape(-1, *x.shape))
        return x, layer_inputs

    def _start(
        self, inputs: Inputs, numbers: Int[Array, "#batch time"], counts: Counts | None
    ) -> tuple[Hidden, Positions]:
        """The first layer's input, for tokens at the positions `numbers`. Only beside a cache are there `counts`."""
        architecture = self.architecture
        scope = self._scope(self.arrays[0])
        x = jnp.asarray(inputs.embeddings, self.dtype) if inputs.tokens is None else self.embed(inputs.tokens)
        if architecture.position_embedding is not None:
            if counts is not None:  # Padding may lie beyond the context.
                numbers = jnp.minimum(numbers, architecture.position_embedding.size - 1)
            x += architecture.position_embedding.embed(scope, numbers).astype(self.dtype)

        layer_inputs = None
        if architecture.layer_inputs is not None:
            if inputs.tokens is None:
                raise ValueError("a model with per-layer embeddings needs tokens, and cannot take embeddings")
            layer_inputs = architecture.layer_inputs(scope, inputs.tokens, x)

        ropes = dict.fromkeys(stack.layer.attention.rope for stack in architecture.stacks)
        rotations = {rope: rope.rotation(numbers, is_whole=counts is None) for rope in ropes if rope is not None}
        segment_ids = None if inputs.segment_ids is None else jnp.asarray(inputs.segment_ids)
        return x, Positions(rotations, counts, segment_ids, layer_inputs)

    def _recomputes_layers(self, x: Hidden) -> bool:
        if self.tuning.gradient_checkpointing is not None:
            return self.tuning.gradient_checkpointing
        return not checkpointing.activations_fit(self._activation_bytes(x), nbytes(self.arrays))

    def _has_room_for_everything(self, x: Hidden) -> bool:
        fits = checkpointing.activations_fit(2 * self._activation_bytes(x), nbytes(self.arrays))
        return fits and self._layer_bytes(x) < LARGE_BYTES

    def _layer_bytes(self, x: Hidden) -> int:
        return self._activation_bytes(x) // len(self.architecture.layers)

    def _activation_bytes(self, x: Hidden) -> int:
        batch, time, _ = x.shape
        return batch * time * self.architecture.activations_per_token * x.dtype.itemsize

    def _scope(self, arrays: Mapping[str, Weights]) -> Scope:
        return Scope(arrays, self.backend, self.mesh_axis, self.tuning)

    def _layer_scope(self, stack: Stack, arrays: Mapping[str, Weights], repeat: Array) -> Scope:
        return self._scope(arrays)._replace(layer=repeat, number=stack.numbers.start + stack.numbers.step * repeat)

    def _patterns(self) -> Iterator[tuple[Pattern, slice]]:
        """Each pattern, and which of the model's stacks are its own."""
        start = 0
        for pattern in self.architecture.patterns:
            stop = start + len(pattern.stacks)
            yield pattern, slice(start, stop)
            start = stop


def _with_room(stack: Stack, store: Store, time: int, counts: Counts) -> Store:
    window = stack.layer.attention.sliding
    return window.with_room(store, time, counts) if window and isinstance(store, KVCache) else store


def _trimmed(stack: Stack, store: Store, before: Store) -> Store:
    window = stack.layer.attention.sliding
    if window and isinstance(store, KVCache) and isinstance(before, KVCache):
        return window.trimmed(store, before.capacity)
    return store


def _with_loans(positions: Positions, pattern: Pattern, lent: Lent, stores: Stores) -> Positions:
    """Add what a scan's layers lend. A layer that lends is like no other, so it is the only one of its stack."""
    loans = dict(positions.loans)
    for stack, keys_and_values, store in zip(pattern.stacks, lent, stores, strict=True):
        if keys_and_values is not None:
            (k,), (v,) = keys_and_values
            loans[stack.layer.attention.sliding] = Loan(k, v, store if isinstance(store, KVCache) else None)
    return positions._replace(loans=loans)


def _to_slice(arrays: Mapping[str, Weights], slots: Mapping[str, Slot]) -> dict[str, Weights]:
    """A stack's arrays that are likely to train: its adapters, or without any its floats.

    `scan` hands each layer its own part of these, and stacks their gradients. The others are taken by an index, which
    gives the same gradient far more slowly.
    """
    adapters = {name: array for name, array in arrays.items() if name not in slots}
    return adapters or {name: array for name, array in arrays.items() if not isinstance(array, QuantizedWeights)}


def _without_gradients(arrays: Mapping[str, Weights], sliced: Mapping[str, Weights]) -> dict[str, Weights]:
    """A stack's arrays. Those that are `sliced` get their gradients there, and need no zeros added for each layer."""
    return {name: lax.stop_gradient(array) if name in sliced else array for name, array in arrays.items()}
