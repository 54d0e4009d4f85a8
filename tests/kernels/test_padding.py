"""What is hidden or padded may hold anything. `tests/accelerators` runs the attention checks on its backends too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sneppx_jax as sx
from tests.kernels.cases.attention import attention
from tests.kernels.test_conformance import assert_close, pattern

both = pytest.mark.parametrize("backend", ["xla", "cpu"])
GARBAGE = np.float32([np.nan, np.inf, -np.inf])


def padding(name, queries, keys, padded_queries, padded_keys, **options):
    """A call with the positions of its padding. No other query sees a padded key."""
    case = attention(name, queries, keys, heads=4, kv_heads=2, dim=12, batch=1, **options)
    return pytest.param(case, np.arange(queries)[padded_queries], np.arange(keys)[padded_keys], id=name)


_NONE, _TAIL, _T = slice(0), slice(53, None), np.arange(70)
PADDINGS = [
    padding("key-mask", 70, 70, _TAIL, _TAIL, mask=_T < 53),
    padding("left-padding", 70, 70, slice(9), slice(9), causal=True, mask=_T >= 9),
    padding("causal", 70, 70, _TAIL, _TAIL, causal=True, mask=_T < 53),
    padding("segments", 70, 70, _TAIL, _TAIL, segment_ids=np.int32(_T < 53)[None]),
    padding("query-mask", 70, 70, _TAIL, _NONE, mask=_T[:, None] < 53),
    padding("unfilled-cache", 20, 150, _NONE, slice(135, None), causal=True, q_offset=np.int32(115)),
    padding("decode-holes", 1, 150, _NONE, slice(1, None, 3), mask=np.arange(150) % 3 != 1),
    padding("decode-window", 2, 150, _NONE, slice(109), causal=True, window=40),
    padding("mask-with-rows", 70, 70, _TAIL, _TAIL, mask=(_T[:, None] < 53) == (_T[None] < 53)),
    padding("more-queries", 70, 61, slice(9), _NONE, causal=True),
]
_LATE, _IS_EARLY = slice(1000, None), np.arange(1100) < 1000
BLOCKWISE = [
    padding("blockwise-mask", 1100, 1100, _LATE, _LATE, causal=True, mask=_IS_EARLY),
    padding("blockwise-segments", 1100, 1100, _LATE, _LATE, causal=True, segment_ids=np.int32(_IS_EARLY)[None]),
]
UNMARKED = padding("unmarked", 70, 70, _TAIL, _TAIL, causal=True)
"""Only `cpu` and `triton` confine padding that no option marks."""


def with_garbage(x, positions, garbage=GARBAGE):
    """Every other one of these tokens is spoiled throughout, and the rest in one element."""
    x = np.array(x)
    x[:, positions[::2]] = np.resize(garbage, len(positions[::2]))[:, None, None]
    x[:, positions[1::2], :, -1:] = np.resize(garbage, len(positions[1::2]))[:, None, None]
    return x


def check_padding(case, queries, keys, backend, jit=jax.jit, dtype=np.float32, forward_mode=True):
    """A loss that leaves the padded queries out has the same value and derivatives with garbage as without."""
    real = ~np.isin(np.arange(case.shapes[0][1]), queries)[None, :, None, None]

    def function(q, k, v):
        return jnp.where(real, case.function(q, k, v, backend=backend), 0)

    @jit
    def run(*qkv):
        out, pullback = jax.vjp(function, *qkv)
        return function(*qkv), out, pullback(pattern(out)), jax.jvp(function, qkv, qkv)[1] if forward_mode else None

    q, k, v = case.arrays(dtype)
    expected = jax.tree.map(np.float64, run(q, k, v))
    assert_close(run(with_garbage(q, queries), with_garbage(k, keys), with_garbage(v, keys)), expected)
    assert_close(run(q, k, with_garbage(v, keys)), expected)


def check_visible_garbage(backend, queries, jit=jax.jit):
    """It reaches the queries that see it, and the gradient of a loss that counts them."""
    case = attention("visible", queries, 40, heads=2, kv_heads=2, batch=1, causal=True)

    @jit
    def run(*qkv):
        out, pullback = jax.vjp(functools.partial(case.function, backend=backend), *qkv)
        return out, pullback(jnp.ones_like(out))[0]

    for operand in range(3):
        for garbage in GARBAGE if operand == 2 else [np.nan]:
            qkv = [np.array(x) for x in case.arrays()]
            qkv[operand][0, -1, 1, 3] = garbage
            out, dq = run(*qkv)
            spoiled = np.argwhere(~np.isfinite(out[0]).all(-1)).tolist()
            assert [queries - 1, 1] in spoiled
            assert len(spoiled) == 1 or backend not in ("cpu", "triton")
            assert not np.isfinite(dq[0, -1, 1]).all()


@both
@pytest.mark.parametrize(("case", "queries", "keys"), [*PADDINGS, *BLOCKWISE])
def test_attention_ignores_garbage_in_padding(case, queries, keys, backend):
    check_padding(case, queries, keys, backend)


def test_the_cpu_backend_ignores_garbage_in_unmarked_padding():
    check_padding(*UNMARKED.values, "cpu")


@pytest.mark.parametrize("queries", [1, 40])
def test_xla_pays_for_no_guard_without_padding(queries):
    q, k = jnp.ones((1, queries, 2, 8)), jnp.ones((1, 40, 2, 8))

    def looks_for_nan(**options):
        attend = jax.jit(functools.partial(sx.ops.attention, causal=True, backend="xla", **options))
        return "is_finite" in attend.lower(q, k, k).as_text()

    assert not looks_for_nan()
    assert looks_for_nan(mask=np.arange(40) < 30)


@both
def test_attention_ignores_garbage_in_half_precision(backend):
    check_padding(*PADDINGS[3].values, backend, dtype=jnp.bfloat16)


@both
@pytest.mark.parametrize("queries", [2, 40])
def test_attention_passes_on_garbage_that_is_visible(backend, queries):
    check_visible_garbage(backend, queries)


@both
def test_hidden_keys_may_overflow_and_blind_queries_may_get_any_cotangent(backend):
    case, queries, keys = PADDINGS[1].values
    q, k, v = case.arrays()

    @jax.jit
    def gradients(q, k, v, cotangent, scale):
        function = functools.partial(case.function, backend=backend)
        return jax.vjp(lambda q, k, v, scale: function(q, k, v, scale=scale), q, k, v, scale)[1](cotangent)

    huge = [with_garbage(x, keys, np.float32([3e38, -3e38])) for x in (k, v)]
    actual = gradients(with_garbage(q, queries), *huge, with_garbage(q, queries), 0.3)
    assert_close(actual, jax.tree.map(np.float64, gradients(q, k, v, q, 0.3)))


@both
@pytest.mark.parametrize("rows", [7, 90])
def test_grouped_matmul_ignores_rows_beyond_the_groups_and_empty_groups(backend, rows):
    rng, sizes = np.random.default_rng(0), np.int32([rows // 2, 0, 2])
    x, w, dy = (rng.normal(size=shape).astype(np.float32) for shape in ((rows, 5), (3, 5, 6), (rows, 6)))

    @jax.jit
    def run(x, w, dy):
        y, pullback = jax.vjp(lambda x, w: sx.ops.grouped_matmul(x, w, sizes, backend=backend), x, w)
        return y, pullback(dy)

    expected = jax.tree.map(np.float64, run(x, w, dy))
    x[sizes.sum() :], w[1], dy[sizes.sum() :] = np.nan, np.inf, np.nan
    assert_close(run(x, w, dy), expected)


def test_nll_loss_ignores_classes_without_a_target():
    log_probs, one_hot = np.float32([[-2, *GARBAGE]]), np.float32([[1, 0, 0, 0]])
    loss, gradient = jax.value_and_grad(sx.ops.nll_loss)(log_probs, one_hot)
    assert_allclose(loss, 2)
    assert_array_equal(gradient, -one_hot)


def test_numpy_integers_are_never_wrapped():
    x, wide = jnp.ones((1, 2, 1, 2)), np.array([2**32 + 1])
    for call in (
        lambda: sx.ops.attention(x, x, x, causal=True, q_offset=wide),
        lambda: sx.ops.rope(x, position_offset=wide),
        lambda: sx.ops.embedding(wide, x[0, :, 0]),
        lambda: sx.ops.grouped_matmul(x[0, :, 0], x[:, :, 0], wide),
    ):
        with pytest.raises(ValueError, match="has 4294967297, which int32 cannot hold"):
            call()
