"""The builder's matrix products and transformer operations.

Args:
    backend: `ComputeBackend.NPU` sends the node's products to the photonic emulator.
    epsilon: Added inside the square root.
    query: The queries, as `[batch, time, heads, dim]`.
    scale: Multiplies the scores. None means `dim ** -0.5`.
    window_size: How many keys a query sees, its own included. 0 means all.
    position_offset: The position of the first token: a number, or an integer value with one number or one for each
        example.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import ops, quant
from sneppx_jax._core.checks import check_array, check_broadcast, check_int
from sneppx_jax.graph.declarations import Declarations
from sneppx_jax.graph.emitter import error_context
from sneppx_jax.graph.ir import BITS, ComputeBackend, Value


def quantized_matmul(a: Array, b: quant.QuantizedWeights, transpose_a: bool) -> Array:
    return quant.matmul(ops.transpose(a) if transpose_a else a, b)


def dequantize(weights: quant.QuantizedWeights) -> Array:
    return weights.dequantize()


def rope(x: Array, position_offset: Array, theta: float) -> Array:
    return ops.rope(x, theta, position_offset)


def attention(query: Array, key: Array, value: Array, scale: float | None, is_causal: bool, window_size: int) -> Array:
    return ops.attention(query, key, value, scale=scale, causal=is_causal, window=_window(window_size))


def attention_int8_hybrid(
    query: Array,
    key_new: Array,
    value_new: Array,
    cached_keys: Array,
    cached_values: Array,
    k_scales: Array,
    v_scales: Array,
    position_offset: Array,
    cache_len: Array,
    *,
    scale: float | None,
    num_kv_heads: int,
    head_dim: int,
    window_size: int,
) -> Array:
    check_array("key_new", key_new, "batch new num_kv_heads head_dim", num_kv_heads=num_kv_heads, head_dim=head_dim)
    batch_shape = query.shape[:1]
    position_offset = check_broadcast("position_offset", position_offset, batch_shape, jnp.integer)
    cache_len = check_broadcast("cache_len", cache_len, batch_shape, jnp.integer)
    # The first new token cannot lie inside the cache. If it does, a length of -1 makes the result NaN.
    cache_len = jnp.where(position_offset < cache_len, -1, cache_len.astype(jnp.int32))
    return quant.attention_int8_hybrid(
        query,
        key_new,
        value_new,
        cached_keys,
        cached_values,
        k_scales,
        v_scales,
        cache_len=cache_len,
        scale=scale,
        window=_window(window_size),
    )


def _check_positions(cached_keys: Value, position_offset: int | Value, cache_len: int | Value) -> None:
    """Check a position and a length that are given as numbers. Those given as values are known only in a run."""
    _, capacity, _, _ = check_array("cached_keys", cached_keys, "batch capacity heads dim", jnp.int8)
    if isinstance(cache_len, Value):
        return
    if np.any(np.greater(cache_len, capacity)):
        raise ValueError(f"cache_len must be at most the capacity, {capacity}; got {cache_len}")
    if not isinstance(position_offset, Value) and np.any(np.less(position_offset, cache_len)):
        raise ValueError(f"position_offset must be at least {cache_len=}, got {position_offset}")


def _window(window_size: int) -> int | None:
    check_int(0, window_size=window_size)
    return window_size or None


class Products(Declarations):
    def matmul(
        self,
        a: Value,
        b: Value,
        transpose_a: bool = False,
        transpose_b: bool | ComputeBackend = False,
        *,
        pretransposed_rhs: bool = False,
        backend: ComputeBackend = ComputeBackend.CPU,
    ) -> Value:
        """`a @ b`, after swapping the last two axes of either.

        With a backend in fourth place the arguments are Cactus's: `(a, b, pretransposed_rhs, backend)`.

        Args:
            a: A matrix, or a batch of them.
            b: The right operand. Beside a floating `a`, an INT8 or INT4 leaf stands for quantised `[out, in]` weights.
            transpose_a: Swap the last two axes of `a` first.
            transpose_b: Swap those of `b` first.
            pretransposed_rhs: Cactus's name for `transpose_b`.
        """
        if isinstance(transpose_b, ComputeBackend):
            return self.matmul(a, b, pretransposed_rhs=transpose_a or pretransposed_rhs, backend=transpose_b)
        transpose_b = transpose_b or pretransposed_rhs
        operands = {"a": a, "b": b}
        with error_context("matmul", operands):
            self._graph.check("a", a)
            self._graph.check("b", b)
            is_floating = jnp.issubdtype(a.dtype, jnp.floating)
            is_quantized = is_floating and b.dtype in BITS
            if is_quantized and not transpose_b:
                raise ValueError("quantised weights are [out, in]; pass pretransposed_rhs=True")
            if backend == ComputeBackend.NPU and not is_floating:
                raise TypeError("the NPU multiplies real floating values only")
        if is_quantized:
            return self._emit(quantized_matmul, operands, quantized="b", backend=backend, transpose_a=transpose_a)
        return self._emit(ops.matmul, operands, backend=backend, transpose_a=transpose_a, transpose_b=transpose_b)

    def dequantize(self, weights: Value) -> Value:
        """The float32 matrix that a leaf of quantised weights stands for.

        Args:
            weights: An INT8 or INT4 leaf.
        """
        return self._emit(dequantize, {"weights": weights}, quantized="weights")

    def layer_norm(
        self, x: Value, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5
    ) -> Value:
        """`gamma * (x - mean) / sqrt(variance + epsilon) + beta` over the last axis.

        Args:
            x: The rows to normalise.
            gamma: The scale of each feature. By default 1.
            beta: The shift of each feature. By default 0.
        """
        operands = {"x": x, "gamma": gamma, "beta": beta}
        return self._emit(ops.layer_norm, operands, optional=["gamma", "beta"], eps=epsilon)

    def rms_norm(self, input: Value, weight: Value, epsilon: float = 1e-5) -> Value:
        """`weight * x / sqrt(mean(x ** 2) + epsilon)` over the last axis.

        Args:
            input: The rows to normalise.
            weight: The scale of each feature.
        """
        return self._emit(ops.rms_norm, {"x": input, "weight": weight}, epsilon=epsilon)

    def rope(
        self,
        input: Value,
        theta: float = 10000.0,
        position_offset: int | Value = 0,
        backend: ComputeBackend = ComputeBackend.CPU,
    ) -> Value:
        """Rotary positions, as in `ops.rope`.

        Args:
            input: Queries or keys, as `[batch, time, heads, dim]`.
            theta: The base of the frequencies.
        """
        with self._with_constants("rope", {"x": input}, position_offset=position_offset) as operands:
            return self._emit(rope, operands, backend=backend, theta=theta)

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        scale: float | None = None,
        is_causal: bool = True,
        backend: ComputeBackend = ComputeBackend.CPU,
        *,
        window_size: int = 0,
    ) -> Value:
        """Attention, as in `ops.attention`.

        Args:
            key: The keys. Their number of heads must divide that of the queries.
            value: The values.
            is_causal: Hide the keys after a query's position.
        """
        operands = {"query": query, "key": key, "value": value}
        return self._emit(
            attention, operands, backend=backend, scale=scale, is_causal=is_causal, window_size=window_size
        )

    def attention_int8_hybrid(
        self,
        query: Value,
        key_new: Value,
        value_new: Value,
        scale: float | None,
        position_offset: int | Value,
        cached_keys: Value | ArrayLike,
        cached_values: Value | ArrayLike,
        k_scales: Value | ArrayLike,
        v_scales: Value | ArrayLike,
        cache_len: int | Value,
        num_kv_heads: int,
        head_dim: int,
        window_size: int = 0,
    ) -> Value:
        """Causal attention over the first `cache_len` tokens of an INT8 cache, followed by the new ones.

        The cache is `[B, capacity, num_kv_heads, head_dim]`, as from `quant.quantize_cache`; arrays are copied.
        `position_offset`, the position of the first new token, exceeds `cache_len` if old tokens have been dropped.

        Args:
            key_new: The new tokens' keys.
            value_new: Their values.
            cached_keys: The cache's keys, as integers.
            cached_values: Its values, as integers.
            k_scales: The scales of those keys.
            v_scales: The scales of those values.
            cache_len: How many tokens the cache holds.
            num_kv_heads: The number of key heads.
            head_dim: The channels of a head.
        """
        op = "attention_int8_hybrid"
        new = {"query": query, "key_new": key_new, "value_new": value_new}
        cache = {"cached_keys": cached_keys, "cached_values": cached_values, "k_scales": k_scales, "v_scales": v_scales}
        with self._with_constants(op, new, **cache, position_offset=position_offset, cache_len=cache_len) as operands:
            with error_context(op, operands):
                _check_positions(operands["cached_keys"], position_offset, cache_len)
            return self._emit(
                attention_int8_hybrid,
                operands,
                scale=scale,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                window_size=window_size,
            )

    @contextlib.contextmanager
    def _with_constants(
        self, op: str, operands: Mapping[str, Value], **others: Value | ArrayLike
    ) -> Iterator[dict[str, Value]]:
        """Yield `operands` and `others` together, with each integer or array among the `others` as a new constant.

        If the block raises, those constants are taken out of the graph again.
        """
        graph = self._graph
        values_before = len(graph.values)
        try:
            with error_context(op, {**operands, **others}):
                numbers = {role: x for role, x in others.items() if not isinstance(x, Value | Array | np.ndarray)}
                check_int(0, **numbers)
                values = {role: x if isinstance(x, Value) else self.constant(x) for role, x in others.items()}
            yield {**operands, **values}
        except BaseException:
            while len(graph.values) > values_before:
                constant = graph.values.pop()
                del graph.constants[constant]
            raise
