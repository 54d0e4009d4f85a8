"""The gated delta rule."""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, Float

from sneppx_jax._core.checks import check_array, check_same_dtype
from sneppx_jax._core.eager import one_call
from sneppx_kernels.delta_rule import rules
from sneppx_kernels.runtime.dispatch import BackendName


@one_call("backend")
def gated_delta_rule(
    q: Float[Array, "batch time key_heads key_dim"],
    k: Float[Array, "batch time key_heads key_dim"],
    v: Float[Array, "batch time heads value_dim"],
    decay: Float[Array, "batch time heads"],
    beta: Float[Array, "batch time heads"],
    state: Float[Array, "batch heads key_dim value_dim"] | None = None,
    *,
    backend: BackendName | None = None,
) -> tuple[Float[Array, "batch time heads value_dim"], Float[Array, "batch heads key_dim value_dim"]]:
    """The outputs and the last state of Gated DeltaNet's recurrence (Yang et al. 2025). For each head and token:

        S = exp(decay) * S
        S += outer(k, beta * (v - k @ S))
        output = q @ S / sqrt(key_dim)

    The state S starts from `state` or zero, and is at least float32; the outputs have the dtype of `v`. Head `h` reads
    key head `h // (heads // key_heads)`. These are the conventions of Transformers' `torch_chunk_gated_delta_rule`.

    Args:
        q: The queries, which read the state.
        k: Keys of length 1, with `beta` in [0, 2], keep the state bounded. They are not normalised here.
        v: The values to store.
        decay: A logarithm, so at most 0. -inf clears the state, as at the start of a packed document.
        beta: How far the value under the key moves to `v`. With `decay` and `beta` 0, a token changes nothing.
        state: The state after the earlier tokens, as an earlier call returned it.

    >>> k, v = jnp.ones((1, 2, 1, 1)), jnp.array([4.0, 8.0]).reshape(1, 2, 1, 1)
    >>> outputs, _ = gated_delta_rule(k, k, v, jnp.zeros((1, 2, 1)), jnp.full((1, 2, 1), 0.5))
    >>> outputs.ravel().tolist()
    [2.0, 5.0]
    """
    batch, time, key_heads, key_dim = check_array("q", q, "batch time key_heads key_dim", jnp.floating)
    tokens = {"batch": batch, "time": time}
    check_array("k", k, "batch time key_heads key_dim", jnp.floating, **tokens, key_heads=key_heads, key_dim=key_dim)
    _, _, heads, value_dim = check_array("v", v, "batch time heads value_dim", jnp.floating, **tokens)
    check_same_dtype(q=q, k=k, v=v)
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"the {key_heads} heads of q and k must divide the {heads} heads of v")
    check_array("decay", decay, "batch time heads", jnp.floating, **tokens, heads=heads)
    check_array("beta", beta, "batch time heads", jnp.floating, **tokens, heads=heads)

    wide = jnp.promote_types(v.dtype, jnp.float32)
    if state is None:
        state = jnp.zeros((1, heads, key_dim, value_dim), wide)  # The batch shares it.
    else:
        sizes = {"batch": batch, "heads": heads, "key_dim": key_dim, "value_dim": value_dim}
        check_array("state", state, "batch heads key_dim value_dim", jnp.floating, **sizes)

    def for_each_head(x: Array) -> Array:
        return jnp.repeat(x.astype(wide), heads // key_heads, axis=2)

    queries = for_each_head(q) * max(key_dim, 1) ** -0.5
    others = (x.astype(wide) for x in (v, decay, beta, state))
    outputs, state = rules.gated_delta_rule(queries, for_each_head(k), *others, backend=backend)
    return outputs.astype(v.dtype), state
