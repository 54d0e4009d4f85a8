"""Hashed n-gram embeddings: each token also gets a vector for the few tokens that end with it."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from sneppx_jax._core.history import History, SegmentIds
from sneppx_jax._core.module import Module
from sneppx_jax._settings.stages import NgramOptions
from sneppx_jax.lm.protocol import Counts, Tokens
from sneppx_kernels.scatter.rows import take_rows


class NgramEmbedding(Module):
    """Each order fills its share of the width from a table of its own (Svenstrup et al. 2017; Huang et al. 2025)."""

    def __init__(self, width: int, options: NgramOptions, std: float, *, rngs: nnx.Rngs) -> None:
        self.width = width
        self.options = options
        shape = len(options.orders) * options.rows, math.ceil(width / len(options.orders))
        self.tables = nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))  # One below the other.

    def init_state(self, batch: int) -> History:
        return History.empty(batch, max(self.options.orders) - 1, (), jnp.uint32)

    def __call__(
        self,
        tokens: Tokens,
        history: History,
        *,
        segment_ids: SegmentIds | None = None,
        counts: Counts | None = None,
    ) -> tuple[Float[Array, "batch time width"], History]:
        """The embeddings, and the history after the first `counts` tokens of each row."""
        symbols = tokens.astype(jnp.uint32) + 1  # 0 stands for what lies before a document.
        earlier, history = history.look_back(symbols, segment_ids, counts)
        rows = take_rows(self.tables[...], self._rows_of([symbols, *earlier]))
        batch, time, orders, share = rows.shape
        return rows.reshape(batch, time, orders * share)[..., : self.width], history

    def _rows_of(self, symbols: list[UInt32[Array, "batch time"]]) -> Int[Array, "batch time orders"]:
        """`symbols` go back in time from each token. Stored models depend on this very hash."""
        hashes = [_scramble(symbols[0])]
        for symbol in symbols[1:]:
            hashes.append(_scramble(hashes[-1] + symbol))
        size = self.options.rows
        rows = [number * size + hashes[order - 1] % size for number, order in enumerate(self.options.orders)]
        return jnp.stack(rows, axis=-1).astype(jnp.int32)


def _scramble(x: UInt32[Array, "*batch"]) -> UInt32[Array, "*batch"]:
    """Fibonacci hashing, with the well-mixed high bits folded into the low ones."""
    x *= jnp.uint32(0x9E3779B1)
    return x ^ (x >> 15)
