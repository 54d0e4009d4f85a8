"""The kernel draws JAX's own numbers, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sneppx_jax as sx
from sneppx_kernels.random_numbers import rules


@pytest.mark.parametrize("backend", [None, "xla", "cpu"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 101, 257)])
def test_the_numbers_are_those_of_jax(shape, backend):
    keys = jax.random.split(jax.random.key(2**31 - 5), 2)
    for name, same in ("uniform", assert_array_equal), ("normal", functools.partial(assert_allclose, rtol=1e-6)):
        ours, stock = functools.partial(getattr(rules, name), backend=backend), getattr(jax.random, name)
        same(*(jax.vmap(functools.partial(draw, shape=shape))(keys) for draw in (ours, stock)))


@pytest.mark.parametrize("partitionable", [False, True])
@pytest.mark.parametrize("key", [jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")])
def test_other_kinds_of_key_and_hash(key, partitionable):
    with jax.threefry_partitionable(partitionable):
        assert_array_equal(rules.uniform(key(1), (5000,), backend=None), jax.random.uniform(key(1), (5000,)))


def test_only_a_large_call_compiles_a_kernel():
    def backends(size):
        def layer(x):
            return sx.ops.dropout(sx.ops.softmax(x), 0.5, jax.random.key(0))

        return [choice.backend for choice in sx.ops.which_backend(layer, jnp.ones(size), platform="cpu")]

    assert backends(5000) == ["cpu", "cpu"]
    assert "cpu" not in backends(50)
