import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx

backends = pytest.mark.parametrize("backend", ["xla", "cpu"])


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def column(*values):
    return jnp.array(values, jnp.float32).reshape(1, -1, 1, 1)


@backends
@pytest.mark.parametrize("queries", [2, 9])
def test_a_row_that_sees_nothing_gives_zeros(backend, queries):
    q, k = normal(1, queries, 1, 4), normal(1, 6, 1, 4, seed=1)
    mask = jnp.ones((queries, 6), bool).at[1].set(False)

    def row(q, k, v):
        return sx.ops.attention(q, k, v, mask=mask, backend=backend)[0, 1]

    assert not row(q, k, k).any()
    for derivative in (jax.jacrev, jax.jacfwd, jax.hessian):
        derivatives = jax.jit(derivative(row, (0, 1, 2)))(q, k, k)
        assert not any(np.asarray(x).any() for x in jax.tree.leaves(derivatives))


@backends
def test_attention_in_closed_form(backend):
    assert sx.ops.attention(column(0), column(5, 6, 7), column(1, 2, 3), causal=True, backend=backend).item() == 2

    def f(q):
        return sx.ops.attention(column(1) * q, column(0, 1), column(0, 1), scale=1, backend=backend).sum()

    derivatives = [g(math.log(3)) for g in (f, jax.grad(f), jax.grad(jax.grad(f)))]
    np.testing.assert_allclose(derivatives, [0.75, 0.1875, -0.09375], rtol=1e-5)


@backends
def test_vmap_of_grad_with_shared_keys_equals_a_loop(backend):
    qs, k = normal(3, 1, 9, 2, 4), normal(1, 9, 2, 4, seed=1)
    gradient = jax.grad(lambda q: jnp.square(sx.ops.attention(q, k, k, causal=True, backend=backend)).sum())
    np.testing.assert_allclose(jax.vmap(gradient)(qs), jnp.stack([gradient(q) for q in qs]), atol=1e-5)


@backends
def test_vmap_over_masks_offsets_and_sizes(backend):
    q, w = normal(2, 9, 2, 4), normal(3, 4, 5)

    def f(mask, offset, sizes):
        out = sx.ops.attention(q, q, q, causal=True, mask=mask, q_offset=offset, backend=backend)
        return sx.ops.grouped_matmul(out.reshape(-1, 4), w, sizes, backend=backend)

    args = normal(2, 9, 9) > 0, jnp.array([0, 3]), jnp.array([[1, 2, 30], [20, 0, 5]])
    np.testing.assert_allclose(jax.vmap(f)(*args), [f(*one) for one in zip(*args, strict=True)], atol=1e-5)


@backends
def test_large_scores_do_not_overflow(backend):
    k, v = column(*range(9)), column(*range(10, 19))
    out, pullback = jax.vjp(functools.partial(sx.ops.attention, backend=backend), column(*[1e20, -1e20] * 3), k, v)
    assert out.ravel().tolist() == [18, 10] * 3
    assert pullback(jnp.ones_like(out))[2].ravel().tolist() == [3, 0, 0, 0, 0, 0, 0, 0, 3]


@backends
@pytest.mark.parametrize("option", ["causal", "window", "mask", "segment_ids"])
def test_hidden_blocks_are_skipped(backend, option):
    """A product with them would spread their NaN, even under a weight of zero."""
    q, early = normal(1, 2048, 1, 4), jnp.arange(2048) < 1024
    options = {"causal": True, "window": 100, "mask": early, "segment_ids": early[None].astype(int)}
    out = sx.ops.attention(q, q, q.at[:, 1024:].set(jnp.nan), backend=backend, **{option: options[option]})
    assert jnp.isfinite(out[:, :512]).all()


