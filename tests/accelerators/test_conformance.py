"""The conformance cases on the Triton and Pallas kernels."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sneppx_jax as sx
from sneppx_kernels.attention.blocks import spans
from sneppx_kernels.attention.operands import Operands
from sneppx_kernels.runtime import dispatch
from tests.kernels import attention_options, cases, test_padding
from tests.kernels.cases.attention import attention
from tests.kernels.cases.sparse import sparse
from tests.kernels.test_conformance import check, grad, over, pattern, with_derivatives

pytestmark = pytest.mark.accelerators

ATTENTION, SPARSE = cases.NAMED["attention-small"], cases.NAMED["sparse-small"]
MORE = [
    attention("inner-blocks", 300, 330, 2, 1, batch=1, causal=True, window=250, scale=-0.3),
    attention("no-scale", 20, 20, causal=True, scale=0.0),
    attention("long-cache", 3, 700, heads=8, kv_heads=1, causal=True, q_offset=np.array([30, 690], np.int32)),
    sparse("merge-skewed", np.tri(90, 1500, dtype=bool) ^ (np.arange(90) % 40 == 7)[:, None], kernel="merge_path"),
    sparse("merge-empty-rows", np.eye(3000, 7, -1500, dtype=bool), kernel="merge_path"),
]
HALVES = [MORE[0], cases.NAMED["attention-decode"], cases.NAMED["sparse-vector"]]
OPTION_EDGES = ("key-bias", "lowest-bias", "shared-keep", "no-keys-options", "no-channels-options")
# These differ from other cases only in a CPU layout or strategy, and Pallas converts them all alike.
SAME_SQUARES = ("scalar", "ell-matrix", "diagonals", "slices", "tiles", "one-column", "merge-skewed", "merge-path")
# Triton leaves these to XLA, as it does "sparse-diagonals" and "sparse-transposed".
LEFT_TO_XLA = ("diagonals-matrix", "slices", "tiles", "wide-matrix")
# These are long so that XLA and the CPU cut them up. "inner-blocks" and "every-option" span several of the blocks here.
NEEDLESSLY_LONG = ("attention-blockwise", "attention-one-key-head")


def with_gradients(f):
    def run(*args):
        value, pullback = jax.vjp(f, *args)
        return value, pullback(pattern(value))

    return run


@pytest.fixture
def large_blocks(monkeypatch, backend):
    """The interpreter takes as long for a small block as for a large one."""
    if backend == "triton" and dispatch.default_platform() != "cuda":
        module = importlib.import_module("sneppx_kernels.attention.triton")
        monkeypatch.setitem(module.TILINGS, (90, 4, 128), [module.Tiling(256, 128, 0, 0)] * 2)


def every_case(backend):
    listed = [case for case in cases.TYPICAL + cases.EDGES + MORE if case.name.startswith(("attention", "sparse"))]
    repeats = tuple(f"sparse-{name}" for name in (SAME_SQUARES if backend == "pallas" else LEFT_TO_XLA))
    repeats += NEEDLESSLY_LONG
    return [pytest.param(backend, x, id=f"{backend}-{x.name}") for x in listed if not x.name.startswith(repeats)]


both = pytest.mark.parametrize("backend", ["triton", "pallas"])


@pytest.mark.parametrize(("backend", "case"), every_case("triton") + every_case("pallas"))
def test_values_and_gradients(case, backend, jit, request):
    if case.name.startswith("attention") and case.shapes[0][1] > 100:
        request.getfixturevalue("large_blocks")
    check(with_gradients, case, backend, case.arrays(), jit)


@both
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, jnp.bfloat16) for case in HALVES), (HALVES[0], jnp.float16), (SPARSE, jnp.float16)],
    ids=lambda x: getattr(x, "name", None),
)
def test_half_precision(case, backend, dtype, jit):
    check(with_gradients, case, backend, case.arrays(dtype), jit)


@both
@over(attention_options.TYPICAL + [case for case in attention_options.EDGES if case.name.endswith(OPTION_EDGES)])
def test_attention_options(case, backend, jit, request):
    if case.shapes[0][1] > 100:
        request.getfixturevalue("large_blocks")
    check(with_gradients, case, backend, case.arrays(), jit)


@both
def test_attention_options_in_half_precision_and_the_smallest_blocks(backend, jit, monkeypatch):
    module = importlib.import_module(f"sneppx_kernels.attention.{backend}")
    listed = module.block_sizes
    monkeypatch.setattr(module, "block_sizes", lambda *operands, **params: listed(*operands, **params)[-1:])
    case = attention_options.case("", 260, 20, 2, 1, batch=1, learned={"bias": (1, 20)}, softcap=3.0, dropout_rate=0.2)
    check(with_gradients, case, backend, case.arrays(jnp.bfloat16), jit)


@both
@over(attention_options.GARBAGE_CASES[:1])
def test_attention_options_ignore_garbage_in_padding(case, backend, jit):
    padding = attention_options.PADDING
    test_padding.check_padding(case, padding, padding, backend, jit, forward_mode=False)


@both
@over([ATTENTION, SPARSE])
def test_nested_vmap_of_grad_with_shared_operands(case, backend, jit):
    first, *rest = case.arrays(batch=(2,))
    inner, outer = (None,) + (0,) * len(rest), (0,) + (None,) * len(rest)
    check(lambda f: jax.vmap(jax.vmap(grad(f), inner), outer), case, backend, (first, *rest), jit)


@both
@over([ATTENTION, SPARSE])
def test_forward_mode_and_second_derivatives(case, backend, jit):
    check(lambda f: with_derivatives(lambda *args: grad(f)(*args)[0]), case, backend, case.arrays(), jit)


@both
def test_large_scores_do_not_overflow(backend, jit):
    q, k, v = (np.float32(x).reshape(1, -1, 1, 1) for x in ([1e20, -1e20] * 5, range(9), range(10, 19)))

    def run(v):
        out, pullback = jax.vjp(lambda v: sx.ops.attention(q, k, v, scale=0.3, backend=backend), v)
        return out, *pullback(jnp.ones_like(out))

    out, dv = jit(run)(v)
    np.testing.assert_allclose(out.ravel(), [18, 10] * 5, rtol=1e-6)
    np.testing.assert_allclose(dv.ravel(), [5, 0, 0, 0, 0, 0, 0, 0, 5], rtol=1e-6)


@both
@pytest.mark.parametrize(("case", "queries", "keys"), test_padding.PADDINGS)
def test_attention_ignores_garbage_in_padding(case, queries, keys, backend, jit):
    test_padding.check_padding(case, queries, keys, backend, jit, forward_mode=False)


@both
@pytest.mark.parametrize("queries", [2, 40])
def test_attention_passes_on_garbage_that_is_visible(backend, queries, jit):
    test_padding.check_visible_garbage(backend, queries, jit)


@pytest.mark.parametrize("backend", ["triton"])
@over([case for case in cases.TYPICAL + cases.EDGES if case.name.startswith("cached")])
def test_cached_attention(case, backend, jit):
    check(lambda f: f, case, backend, case.arrays(), jit)


@pytest.mark.parametrize("option", ["causal", "mask", "segment_ids"])
def test_hidden_blocks_lie_outside_the_spans(option):
    q, early = jnp.ones((256, 1, 4)), np.arange(256) < 128
    band = np.int32([-256, 0 if option == "causal" else 256])
    mask = early[None, None] if option == "mask" else None
    ids = np.int32(early) if option == "segment_ids" else None
    start, *_, stop = spans(Operands(q, q, q, *jax.tree.map(jnp.asarray, (band, mask, ids, ids))), 128, 64)[0]
    assert (start, stop) == (0, 2)


@pytest.mark.parametrize(
    ("backend", "kernel"), [("pallas", None), *(("triton", x) for x in ("vector_csr", "merge_path", "ell"))]
)
def test_an_infinity_stays_in_the_rows_that_read_it(backend, kernel, jit):
    A = sx.sparse.CSR.from_dense(np.float32([[1, 0, 0], [0, 2, 3], [0, 0, 0], [0, 4, 0]]))
    y = jit(lambda x: sx.sparse.spmv(A, x, kernel=kernel, backend=backend))(np.float32([np.inf, 1, 2]))
    assert y.tolist() == [np.inf, 8, 0, 4]


@pytest.mark.parametrize(
    ("backend", "kernel"), [("pallas", None), *(("triton", x) for x in ("vector_csr", "merge_path", "ell"))]
)
def test_any_index_stays_in_bounds(backend, kernel, jit):
    """Both interpreters raise on an access out of bounds."""
    rng, good = np.random.default_rng(0), sx.sparse.CSR.from_dense(np.tri(130, 20, -60, dtype=np.float32))
    good = sx.sparse.ELL.from_csr(good) if kernel == "ell" else good.optimize(backend)
    extremes = np.int32([-(2**31), -1, 0, 20, 131, 5000, 2**31 - 1])

    def spoiled(leaf):
        chosen = (rng.random(leaf.shape) < 0.5) & (leaf.dtype == np.int32)
        return np.where(chosen, rng.choice(extremes, leaf.shape).astype(leaf.dtype), leaf)

    def run(A, x):
        return jax.value_and_grad(
            lambda A, x: sx.sparse.spmv(A, x, kernel=kernel, backend=backend).sum(), (0, 1), allow_int=True
        )(A, x)

    def floats(A, x):
        return [leaf for leaf in jax.tree.leaves(run(A, x)) if leaf.dtype == np.float32]

    assert all(np.isfinite(leaf).all() for leaf in jit(floats)(jax.tree.map(spoiled, good), jnp.ones(20)))


@pytest.mark.parametrize("backend", ["triton"])
def test_sparse_float64(backend, jit):
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        args = SPARSE.arrays(np.float64)
        actual = jit(grad(functools.partial(SPARSE.function, backend=backend)))(*args)
        for x, y in zip(actual, grad(SPARSE.reference)(*args), strict=True):
            np.testing.assert_allclose(x, y, rtol=0, atol=1e-12)
