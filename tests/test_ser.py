import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from sneppx_jax.ser import SER, Routing, SERConfig, SERLayer, load_balance_loss

X = jnp.asarray(np.random.default_rng(0).normal(size=(2, 9, 6)), jnp.float32)
call = jax.jit(lambda model, x, **options: model(x, **options))


def build(kind=SERLayer, **options):
    return kind(SERConfig(**{"width": 6, "num_experts": 4, "gater_width": 5} | options), rngs=nnx.Rngs(0))


def every_expert_on_every_token(layer, x):
    u = layer.norm(x)
    probabilities = jax.nn.softmax(layer.router(u))
    kept = probabilities * (probabilities >= jnp.sort(probabilities)[..., -layer.config.num_active, None])
    hidden = getattr(jax.nn, layer.config.activation)(jnp.einsum("btw,ewh->bteh", u, layer.experts.w_in[...]))
    return x + jnp.einsum("bte,bteh,ehw->btw", kept / kept.sum(-1, keepdims=True), hidden, layer.experts.w_out[...])


@pytest.mark.parametrize(
    "options", [{}, {"router": "mlp", "activation": "gelu"}, {"num_active": 4, "activation": "silu"}]
)
@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_sparse_equals_dense(options, backend):
    def with_gradients(f):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1)))(build(**options), X)

    actual = with_gradients(lambda layer, x: layer(x, backend=backend)[0])
    chex.assert_trees_all_close(actual, with_gradients(every_expert_on_every_token), atol=1e-4)


def test_routing_and_single_experts_rebuild_the_output():
    layer, x = build(router="mlp"), X[0, 0]
    _, experts, weights = layer.route(x)
    expected = x + sum(w * layer.expert(int(e))(layer.norm(x)) for e, w in zip(experts, weights, strict=True))
    np.testing.assert_allclose(call(layer, x)[0], expected, atol=1e-5)


def test_balance_loss_in_closed_form():
    even = Routing(jnp.full((2, 4), 0.25), jnp.array([[0, 1], [2, 3]]), jnp.full((2, 2), 0.5))
    assert load_balance_loss(even) == 1
    assert load_balance_loss(Routing(jnp.array([[0.5, 0.5, 0, 0]]), even.experts[:1], even.weights[:1])) == 2
    assert load_balance_loss(even, jnp.zeros(2, bool)) == 0
    layer = build()
    np.testing.assert_allclose(call(layer, X)[1], 0.01 * load_balance_loss(layer.route(X)), rtol=1e-5)


@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_padding_changes_nothing(capacity_factor):
    model = build(SER, num_layers=2, capacity_factor=capacity_factor)
    padded = jnp.concatenate([X, jnp.full((2, 2, 6), 7.0)], 1)
    y, loss = call(model, padded, mask=jnp.tile(jnp.arange(11) < 9, (2, 1)))
    chex.assert_trees_all_close((y[:, :9], loss), call(model, X), atol=1e-5)
    assert (y[:, 9:] == 7).all()


def test_tokens_are_dropped_only_over_a_capacity():
    same = jnp.tile(X[0, :1], (8, 1))

    def served(**options):
        return (call(build(**options), same)[0] != same).any(-1).tolist()

    assert served() == [True] * 8
    assert served(capacity_factor=1.25) == [True] * 5 + [False] * 3


def test_noise_needs_a_key():
    noisy, keys = build(noise_std=5.0), jax.random.split(jax.random.key(0))
    np.testing.assert_array_equal(noisy.route(X).experts, build().route(X, key=keys[0]).experts)
    first, again, other = (call(noisy, X, key=key)[0] for key in (keys[0], keys[0], keys[1]))
    assert (first == again).all()
    assert (first != other).any()


def test_cost_follows_the_routed_tokens():
    def flops(num_experts):
        layer = jax.eval_shape(lambda: build(width=256, num_experts=num_experts))
        lowered = jax.jit(lambda layer, x: layer(x, backend="xla")).lower(layer, jnp.ones((4096, 256)))
        return lowered.compile().cost_analysis()["flops"]

    assert flops(64) < 1.3 * flops(4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SERConfig(num_active=9), "num_active"),
        (lambda: SERConfig(activation="tanh"), "activation"),
        (lambda: SERConfig(capacity_factor=0), "capacity_factor"),
        (lambda: build().expert(4), "index"),
        (lambda: build()(X[..., :5]), "x must have shape .*width=6"),
        (lambda: build()(X, mask=jnp.ones(9, bool)), "mask must have shape"),
    ],
)
def test_mistakes_name_the_argument(make, message):
    with pytest.raises(ValueError, match=message):
        make()