@backends
def test_attention_memory_is_linear(backend):
    def temporary_bytes(length):
        q = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.float32)
        gradient = jax.grad(lambda *x: sx.ops.attention(*x, causal=True, backend=backend).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(q, q, q).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 2.1 * temporary_bytes(16384) < 2e9


def test_scale_and_offset_may_be_traced():
    q = normal(1, 7, 2, 4)

    @jax.jit
    @chex.assert_max_traces(1)
    def f(scale, offset):
        return sx.ops.attention(q, q, q, scale=scale, causal=True, q_offset=offset).sum()

    for scale, offset in ((0.5, 0), (2.0, 3)):
        np.testing.assert_allclose(
            f(scale, offset), sx.ops.attention(q, q, q, scale=scale, causal=True, q_offset=offset).sum(), 1e-5
        )
    np.testing.assert_allclose(jax.grad(f)(0.5, 0), (f(0.51, 0) - f(0.49, 0)) / 0.02, rtol=1e-2)


def test_64_bit_segment_ids_stay_distinct():
    with jax.enable_x64():
        out = sx.ops.attention(column(0, 0), column(0, 0), column(1, 3), segment_ids=jnp.array([[5, 5 + 2**32]]))
    assert out.ravel().tolist() == [1, 3]


@backends
@pytest.mark.parametrize("split", range(4))
def test_a_scan_can_be_split_anywhere(backend, split):
    x, h0 = jnp.ones((1, 3, 1)), jnp.array([[4.0]])
    first = sx.ops.linear_scan(0.5, x[:, :split], h0, backend=backend)
    rest = sx.ops.linear_scan(0.5, x[:, split:], first[:, -1] if split else h0, backend=backend)
    assert jnp.concatenate([first, rest], 1).ravel().tolist() == [3, 2.5, 2.25]


def test_complex_scan_and_the_accelerators_form_of_it():
    from sneppx_kernels.scan import xla

    a, b = 0.9 * jnp.exp(1j * normal(1, 11, 2)), normal(1, 11, 2, seed=1) + 0j
    expected, h = [], np.ones(2)
    for t in range(11):
        expected.append(h := a[0, t] * h + b[0, t])
    np.testing.assert_allclose(sx.ops.linear_scan(a, b, jnp.ones((1, 2), b.dtype))[0], expected, atol=1e-5)
    np.testing.assert_allclose(xla._as_tree(a[0], b[0], jnp.ones(2)), expected, atol=1e-5)


@backends
def test_grouped_matmul_is_ragged_dot(backend):
    x, w, sizes = normal(50, 6), normal(4, 6, 7), jnp.array([9, 0, 30, 5])
    actual = sx.ops.grouped_matmul(x, w, sizes, backend=backend)
    np.testing.assert_allclose(actual, jax.lax.ragged_dot(x, w, sizes), atol=1e-5)


@backends
def test_one_groups_infinity_stays_in_that_group(backend):
    x, w = normal(40, 3).at[0].set(jnp.inf), normal(3, 3, 3).at[2].set(jnp.nan)
    y, pullback = jax.vjp(lambda x, w: sx.ops.grouped_matmul(x, w, jnp.array([11, 13, 0]), backend=backend), x, w)
    dx, dw = pullback(jnp.ones_like(y))
    assert all(jnp.isfinite(part).all() for part in (y[11:], dx, dw[1:]))


def test_group_sizes_whose_sum_overflows():
    rows, groups = 2**16, 2**15 + 1
    y = sx.ops.grouped_matmul(jnp.ones((rows, 1)), jnp.arange(1.0, groups + 1)[:, None, None], jnp.full(groups, rows))
    assert (y == 1).all()


def test_rope_takes_a_position_for_each_token():
    x, positions = normal(2, 5, 3, 8), np.array([[0, 1, 2, 0, 1], [4, 4, 3, 1, 0]])
    one_by_one = sx.ops.rope(x.reshape(10, 1, 3, 8), position_offset=positions.ravel() + 7).reshape(x.shape)
    np.testing.assert_allclose(sx.ops.rope(x, position_offset=7, positions=positions), one_by_one, atol=1e-6)
    with pytest.raises(ValueError, match="positions must broadcast to"):
        sx.ops.rope(x, positions=positions.T)


def test_rope_turns_pairs_of_channels():
    x = normal(2, 5, 3, 8)
    angles = (np.array([7, 90])[:, None] + np.arange(5))[..., None, None] * 500.0 ** -(np.arange(4) / 4)
    turned = (np.float64(x[..., :4]) + 1j * np.float64(x[..., 4:])) * np.exp(1j * angles)
    expected = np.concatenate([turned.real, turned.imag], -1)
    np.testing.assert_allclose(sx.ops.rope(x, 500.0, jnp.array([7, 90])), expected, atol=2e-5)
    half = sx.ops.rope(x.astype(jnp.bfloat16), 500.0, jnp.array([7, 90]))
    assert half.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(half), expected, atol=3e-2)


