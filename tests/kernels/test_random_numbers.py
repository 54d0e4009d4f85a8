"""One kernel draws JAX's own numbers, bit for bit. The other draws a table of normal numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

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


def table(shape, transposed=False, backend="cpu"):
    return np.asarray(rules.normal_table(jax.random.key(3), shape, transposed=transposed, backend=backend))


def test_the_table_is_normal_and_its_neighbours_are_independent():
    numbers = table((600, 500))
    assert stats.kstest(numbers.ravel(), "norm").pvalue > 0.01
    assert np.mean(np.abs(numbers) > 3) == pytest.approx(2 * stats.norm.sf(3), rel=0.12)
    for neighbours in (numbers[:-1], numbers[1:]), (numbers[:, :-1], numbers[:, 1:]):
        first, second = (part.ravel() for part in neighbours)
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.007
        assert abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.007


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (1, 1), (301, 257)])
def test_an_entry_of_the_table_depends_only_on_its_place(rows, columns):
    expected = table((600, 500))[:rows, :columns]
    assert_array_equal(table((rows, columns)), expected)
    assert_array_equal(table((columns, rows), transposed=True).T, expected)
    assert_allclose(table((columns, rows), transposed=True, backend="xla").T, expected, atol=1e-5)
