"""Privacy noise is independent wherever it is drawn twice."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from sneppx_jax import fm

ZEROS = np.zeros((2, 4000), np.float32)


def release(g):
    return g + fm.gaussian_mechanism(jnp.zeros(g.shape), 1, 1)


def in_scan(gs):
    return lax.scan(lambda _, g: (None, release(g)), None, gs)[1]


def in_while(gs):
    def step(carry):
        row, gs = carry
        return row + 1, gs.at[row].set(release(gs[row]))

    return lax.while_loop(lambda carry: carry[0] < 2, step, (0, gs))[1]


def on_devices(function, in_specs, out_specs, **options):
    mesh = jax.make_mesh((2,), ("devices",), (AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, **options)


TWICE = {
    "two calls": lambda gs: jnp.stack([release(g) for g in gs]),
    "two jitted calls": lambda gs: jnp.stack([jax.jit(release)(gs[0]) for _ in range(2)]),
    "scan": in_scan,
    "while": in_while,
    "vmap": jax.vmap(release),
    "vmap of jit": lambda gs: jax.vmap(jax.jit(lambda: release(gs[0])), axis_size=2)(),
    "vmap of scan": lambda gs: jax.vmap(lambda: in_scan(gs)[0], axis_size=2)(),
    "vmap of cond": jax.vmap(lambda g: lax.cond(g[0] == 0, release, lambda g: g, g)),
    "grad": jax.vmap(jax.grad(lambda g: (release(g) ** 2).sum() / 2)),
    "shard_map": lambda gs: on_devices(release, jax.P("devices"), jax.P("devices"))(gs),
    "unchecked shard_map": lambda gs: on_devices(release, jax.P("devices"), jax.P("devices"), check_vma=False)(gs),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", TWICE)
def test_two_draws_are_independent(name, compiled):
    function = jax.jit(TWICE[name]) if compiled else TWICE[name]
    draws = np.concatenate([function(jnp.asarray(ZEROS)) for _ in range(2)])
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.16)  # Seven standard deviations.


def test_noise_that_a_derivative_would_share_is_refused():
    with pytest.raises(ValueError, match="after taking the gradient"):
        jax.grad(lambda gs: (in_scan(gs) ** 2).sum())(ZEROS)


def test_a_rematerialized_gradient_belongs_to_the_noise_that_was_drawn():
    value, gradient = jax.value_and_grad(jax.checkpoint(lambda g: release(g) ** 2))(jnp.float32(0))
    np.testing.assert_allclose(gradient**2, 4 * value, rtol=1e-5)


def test_noise_cannot_pass_for_the_same_on_every_device():
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(on_devices(release, jax.P(), jax.P()))(ZEROS)


def test_devices_that_hold_copies_of_a_controller_publish_one_draw():
    controller = fm.Controller.create(fm.FMConfig(dim=4, capacity=4))
    shared = jax.jit(on_devices(lambda c: fm.sync_all_reduce(c).shared.values, jax.P(), jax.P()))(controller)
    first, second = (shard.data for shard in shared.addressable_shards)
    np.testing.assert_array_equal(first, second)
    assert first.all()


def test_nothing_is_released_without_noise():
    assert np.isnan(jax.jit(fm.gaussian_mechanism)(ZEROS, 1.0, 0.0)).all()
    with pytest.raises(TypeError, match="imaginary"):
        fm.gaussian_mechanism(np.ones(2, np.complex64), 1, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_large_numpy_total_is_not_wrapped(dtype):
    np.testing.assert_allclose(fm.gaussian_mechanism(np.array([2**40], dtype), 1, 1), 2**40, rtol=1e-6)


def test_controllers_that_share_a_budget_spend_it_together():
    config = fm.FMConfig(dim=4, capacity=4, rounds=2)
    budget = fm.Controller.create(config, shares=3).budget
    assert budget.multiplier(budget.cost) == pytest.approx(fm.noise_multiplier(1, 1e-5, rounds=6), rel=1e-4)


def test_huge_values_are_clipped_and_huge_keys_are_stored():
    config = fm.FMConfig(dim=2, capacity=4, clip=9e14)
    noisy = np.float32([[3e20, 4e20, 1e15]])
    bank = fm.merging.from_sums(noisy, 1.0, jnp.ones((1, 2)), config)
    np.testing.assert_allclose(bank.values[0], [5.4e14, 7.2e14], rtol=1e-5)

    keys = np.float32([[3e20, 4e20], [1, 2], [-3e20, 0]])
    bank = fm.MemoryBank.create(4, 2).write(keys, keys)
    np.testing.assert_array_equal(bank.query(keys).value, keys)