Q, X, W = jnp.ones((2, 3, 4, 8)), jnp.ones((5, 3)), jnp.ones((2, 3, 4))
SIZES = jnp.array([2, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sx.ops.attention(Q[0], Q, Q), ValueError, r"q must have shape \[batch, queries, heads, dim\]"),
        (lambda: sx.ops.attention(Q, Q[..., :4], Q), ValueError, "k must have shape .*dim=8"),
        (lambda: sx.ops.attention(Q, Q, Q[:, :2]), ValueError, "v must have shape .*keys=3"),
        (lambda: sx.ops.attention(Q, Q[:, :, :3], Q[:, :, :3]), ValueError, "k has 3 heads"),
        (lambda: sx.ops.attention(Q.astype(int), Q, Q), TypeError, "q must be an array of floating"),
        (lambda: sx.ops.attention(Q, Q, Q.astype(jnp.bfloat16)), TypeError, "v must have the dtype of q"),
        (lambda: sx.ops.attention(Q, Q, Q, mask=jnp.ones((3, 3))), TypeError, "mask must be .* bool"),
        (lambda: sx.ops.attention(Q, Q, Q, mask=jnp.ones((2, 3), bool)), ValueError, "mask must broadcast"),
        (lambda: sx.ops.attention(Q, Q, Q, window=0), ValueError, "window must be at least 1"),
        (lambda: sx.ops.attention(Q, Q, Q, window=2**31), ValueError, "window must be at most"),
        (lambda: sx.ops.attention(Q, Q, Q, causal="yes"), TypeError, "causal must be"),
        (lambda: sx.ops.attention(Q, Q, Q, scale=jnp.ones(2)), ValueError, "scale must have shape"),
        (lambda: sx.ops.attention(Q, Q, Q, q_offset=0.5), TypeError, "q_offset must be .* integer"),
        (lambda: sx.ops.attention(Q, Q, Q, segment_ids=SIZES), ValueError, "segment_ids must have shape"),
        (lambda: sx.ops.attention(Q[:, :1], Q, Q, segment_ids=SIZES), ValueError, "segment_ids must be a pair"),
        (lambda: sx.ops.rope(Q[..., :3]), ValueError, "x must have an even last axis"),
        (lambda: sx.ops.rope(Q, theta=0), ValueError, "theta must be"),
        (lambda: sx.ops.linear_scan(X, X), ValueError, "b must have shape"),
        (lambda: sx.ops.linear_scan(X, W), ValueError, "a must broadcast"),
        (lambda: sx.ops.linear_scan(W, W, X), ValueError, "h0 must have shape"),
        (lambda: sx.ops.linear_scan(W, W, [1.0]), TypeError, "h0 must be an array"),
        (lambda: sx.ops.linear_scan(0.5j, W), TypeError, "a must have the dtype of b"),
        (lambda: sx.ops.linear_scan(W.astype(jnp.float16), W), TypeError, "a must have the dtype of b"),
        (lambda: sx.ops.grouped_matmul(X.T, W, SIZES), ValueError, "w must have shape .*inner=5"),
        (lambda: sx.ops.grouped_matmul(X, W, SIZES[:1]), ValueError, "group_sizes must have shape"),
        (lambda: sx.ops.grouped_matmul(X, W, SIZES / 1), TypeError, "group_sizes must be .* integer"),
        (lambda: sx.ops.linear(X, X), ValueError, "w must have shape"),
        (lambda: sx.ops.linear(X, X.T, X[0, :1]), ValueError, "bias must have shape"),
        (lambda: sx.ops.linear(X, X.T, activation="tanh"), ValueError, "activation must be"),
        (lambda: sx.ops.linear([1.0], X), TypeError, "x must be an array"),
    ],
)
def test_mistakes_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_mean_in_range_is_found_though_its_sum_is_not():
    np.testing.assert_allclose(sx.ops.mse_loss(jnp.full(100, 1e19), jnp.zeros(100)), 1e38, rtol=1e-5)
    np.testing.assert_allclose(sx.ops.spatial_mean(jnp.full((1, 4, 4, 1), 3e38)), 3e38, rtol=1e-5)
