"""What attention in plain JAX costs. Its results are checked by the conformance suite."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import sneppx_jax as sx
from tests.kernels.test_conformance import grad, loss

attention = functools.partial(sx.ops.attention, backend="xla")


@pytest.mark.parametrize(
    ("keys", "options", "tiles"),
    [
        (4096, {}, 64),
        (4096, {"causal": True}, 36),
        (4096, {"causal": True, "window": 512}, 15),
        (8192, {"causal": True, "window": 512}, 16),
    ],
)
def test_both_passes_visit_only_the_tiles_in_the_band(keys, options, tiles):
    q, k = (jax.ShapeDtypeStruct((1, length, 1, 8), jnp.bfloat16) for length in (4096, keys))
    text = jax.jit(grad(functools.partial(attention, **options))).lower(q, k, k).as_text()
    assert re.findall(r"cond \{\s+%\w+ = stablehlo.constant dense<(\d+)>", text) == [str(tiles)] * 2
    assert "stablehlo.case" not in text
    factors = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    assert factors == [("bf16", "bf16")] * 7


def second_derivative(f):
    return jax.grad(lambda q, *rest: jnp.square(jax.grad(loss(f))(q, *rest)).sum())


@pytest.mark.parametrize("transform", [grad, second_derivative])
def test_memory_is_linear_in_the_length(transform):
    length = 2**16
    q, bias = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1, length, 1, 8), (length,)))
    function = transform(lambda q, bias: attention(q, q, q, bias=bias, causal=True))
    temporary = jax.jit(function).lower(q, bias).compile().memory_analysis().temp_size_in_bytes
    assert temporary < length**2 / 4  # A sixteenth of the scores.
