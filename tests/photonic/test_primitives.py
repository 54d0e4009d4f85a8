"""The noise-free primitives, bit for bit against NumPy."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax import photonic

BF16 = jnp.bfloat16
EVERY_BFLOAT16 = np.arange(2**16, dtype=np.uint16).view(BF16)

backends = pytest.mark.parametrize("backend", ["xla", "cpu"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:mul_npu_:DeprecationWarning")


def flushed(x):
    x = np.asarray(x, np.float32)
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def nearest(x):
    return np.asarray(x, np.float32).astype(BF16).astype(np.float32)


def product(u, v):
    return nearest(flushed(flushed(u) * flushed(v)))


def linear(x, w):
    total = np.zeros((len(x), len(w)), np.float32)
    for k in range(x.shape[1]):
        total = flushed(total + product(x[:, k, None], w[None, :, k]))
    return nearest(total)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & ~np.isnan(x) for x in (actual, expected)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


@backends
def test_products_of_every_bfloat16(backend):
    u = np.tile(EVERY_BFLOAT16, 5)[:-3]
    v = np.random.default_rng(0).permutation(u)
    assert_same_bits(photonic.mul_npu(u, v, backend=backend), product(u, v))


@backends
def test_float32_operands_are_rounded_first(backend):
    u, v = np.random.default_rng(0).standard_normal((2, 1001), np.float32)
    with pytest.warns(DeprecationWarning, match="mul_npu_f32"):
        result = photonic.mul_npu_f32(u, v, backend=backend)
    assert result.dtype == np.float32
    assert_same_bits(result, product(nearest(u), nearest(v)))


@backends
def test_fixed_point_products(backend):
    u = np.concatenate([[500, 3, 999, 10000], np.arange(-(2**15), 2**15)]).astype(np.int16)
    v = np.concatenate([[500, 4, 1000, 10000], np.random.default_rng(0).integers(-2000, 2000, 2**16)]).astype(np.int16)
    with pytest.warns(DeprecationWarning, match="mul_npu_i16"):
        result = photonic.mul_npu_i16(u, v, backend=backend)
    expected = nearest(1000 * product(nearest(nearest(u) / 1000), nearest(nearest(v) / 1000)))
    assert result.dtype == np.int16
    assert result[:4].tolist() == [250, 0, 1000, 32767]
    np.testing.assert_array_equal(result, np.trunc(expected).clip(-32768, 32767))


@backends
def test_periodic_nonlinearity_of_every_bfloat16(backend):
    v = normal(2**16)
    result = photonic.calc_scaled_periodic_nl_fprop(EVERY_BFLOAT16, v, backend=backend)
    assert_same_bits(result, product(nearest(np.cos(EVERY_BFLOAT16.astype(np.float64))), v))


@backends
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 131, 83), (270, 70, 300), (0, 3, 2), (2, 0, 3)])
def test_linear(shape, backend):
    x, w = normal(*shape[:2]), normal(shape[2], shape[1], seed=1)
    assert_same_bits(photonic.linear_fprop(x, w, backend=backend), linear(x, w))


@backends
def test_linear_rounds_every_pair_of_significands_at_every_size(backend):
    significands = np.arange(128, 256)[:, None] / 128
    for exponents in [(0, 0), (49, 49), (-49, -49), (63, 64), (120, -3), (-63, -64), (-126, 0), (-130, 100)]:
        x, w = (np.ldexp(sign * significands, e).astype(BF16) for sign, e in zip((1, -1), exponents, strict=True))
        assert_same_bits(photonic.linear_fprop(x, w, backend=backend), linear(x, w))


@backends
def test_linear_with_special_values(backend):
    rng = np.random.default_rng(0)
    special = np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, 3e38, -3e38, 1e-40, 2e-38, 1e-20], BF16)
    x, w = normal(7, 131), normal(83, 131, seed=1)
    x[1, 70], x[2] = np.inf, -0.0
    w[rng.integers(83, size=40), rng.integers(131, size=40)] = np.tile(special, 4)
    assert_same_bits(photonic.linear_fprop(x, w, backend=backend), linear(x, w))


CALLS = {
    "mul_npu": (normal(5), normal(5)),
    "mul_npu_f32": (np.ones(5, np.float32),) * 2,
    "mul_npu_i16": (np.ones(5, np.int16),) * 2,
    "linear_fprop": (normal(2, 3), normal(4, 3)),
    "calc_scaled_periodic_nl_fprop": (normal(5), normal(5)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_custom_call_on_the_cpu_and_plain_xla_elsewhere(name):
    traced = jax.jit(getattr(photonic, name)).trace(*CALLS[name])
    assert "custom_call @sneppx_photonic" in traced.lower().as_text()
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", CALLS)
def test_vmap_equals_a_loop(name):
    function, (u, v) = getattr(photonic, name), CALLS[name]
    batch = np.stack([u, u + u, -u])
    assert_same_bits(jax.vmap(function, (0, None))(batch, v), [function(row, v) for row in batch])


@backends
@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("mul_npu", jnp.multiply),
        ("mul_npu_f32", jnp.multiply),
        ("linear_fprop", jnp.inner),
        ("calc_scaled_periodic_nl_fprop", lambda u, v: jnp.cos(u) * v),
    ],
)
def test_derivatives_pass_straight_through(name, exact, backend):
    def derivatives(f, u, v):
        gradient = jax.grad(lambda u, v: f(u, v).sum(), (0, 1))
        batched = jax.vmap(gradient, (0, None))(jnp.stack([u, -u]), v)
        return batched, jax.jvp(f, (u, v), (u, v))[1], jax.jvp(gradient, (u, v), (u, v))[1]

    run = jax.jit(derivatives, static_argnums=0)
    actual = run(lambda u, v: getattr(photonic, name)(u, v, backend=backend), *CALLS[name])
    expected = run(exact, *(x.astype(np.float32) for x in CALLS[name]))
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(x), y, rtol=0.02, atol=0.02)


def test_any_dlpack_array_is_taken():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    u = jnp.asarray(normal(5))
    assert_same_bits(photonic.mul_npu(Foreign(u), Foreign(u)), product(u, u))


def test_only_the_deprecated_calls_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, arguments in CALLS.items():
            getattr(photonic, name)(*arguments)
    assert [(str(w.message).split()[0], w.filename) for w in caught] == [
        ("mul_npu_f32", __file__),
        ("mul_npu_i16", __file__),
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("mul_npu", (normal(3), normal(1)), ValueError, r"vs must have shape \[length=3\]"),
        ("mul_npu", (normal(1, 3), normal(3)), ValueError, "us must have shape"),
        ("mul_npu", (normal(3), np.ones(3, np.float32)), TypeError, "vs must be an array of bfloat16"),
        ("mul_npu", ([1.0], [1.0]), TypeError, "us .* got a list"),
        ("mul_npu_f32", (np.ones(3), np.ones(3)), TypeError, "us .* float32 .* float64"),
        ("mul_npu_i16", (np.ones(3, np.int32),) * 2, TypeError, "us .* int16"),
        ("linear_fprop", (normal(3), normal(2, 3)), ValueError, "features must have shape"),
        ("linear_fprop", (normal(2, 3), normal(3, 2)), ValueError, r"weights must have shape \[out, in=3\]"),
        ("calc_scaled_periodic_nl_fprop", (normal(3), normal(4)), ValueError, "weights must have shape"),
    ],
)
def test_bad_operands(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(photonic, name)(*arguments)
