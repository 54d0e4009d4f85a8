"""Send each token to its chosen experts, and mix their outputs (Shazeer et al. 2017; Gale et al. 2023)."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sneppx_kernels.runtime.sharding import possible_shards

Tokens = Float[Array, "tokens width"]
Chosen = Int[Array, "tokens active"]
Weights = Float[Array, "tokens active"]
RunExperts = Callable[[Float[Array, "rows width"], Int[Array, " experts"]], Float[Array, "rows width"]]
"""Takes rows that are sorted by expert, and how many each expert has. Rows after the last expert's must give zeros."""


def top_k(scores: Float[Array, "*batch experts"], k: int) -> tuple[Array, Array]:
    """The best of the non-negative scores, and their experts."""
    experts = _best_experts(jax.lax.stop_gradient(scores), k)
    return jnp.vectorize(_take_each_once, signature="(experts),(k)->(k)")(scores, experts), experts


def _take_each_once(x: Array, indices: Array) -> Array:
    """`x[indices]`, whose gradient adds no two terms, and so repeats bit for bit on a GPU."""
    return x.at[indices].get(mode="promise_in_bounds", unique_indices=True)


def _best_experts(scores: Float[Array, "*batch experts"], k: int) -> Int[Array, "*batch k"]:
    if possible_shards(scores) == 1:
        return jax.lax.top_k(scores, k)[1]
    # XLA gathers the operand of its own top-k from all devices, so on a mesh this takes one maximum after another.
    remaining = scores
    ranking = []
    for _ in range(k):
        best = jax.lax.argmax(remaining, remaining.ndim - 1, jnp.int32)
        ranking.append(best)
        remaining = jnp.where(jax.nn.one_hot(best, scores.shape[-1], dtype=bool), -1, remaining)
    return jnp.stack(ranking, -1)


def queue_positions(experts: Int[Array, " items"], num_experts: int) -> tuple[Int[Array, " items"], Array]:
    """For each item, how many earlier ones chose the same expert; and for each expert, how many chose it."""
    chose = jax.nn.one_hot(experts, num_experts, dtype=jnp.int32)
    positions = (chose.cumsum(0) * chose).sum(1, dtype=jnp.int32) - 1
    return positions, chose.sum(0, dtype=jnp.int32)


def mix(run: RunExperts, num_experts: int, x: Tokens, chosen: Chosen, weights: Weights) -> Tokens:
    """Each token's weighted sum over its chosen experts. The choice `num_experts` stands for no expert."""
    chex.assert_equal_shape([chosen, weights])
    chex.assert_equal_shape_prefix([x, chosen], 1)
    mix_part = functools.partial(_mix_part, run, num_experts)
    parts = possible_shards(x)
    if parts == 1:
        return mix_part(x, chosen, weights)
    # Each part is sorted by itself, so tokens stay on the device that has them.
    operands = [array.reshape(parts, -1, array.shape[1]) for array in (x, chosen, weights)]
    return jax.vmap(mix_part)(*operands).reshape(x.shape)


def _mix_part(run: RunExperts, num_experts: int, x: Tokens, chosen: Chosen, weights: Weights) -> Tokens:
    # A counting sort gives each choice its row. Choices of no expert go last.
    positions, sizes = queue_positions(chosen.ravel(), num_experts + 1)
    starts = sizes.cumsum() - sizes
    rows = starts[chosen] + positions.reshape(chosen.shape)

    sorted_outputs = run(_copy_to_rows(x, rows), sizes[:num_experts])

    outputs = _take_each_once(sorted_outputs, rows)
    terms = [weights[:, i, None] * outputs[:, i] for i in range(chosen.shape[1])]
    return functools.reduce(jnp.add, terms)


@jax.custom_jvp
def _copy_to_rows(x: Tokens, rows: Chosen) -> Float[Array, "rows width"]:
    """Each token in each of its rows. Together, `rows` are a permutation."""
    token_of_choice = jax.lax.broadcasted_iota(rows.dtype, rows.shape, 0)
    token_of_row = jnp.zeros(rows.size, rows.dtype).at[rows].set(token_of_choice, unique_indices=True)
    return x.at[token_of_row].get(mode="promise_in_bounds")


@_copy_to_rows.defjvp
def _copy_to_rows_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The tangent is a scatter, so that the gradient is a gather, whose sums have a fixed order on a GPU."""
    x, rows = primals
    dx, _ = tangents
    copies = _copy_to_rows(x, rows)
    for_each_choice = jnp.broadcast_to(dx[:, None], (*rows.shape, dx.shape[1]))
    return copies, jnp.zeros_like(copies).at[rows].add(for_each_choice, mode="promise_in_bounds", unique_indices=True)
