"""Attention's bias, softcap, sinks, dropout and log-sum-exp. `tests/accelerators` runs the cases too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sneppx_jax as sx
from tests.kernels import test_conformance as conformance
from tests.kernels.attention_options import EDGES, GARBAGE_CASES, PADDING, SMALL, TYPICAL
from tests.kernels.test_conformance import TRANSFORMS, check, over, with_derivatives
from tests.kernels.test_padding import check_padding

both = pytest.mark.parametrize("backend", ["xla", "cpu"])


@both
@over(TYPICAL + EDGES)
def test_values_and_first_derivatives(case, backend):
    check(with_derivatives, case, backend, case.arrays())


@both
def test_half_precision(backend):
    check(with_derivatives, TYPICAL[0], backend, TYPICAL[0].arrays(jnp.bfloat16))


@pytest.mark.parametrize("name", ["reverse-over-reverse", "reverse-over-forward", "jacobians", "transposed-pullback"])
def test_compositions(name):
    check(TRANSFORMS[name], SMALL, None, SMALL.arrays())


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_a_sharded_batch_drops_the_same_weights(mode):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType["Explicit" if mode == "explicit" else "Auto"],))
    q, k, v, *rest = SMALL.arrays()

    def attend(q, k, v, bias, sinks):
        dropout = {} if mode == "manual" else {"dropout_rate": 0.5, "key": jax.random.key(0)}
        return sx.ops.attention(q, k, v, bias=bias, sinks=sinks, **dropout)

    expected = jax.jit(conformance.grad(attend))(q, k, v, *rest)
    if mode == "manual":
        attend = jax.shard_map(attend, in_specs=(jax.P("data"),) * 3 + (jax.P(),) * 2, out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        actual = jax.jit(conformance.grad(attend))(*jax.device_put((q, k, v), jax.P("data")), *rest)
    conformance.assert_close(actual, expected)


@both
@over(GARBAGE_CASES)
def test_garbage_in_padding_is_ignored(case, backend):
    check_padding(case, PADDING, PADDING, backend)


def test_a_constant_bias_gets_no_gradient():
    q, bias = jnp.ones((3, 7, 2, 4)), jnp.ones((2, 7, 7))

    def has_bias_gradient(argnums):
        gradient = jax.grad(lambda q, bias: sx.ops.attention(q, q, q, bias=bias).sum(), argnums)
        return "f32[3,2,7,7]" in str(jax.make_jaxpr(gradient)(q, bias))

    assert has_bias_gradient(1)
    assert not has_bias_gradient(0)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_statistically_sound(rate):
    """Equal scores and one-hot values make the output the mask. Each statistic is in standard deviations."""
    q, v = jnp.zeros((2, 256, 2, 1)), jnp.broadcast_to(jnp.eye(256)[:, None], (2, 256, 2, 256))
    attend = functools.partial(sx.ops.attention, q, q, v, dropout_rate=rate, backend="xla")
    kept = np.stack([attend(key=jax.random.key(seed)) > 0 for seed in range(2)])
    assert_array_equal(attend(key=jax.random.PRNGKey(0)) > 0, kept[0])
    z = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))

    def deviations(terms):
        return abs(terms.sum()) / np.sqrt(terms.size)

    assert deviations(z) < 4
    for axis in range(z.ndim):  # Random keys, examples, queries, heads and keys.
        along = np.moveaxis(z, axis, 0)
        assert deviations(along[::2] * along[1::2]) < 4
    rows = z[:, :, ::2] * z[:, :, 1::2]
    assert deviations(rows[..., ::2] * rows[..., 1::2]) < 4
    # The overlaps of all pairs of rows scatter as those of independent ones do. This sums over all rectangles.
    matrices = np.moveaxis(z, 3, 2).reshape(-1, 256, 256)
    overlaps = (matrices @ matrices.mT / 16)[:, ~np.eye(256, dtype=bool)]
    assert abs(overlaps.var() - 1) < 0.015


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_rate": 0.1}, ValueError, "needs a random `key`"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate must be in"),
        ({"softcap": 0.0}, ValueError, "softcap must be in"),
        ({"bias": np.ones((3, 3), bool)}, TypeError, "bias must be an array of floating"),
        ({"bias": np.ones((3, 2))}, ValueError, "bias must broadcast"),
        ({"sinks": np.ones(3)}, ValueError, "sinks must broadcast"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    q = jnp.ones((1, 3, 2, 4))
    with pytest.raises(error, match=message):
        sx.ops.attention(q, q, q, **options)
