"""Corner cases of the image operations. The conformance suite and the tests against PyTorch have the ordinary ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax import ops
from sneppx_jax.ops import ConvGeometry

both_backends = pytest.mark.parametrize("backend", ["xla", "cpu"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@both_backends
def test_the_first_maximum_or_nan_wins_and_padding_never(backend):
    x = np.float32([[-np.inf, -np.inf, -3, -3], [1, np.nan, np.nan, 2]]).reshape(2, 1, 4, 1)

    def pool(x):
        return ops.maxpool2d(x, ConvGeometry(kernel_w=2, pad_left=1), backend=backend)

    y, indices = jax.jit(pool)(x)
    assert indices.reshape(2, 5).tolist() == [[0, 0, 2, 2, 3], [4, 5, 5, 6, 7]]
    np.testing.assert_array_equal(y, x.ravel()[indices])
    without_indices = jax.jit(lambda x: pool(x).output)
    np.testing.assert_array_equal(without_indices(x), y)
    assert ("sneppx_pooling_reduce_windows" in without_indices.lower(x).as_text()) == (backend == "cpu")


def test_a_window_of_nothing_but_padding_has_no_maximum():
    with pytest.raises(ValueError, match="only padding"):
        ops.maxpool2d(normal(1, 2, 2, 1), ConvGeometry.square(2, dilation=3, pad=1))


def test_conv2d_is_the_product_with_im2col_whose_adjoint_is_col2im():
    g, x, w, dy = ConvGeometry(2, 3, 2, 1, 1, 2, 1, 0), normal(2, 5, 6, 3), normal(4, 2, 3, 3, seed=1), normal(24, 18)
    cols, y, dx = jax.jit(
        lambda x: (ops.im2col(x, g, 4, 3), ops.conv2d(x, w, None, g, 4, 3), ops.col2im(dy, x.shape, g, 4, 3))
    )(x)
    np.testing.assert_array_equal(np.asarray(cols)[3], x[0, 1:3, 0:5:2].ravel())
    np.testing.assert_allclose(y, (np.asarray(cols) @ w.reshape(4, 18).T).reshape(2, 4, 3, 4), atol=1e-5)
    assert np.vdot(cols, dy) == pytest.approx(np.vdot(x, dx), rel=1e-4)


@both_backends
def test_a_transposed_convolution_is_the_adjoint_of_the_convolution(backend):
    g, x, w = ConvGeometry(3, 2, 2, 3, 1, 2, 1, 0), normal(2, 8, 9, 6), normal(4, 3, 2, 3, seed=1)
    dy, bias = normal(2, 4, 3, 4, seed=2), np.arange(6, dtype=np.float32)
    (expected,) = jax.vjp(lambda x: ops.conv2d(x, w, None, g, groups=2, backend="xla"), x)[1](jnp.asarray(dy))
    actual = ops.conv_transpose2d(dy, w, bias, g, 8, 9, groups=2, backend=backend)
    np.testing.assert_allclose(actual, np.asarray(expected) + bias, atol=1e-5)
    assert jax.eval_shape(lambda: ops.conv_transpose2d(dy, w, None, g, groups=2)).shape == (2, 7, 9, 6)


@both_backends
@pytest.mark.parametrize(("padding", "kept"), [("causal", slice(0, 9)), (0, slice(2, 9)), ((1, 2), slice(1, 11))])
def test_a_depthwise_conv1d_correlates_each_channel(backend, padding, kept):
    x, w = normal(1, 9, 2), normal(2, 3, 1, seed=1)
    expected = np.stack([np.correlate(x[0, :, c], w[c, :, 0], "full")[kept] for c in range(2)], -1)
    np.testing.assert_allclose(ops.conv1d(x, w, padding=padding, groups=2, backend=backend)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 4}, "groups must divide the 6 channels"),
        ({"groups": 2}, "groups must divide the 3 filters"),
        ({"groups": 3}, "weight must have shape"),
        ({"groups": 0}, "groups must be"),
    ],
)
def test_groups_must_fit_the_channels_and_the_filters(options, message):
    with pytest.raises(ValueError, match=message):
        ops.conv2d(normal(1, 4, 4, 6), normal(3, 1, 1, 3), None, ConvGeometry(), **options)


@pytest.mark.parametrize(("padding", "message"), [("same", "padding must be"), (-1, "padding must be"), (0, "not fit")])
def test_conv1d_refuses_bad_padding(padding, message):
    with pytest.raises(ValueError, match=message):
        ops.conv1d(normal(1, 2, 1), normal(1, 3, 1), padding=padding)


def test_average_pooling_counts_the_padding():
    y = jax.jit(lambda x: ops.avgpool2d(x, ConvGeometry.square(2, pad=1)))(np.full((1, 1, 1, 1), 8, np.float32))
    assert y.ravel().tolist() == [2, 2, 2, 2]


@both_backends
@pytest.mark.parametrize(("dtype", "center"), [(jnp.float32, 1e4), (jnp.float16, 300)])
def test_batch_norm_keeps_the_spread_around_a_large_mean(backend, dtype, center):
    x, ones = (center + normal(8, 32, 32, 2)).astype(dtype), np.ones(2, dtype)
    y, mean, inv_std = jax.jit(lambda x: ops.batchnorm2d(x, ones, 0 * ones, backend=backend))(x)
    assert (y.dtype, mean.dtype) == (dtype, jnp.float32)
    np.testing.assert_allclose(inv_std, 1 / np.float64(x).std((0, 1, 2)), rtol=1e-3)
    assert abs(np.float64(y).mean()) < 1e-2


def test_batch_norm_of_a_sharded_batch_uses_the_whole_batch():
    x, ones = normal(4, 2, 2, 3), np.ones(3, np.float32)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(ops.batchnorm2d(x, ones, ones).output).sum()))
    expected = gradient(x)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
            sharded = jax.device_put(x, jax.P("data"))
            program = gradient.lower(sharded).compile()
            assert "all-gather" not in program.as_text()
            np.testing.assert_allclose(program(sharded), expected, atol=1e-5)


def test_second_derivatives_of_a_mapped_network_equal_those_of_the_definitions():
    xs, w, gamma, g = normal(2, 2, 3, 3, 1), normal(2, 2, 2, 1, seed=1), normal(2, seed=2), ConvGeometry.square(2)

    def curvature(backend):
        def loss(x, w):
            y = ops.batchnorm2d(ops.conv2d(x, w, None, g, backend=backend), gamma, gamma, 0.1, backend=backend).output
            return jnp.sin(ops.maxpool2d(y, g, backend=backend).output).sum()

        def gradients(w):
            return jax.vmap(jax.grad(loss, (0, 1)), (0, None))(xs, w)

        return jax.jit(lambda w: jax.jvp(gradients, (w,), (w[::-1],)))(w)

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), curvature("cpu"), curvature("xla"))


def test_the_bfloat16_gradient_of_batch_norm_is_rounded_once():
    """Most of this cotangent cancels against its own mean."""
    x = jnp.bfloat16(normal(2, 4, 4, 3))
    dy = jnp.bfloat16(64 + normal(2, 4, 4, 3, seed=1))

    @jax.jit
    def gradient(x, dy):
        _, pullback = jax.vjp(lambda x: ops.batchnorm2d(x, jnp.ones(3), jnp.zeros(3)).output, x)
        return pullback(dy)[0].astype(jnp.float32)

    np.testing.assert_allclose(gradient(x, dy), gradient(jnp.float32(x), jnp.float32(dy)), rtol=2**-8, atol=1e-3)
