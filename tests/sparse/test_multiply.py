"""`A.multiply` against `scipy.sparse.csr_array.multiply`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.sharding import AxisType
from numpy.testing import assert_array_equal

from sneppx_jax.parallel import shard
from sneppx_jax.sparse import CSR, ELL, SparseMatrix

DENSE = np.float32([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 4, 5]])
OTHER = np.float32([[7, 3, 0, 0], [1, 0, 2, 0], [0, 0, -2, 6]])
FORMS = {
    "csr": CSR.from_dense,
    "ell": ELL.from_dense,
    "transposed": lambda a: CSR.from_dense(a.T).T,
    "optimized-transposed-ell": lambda a: ELL.from_dense(a.T).T.optimize(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_dense_operands_keep_the_structure(form):
    A = form(DENSE)
    for other in 2.5, OTHER, OTHER[0], OTHER[:1], OTHER[:, :1], np.where(DENSE, OTHER, np.nan):
        expected = sp.csr_array(DENSE).multiply(other).toarray()
        result = jax.jit(lambda A, other: A.multiply(other))(A, other)
        assert jax.tree.structure(result) == jax.tree.structure(A)
        assert_array_equal(result.todense(), expected)
    assert_array_equal(A.multiply(OTHER.tolist()).todense(), DENSE * OTHER)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_sparse_operands(form):
    A, B = form(DENSE), form(OTHER)
    for result in A.multiply(B), A.multiply(sp.coo_matrix(OTHER)):
        assert result.nnz == sp.csr_array(DENSE).multiply(sp.csr_array(OTHER)).nnz
        assert_array_equal(result.todense(), DENSE * OTHER)
    assert_array_equal(jax.jit(lambda A, B: A.multiply(B).todense())(A, B), DENSE * OTHER)


@pytest.mark.parametrize("convert", [np.asarray, CSR.from_dense])
@pytest.mark.parametrize(
    ("a", "b"),
    [(DENSE[:1], OTHER), (DENSE, OTHER[:, :1]), (DENSE[:, :1], OTHER[:1]), (0 * DENSE, OTHER), (DENSE, 0 * OTHER)],
)
def test_broadcasting_and_empty_matrices(a, b, convert):
    assert_array_equal(CSR.from_dense(a).multiply(convert(b)).todense(), a * b)


def test_gradients():
    A, B = CSR.from_dense(DENSE), CSR.from_dense(OTHER)
    assert_array_equal(jax.grad(lambda x: A.multiply(x).values.sum())(jnp.asarray(OTHER)), DENSE)
    assert_array_equal(jax.grad(lambda v: A.multiply(B.with_values(v)).values.sum())(B.values), DENSE[OTHER != 0])


@pytest.mark.parametrize("shape", [(4, 2), (3,), (2, 3, 4)])
def test_a_wrong_shape_points_to_the_matrix_product(shape):
    with pytest.raises(ValueError, match=r"elementwise.*A @ x"):
        CSR.from_dense(DENSE).multiply(np.ones(shape))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_matrix(axis_type):
    mesh = jax.make_mesh((2,), ("model",), (axis_type,))
    A, B = shard((CSR.from_dense(DENSE), CSR.from_dense(OTHER)), mesh)
    for multiply in SparseMatrix.multiply, jax.jit(SparseMatrix.multiply):
        for other in OTHER, B:
            assert_array_equal(multiply(A, other).to_scipy().toarray(), DENSE * OTHER)
