import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import sneppx_jax as sx
from sneppx_jax.photonic import Device, linear_fprop, offload

KEY, NOISY = jax.random.key(0), Device(noise_std=0.05)


def integers(*shape, seed=0):
    """Small enough that the chip multiplies and adds them exactly."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


X, W = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)


def on_chip(x, w):
    return linear_fprop(x.astype(jnp.bfloat16), w.T.astype(jnp.bfloat16)).astype(jnp.float32)


@pytest.mark.parametrize(
    ("spec", "lhs", "rhs", "macs"),
    [
        ("i,i", (5,), (5,), 5),
        ("aib,cbj->jaci", (2, 3, 4), (5, 4, 2), 240),
        ("ibkl,lbjk->bij", (2, 3, 4, 2), (2, 3, 5, 4), 240),
        ("ik,kj", (3, 0), (0, 2), 0),
    ],
)
def test_any_dot_general(spec, lhs, rhs, macs):
    function, x, w = offload(functools.partial(jnp.einsum, spec)), integers(*lhs), integers(*rhs, seed=1)
    np.testing.assert_array_equal(jax.jit(function)(x, w), np.einsum(spec, x, w))
    assert function.report(x, w).npu_macs == macs


@pytest.mark.parametrize(
    ("lhs", "rhs", "options"),
    [
        ((2, 3, 7), (4, 3, 2), {"window_strides": (2,), "padding": [(-1, 2)]}),
        ((2, 4, 5, 6), (6, 2, 2, 3), {"feature_group_count": 2, "lhs_dilation": (2, 1), "rhs_dilation": (1, 2)}),
        ((4, 3, 5, 6), (6, 3, 3, 2), {"batch_group_count": 2}),
        ((5, 2, 6, 3), (3, 2, 4, 2), {"dimension_numbers": ("HNWC", "IWOH", "CWNH"), "window_strides": (1, 3)}),
        ((1, 1, 1, 3), (2, 1, 5, 1), {}),
    ],
)
def test_any_convolution(lhs, rhs, options):
    convolve = functools.partial(
        lax.conv_general_dilated, **{"window_strides": (1, 1), "padding": [(1, 0), (2, 1)], **options}
    )
    x, w = integers(*lhs), integers(*rhs, seed=1)
    expected = convolve(x, w)
    np.testing.assert_array_equal(jax.jit(offload(convolve))(x, w), expected)
    (product,) = offload(convolve).report(x, w).products
    assert product.macs == expected.size * w.size // (product.batch * product.columns)


def nestings(dot):
    @jax.custom_jvp
    def with_jvp(x, w):
        return dot(x, w)

    @jax.custom_vjp
    def with_vjp(x, w):
        return dot(x, w)

    with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 3 * tangents[0]))
    with_vjp.defvjp(lambda x, w: (dot(x, w), None), lambda _, g: (3 * g, 5 * g))
    return {
        "jit": jax.jit(dot),
        "remat": jax.checkpoint(dot),
        "scan": lambda x, w: lax.scan(lambda c, s: (dot(c, w) * s, c), x, jnp.array([0.5, 0.25]), reverse=True)[0],
        "cond": lambda x, w: lax.cond(x.sum() < 1e9, dot, jnp.add, x, w),
        "custom_jvp": with_jvp,
        "custom_vjp": with_vjp,
        "vmap": lambda x, w: jax.vmap(dot)(jnp.stack([x, w]), jnp.stack([w, x])),
    }


@pytest.mark.parametrize("name", nestings(jnp.dot))
def test_products_inside_other_constructs(name):
    def with_gradients(f):
        return jax.jit(lambda x, w: (f(x, w), jax.grad(lambda x, w: f(x, w).sum(), (0, 1))(x, w)))(X, W)

    (value, gradients), (expected, wanted) = (
        with_gradients(offload(nestings(jnp.dot)[name])),
        with_gradients(nestings(on_chip)[name]),
    )
    np.testing.assert_array_equal(value, expected)
    np.testing.assert_allclose(gradients, wanted, rtol=0.02, atol=0.03)


def test_while_loops_also_under_vmap():
    def power(dot):
        def one(n):
            return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, dot(s[1], W)), (0, X))[1]

        return lambda: (one(2), jax.vmap(one)(jnp.array([0, 3])))

    for actual, expected in zip(jax.jit(offload(power(jnp.dot)))(), jax.jit(power(on_chip))(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_every_product_and_iteration_gets_fresh_noise():
    def repeats(x):
        scanned = lax.scan(lambda *_: (None, x @ W), None, length=2)[1]
        looped = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[2], x @ W), (0, x, x))[1:]
        called = jax.jit(jnp.dot)
        return jnp.stack(
            [x @ W, x @ W, called(x, W), called(x, W), *scanned, *looped, *(jnp.stack([x, x]) @ jnp.stack([W, W]))]
        )

    errors = np.asarray(jax.jit(offload(repeats, NOISY))(X, key=KEY)) - X @ W
    assert errors.std((1, 2)).min() > 0.2
    assert np.abs(np.corrcoef(errors.reshape(10, -1)) - np.eye(10)).max() < 0.6
    with pytest.raises(ValueError, match="needs a key"):
        offload(repeats, NOISY)(X)


def test_remat_recomputes_with_the_same_noise():
    value, gradient = jax.value_and_grad(offload(jax.checkpoint(lambda s: jnp.exp(s * X[0] @ W[0])), NOISY))(
        1.0, key=KEY
    )
    np.testing.assert_allclose(gradient, value * np.log(value), rtol=0.03)  # The noise is proportional to s too.


def test_the_library_s_own_kernels_are_entered():
    def model(x):
        q = sx.ops.linear(x, W).reshape(1, 8, 2, 4)
        return sx.ops.grouped_matmul(sx.ops.attention(q, q, q, causal=True).reshape(8, 8), W[None], jnp.array([8]))

    report = offload(model).report(X)
    assert {x.scope.split("/")[0].lstrip("_") for x in report.products} == {"linear", "attention", "grouped_matmul"}
    assert report.digital_macs == 0
    assert 0 < np.abs(jax.jit(offload(model))(X) - jax.jit(model)(X)).max() < 0.5


def test_the_report_accounts_for_everything():
    def function(x, label):
        with jax.named_scope(label):
            head = x @ W[:, :2]
        lax.scan(lambda c, _: (c @ W, None), x, length=5)
        lax.cond(x[0, 0] > 0, lambda: x @ W, lambda: x)
        x.astype(int) @ x.astype(int), on_chip(x, W), jnp.linalg.cholesky(x)
        lax.custom_linear_solve(lambda v: W @ v, x[0], lambda _, v: v)
        return head

    offloaded = offload(function, where=lambda product: "head" not in product.scope)
    report = offloaded.report(X, "head")
    assert [(p.macs, p.conditional, p.digital_because) for p in report.products] == [
        (128, False, "filtered out"),
        (2560, False, None),
        (512, True, None),
        (512, False, "int32"),
        (512, False, None),
        (64, False, "inside custom_linear_solve"),
    ]
    assert (report.npu_macs, report.digital_macs, report.uncounted) == (3584, 704, ("cholesky/cholesky",))
    assert "128  digital (filtered out): constant0, 1 of 8 x 8 x 2, in head/dot_general" in str(report)
    np.testing.assert_allclose(jax.jit(offloaded, static_argnums=1)(X, "head"), X @ W[:, :2], atol=1e-5)


def test_nnx_state_is_updated():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    model, twin = make(), make()
    for _ in range(2):
        np.testing.assert_allclose(nnx.jit(lambda m: offload(m)(X))(model), nnx.jit(lambda m: m(X))(twin), atol=0.1)
    np.testing.assert_allclose(model.layers[1].mean[...], twin.layers[1].mean[...], atol=0.01)
    assert np.abs(model.layers[1].mean[...]).max() > 0.05


class Cnn(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(8, (3, 3), strides=2)(x.reshape(-1, 8, 8, 1)))
        return linen.Dense(10)(x.reshape(len(x), -1))


@pytest.mark.parametrize("kind", ["NNX MLP", "Linen CNN"])
def test_unchanged_flax_models_train_on_a_noisy_chip(kind):
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, rngs = np.float32(images) / 16, nnx.Rngs(0)
    if kind == "NNX MLP":
        params = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), jax.nn.relu, nnx.Linear(32, 10, rngs=rngs))
        apply = offload(lambda model, x: model(x), sx.photonic.ASSUMED)
    else:
        params, apply = jax.jit(Cnn().init)(KEY, images[:1]), offload(Cnn().apply, sx.photonic.ASSUMED)
    optimizer = optax.adam(0.02)

    def loss(params, key):
        return optax.softmax_cross_entropy_with_integer_labels(
            apply(params, images[:400], key=key), labels[:400]
        ).mean()

    def step(carry, key):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    with jax.numpy_rank_promotion("allow"):
        (params, _), _ = lax.scan(step, (params, optimizer.init(params)), jax.random.split(KEY, 60))
        assert (jax.jit(apply)(params, images[400:800], key=KEY).argmax(1) == labels[400:800]).mean() > 0.8
        assert apply.report(params, images).digital_macs == 0


def test_a_deep_network_learns_under_heavy_noise():
    """A quick form of `experiments.photonic_mnist`. If the gradient ignores the ranges, the loss diverges."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, labels = np.float32(images[:256]) / 16, labels[:256]
    init, optimizer = jax.nn.initializers.lecun_normal(), optax.adam(0.01)
    weights = [init(jax.random.key(n), shape) for n, shape in enumerate([(64, 32), (32, 32), (32, 32), (32, 10)])]

    def network(weights, x):
        for w in weights[:-1]:
            x = jax.nn.relu(x @ w)
        return x @ weights[-1]

    def loss(weights, key):
        logits = offload(network, Device(noise_std=0.15))(weights, images, key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, key):
        weights, state = carry
        value, grads = jax.value_and_grad(loss)(weights, key)
        return sx.optim.step(optimizer, weights, grads, state), value

    _, losses = lax.scan(step, (weights, optimizer.init(weights)), jax.random.split(KEY, 200))
    assert losses[-20:].mean() < 0.3
