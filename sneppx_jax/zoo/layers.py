"""The parts that a family builds its model from.

A part is a frozen description, with a `Slot` for each of its weights, and holds no arrays. A call gives it those in a
`Scope`. So one part serves a single layer, a stack of layers, or one device's share of either.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from sneppx_jax import quant
from sneppx_jax.lm.rope import Rope
from sneppx_jax.lm.window import SlidingWindow
from sneppx_jax.zoo.scope import Hidden, Mixed, Positions, Scope, Store
from sneppx_jax.zoo.slots import AdapterSlot, Slot, Split
from sneppx_kernels.pointwise.rules import swiglu


@dataclass(frozen=True)
class Linear:
    """`x @ matrix.T + bias`, plus the matrix's adapters if the model has any."""

    matrix: Slot
    bias: Slot | None = None

    @classmethod
    def create(
        cls,
        name: str,
        modules: dict[str, int],
        columns: int,
        split: Split | None = None,
        *,
        bias: bool = False,
        experts: int | None = None,
        min_bits: int = 4,
    ) -> Self:
        """`modules` has the outputs of each of the checkpoint's modules that this one joins."""
        weights = {f"{module}.weight": rows for module, rows in modules.items()}
        matrix = Slot(name, weights, columns, split, experts, min_bits)
        if not bias:
            return cls(matrix)
        biases = {f"{module}.bias": rows for module, rows in modules.items()}
        by_rows = split if split and split.axis == "rows" else None
        return cls(matrix, Slot(f"{name}_bias", biases, split=by_rows))

    def __call__(self, scope: Scope, x: Array) -> Array:
        y = scope.matmul(x, self.matrix.name)
        if self._adapters(scope):
            y += self._low_rank(scope, x, y.shape[-1])
        if self.matrix.split and self.matrix.split.axis == "columns":
            y = scope.sum_over_devices(y)
        if self.bias is not None:
            y += jnp.broadcast_to(scope.floats(self.bias.name).astype(y.dtype), y.shape)
        # A gradient keeps the sum, and not each of its terms. In any other shape than theirs, XLA would add them twice.
        return checkpoint_name(lax.collapse(y, 0, -1), self.matrix.name).reshape(y.shape)

    def gated(self, scope: Scope, x: Array) -> Array:
        """`silu(gate) * up` of the halves of the outputs. The product does that itself if nothing is added to it."""
        if self._adapters(scope) or self.bias is not None:
            return swiglu(self(scope, x), backend=scope.backend)
        return scope.matmul(x, self.matrix.name, gated=True)

    def _adapters(self, scope: Scope) -> list[AdapterSlot]:
        return [adapter for adapter in self.matrix.adapters if adapter.a in scope.arrays]

    def _low_rank(self, scope: Scope, x: Array, outputs: int) -> Array:
        """What the adapters add. They are joined into one, whose `b` has zeros where an adapter does not reach."""
        adapters = self._adapters(scope)
        a = jnp.concatenate([scope.floats(adapter.a) for adapter in adapters])
        blocks = []
        for adapter in adapters:
            block = scope.floats(adapter.b)
            above = self.matrix.rows_on_this_device(adapter.first_row, scope.mesh_axis)
            blocks.append(jnp.pad(block, [(above, outputs - above - len(block)), (0, 0)]))
        b = scope.tuning.lora_scale * jnp.concatenate(blocks, axis=1)
        with jax.named_scope(f"{self.matrix.name}_lora"):
            reduced = quant.matmul(scope.dropout(x, self.matrix.name), a, backend=scope.backend)
            return quant.matmul(reduced, b, backend=scope.backend)


class Mixer(Protocol):
    """The part of a layer that looks across tokens, and so has a cache."""

    @property
    def rope(self) -> Rope | None: ...

    @property
    def sliding(self) -> SlidingWindow | None:
        """The window, if the layer sees only that."""

    @property
    def max_rewind(self) -> int | None:
        """How many of the latest tokens the cache can forget. None means all."""

    def init_cache(self, layers: int, batch: int, capacity: int, dtype: DTypeLike, mesh_axis: str | None) -> Store: ...

    def cache_specs(self, batch_axes: tuple[str, ...] | None, mesh_axis: str) -> PyTree:
        """How the cache is divided among devices."""

    def __call__(self, scope: Scope, x: Hidden, positions: Positions, cache: Store) -> Mixed: ...


class TokenWise(Protocol):
    """A part that works token by token, such as a norm or a feed-forward network."""

    def __call__(self, scope: Scope, x: Hidden) -> Hidden: ...


class Epilogue(Protocol):
    """What a layer does after its feed-forward network."""

    def __call__(self, scope: Scope, x: Hidden, positions: Positions) -> Hidden: ...


@dataclass(frozen=True)
class Layer:
    """Attention and then a feed-forward network. Each is residual, and may have a norm before it and one after it."""

    attention_norm: TokenWise | None
    attention: Mixer
    mlp_norm: TokenWise | None
    mlp: TokenWise
    attention_output_norm: TokenWise | None = None
    mlp_output_norm: TokenWise | None = None
    epilogue: Epilogue | None = None

    def __call__(self, scope: Scope, x: Hidden, positions: Positions, cache: Store) -> Mixed:
        def normed(norm: TokenWise | None, x: Hidden) -> Hidden:
            return x if norm is None else norm(scope, x)

        mixed = self.attention(scope, normed(self.attention_norm, x), positions, cache)
        x += normed(self.attention_output_norm, mixed.x)
        x += normed(self.mlp_output_norm, self.mlp(scope, normed(self.mlp_norm, x)))
        if self.epilogue is not None:
            x = self.epilogue(scope, x, positions)
        return mixed._replace(x=x)
