"""The steps of graph networks against dense formulas. `tests/kernels` has their first derivatives on each backend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sneppx_jax.sparse import CSR, ELL, MultiHead, aggregate, sddmm, softmax
from tests.kernels.cases.sparse import edges
from tests.kernels.test_bounds import EXTREMES, fenced
from tests.kernels.test_conformance import TRANSFORMS, check, grad

RNG = np.random.default_rng(0)
DENSE = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 4, 5]])
A = CSR.from_dense(DENSE)
U, V = RNG.normal(size=(3, 24)).astype(np.float32), RNG.normal(size=(4, 24)).astype(np.float32)


@pytest.mark.parametrize("form", [A.pad(9), ELL.from_dense(DENSE.T).T], ids=["padded", "transposed-ell"])
def test_one_head(form):
    @jax.jit
    def everything(A):
        matrices = sddmm(A, U, V), softmax(A)
        return [M.todense() for M in matrices] + [aggregate(A, V, how) for how in ("sum", "mean", "max", "min")]

    weights = np.exp(DENSE) * (DENSE != 0)
    terms = np.ma.masked_equal(DENSE, 0)[:, :, None] * V
    expected = [(U @ V.T) * (DENSE != 0), weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)]
    expected += [f(1).filled(0) for f in (terms.sum, terms.mean, terms.max, terms.min)]
    for actual, wanted in zip(everything(form), expected, strict=True):
        assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_sums_of_both_ends_and_means_for_each_head():
    rows, columns = np.nonzero(DENSE)
    scores = sddmm(A, U[:, :2], V[:, :2], op="add")
    assert_allclose(scores.values, U[rows, :2] + V[columns, :2])
    means = aggregate(scores, V[:, :16].reshape(4, 2, 8), "mean")
    assert_allclose(means[:, 1], scores.head(1).toarray() @ V[:, 8:16] / [[2], [1], [3]], rtol=1e-5)


@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_masks_ties_and_nan(backend):
    masked = A.with_values(jnp.array([-jnp.inf, -jnp.inf, 1e30, -jnp.inf, 1e30]))
    assert_allclose(softmax(masked, backend=backend).values, [0, 0, 0.5, 0, 0.5], rtol=1e-6)
    ones = A.with_values(jnp.ones(5))
    largest = jax.jit(jax.value_and_grad(lambda x: aggregate(ones, x, "max", backend=backend).sum()))
    assert largest(jnp.ones((4, 8)))[1][:, 0].tolist() == [1, 1, 0, 0]
    assert np.isnan(largest(jnp.ones((4, 8)).at[2].set(jnp.nan))[0])


def test_a_long_row_stays_accurate():
    count = 300_000
    hub = CSR.from_dense(np.ones((1, count), np.float32))
    weights = softmax(hub.with_values(np.float32(np.arange(count) == 0)))
    total = aggregate(MultiHead(hub, weights.values[:, None]), np.ones((count, 1, 8), np.float32))
    assert_allclose(total, 1, rtol=3e-5)


def test_higher_derivatives_and_vmap():
    case = edges("small", DENSE != 0, heads=2, dim=5)
    check(TRANSFORMS["reverse-over-reverse"], case, None, case.arrays())
    check(lambda f: jax.vmap(grad(f), (0, None)), case, None, (case.arrays(batch=(2,))[0], case.arrays()[1]))


def test_no_memory_for_each_edge_and_feature():
    edges, nodes, heads, dim = 10**6, 1000, 2, 128
    graph = jax.eval_shape(lambda i: CSR.from_coo(i, i, jnp.ones(edges), (nodes, nodes)), np.zeros(edges, np.int32))

    def loss(x, A):
        weights = softmax(sddmm(A, x, x, backend="xla"), backend="xla")
        return sum(aggregate(weights, x, how, backend="xla").sum() for how in ("mean", "max"))

    program = jax.jit(jax.grad(loss)).lower(jnp.ones((nodes, heads, dim)), graph).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * edges * heads * dim


def test_any_structure_stays_in_bounds():
    graph = CSR.from_dense(np.tri(48, dtype=np.float32))

    @jax.jit
    def everything(A, x):
        def loss(x):
            weights = softmax(sddmm(A, x, x))
            return (aggregate(weights, x) + aggregate(weights, x, "max")).sum()

        return jax.grad(loss)(x), A.T.tocsr().values

    def spoiled(leaf):
        is_bad = (RNG.random(leaf.shape) < RNG.choice([0.05, 1])) & (leaf.dtype.kind == "i")
        return fenced(np.where(is_bad, RNG.choice(EXTREMES, leaf.shape).astype(leaf.dtype), leaf))

    x = fenced(np.ones((48, 2, 8), np.float32))
    before = jax.device_get(everything(graph, x))
    for _ in range(40):
        jax.block_until_ready(everything(jax.tree.map(spoiled, graph), x))
    jax.tree.map(np.testing.assert_array_equal, everything(graph, x), before)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sddmm(A, V, V), r"U must have shape \[rows=3, dim\]"),
        (lambda: sddmm(A, U, V[:, :2]), "dim=24"),
        (lambda: aggregate(A, U), r"X must be floats of shape \[4"),
        (lambda: aggregate(A, V, "median"), "reduction must be one of"),
        (lambda: aggregate(MultiHead(A, jnp.ones((5, 2))), V), "heads=2"),
        (lambda: softmax(MultiHead(A, jnp.ones((4, 2)))), "nnz=5"),
    ],
)
def test_mistakes_name_the_argument(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
