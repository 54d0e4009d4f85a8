"""The product with a chosen kernel or backend, and the choice that `A @ x` makes."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast, get_args

from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._core.checks import check_choice
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix, matmul
from sneppx_kernels.runtime.dispatch import BackendName, check_backend
from sneppx_kernels.spmv.layouts import Blocks

KernelName = Literal["scalar_csr", "vector_csr", "merge_path", "ell"]


class SpMVConfig(NamedTuple):
    """A choice of kernel, which `spmv` takes as `kernel=`."""

    kernel: KernelName


def auto_config(A: CSR | ELL, backend: BackendName | None = None) -> SpMVConfig:
    """The kernel that `A @ x` takes, which was chosen from the rows' lengths when `A` was made.

    It is the CPU's, unless `backend` is "triton".

    Args:
        A: The sparse matrix.
    """
    check_backend(backend)
    if not isinstance(A, CSR | ELL):
        raise TypeError(f"A must be a CSR or an ELL, got a {type(A).__name__}")
    if isinstance(A, ELL):
        return SpMVConfig("ell")
    return SpMVConfig(cast(KernelName, A.strategy.gpu if backend == "triton" else A.strategy.cpu))


def spmv(
    A: SparseMatrix,
    x: ArrayLike,
    *,
    kernel: KernelName | SpMVConfig | None = None,
    backend: BackendName | None = None,
    precise: bool = False,
) -> Array:
    """`A @ x` for a vector or a dense matrix `x`.

    Args:
        A: The sparse matrix.
        x: A vector or a dense matrix, with a row for each column of `A`.
        kernel: The strategy for a vector on a CPU or a GPU. "ell" converts a CSR on every call, outside `jit`;
            to time it or compile it, pass `ELL.from_csr(A)`.
        backend: Force a backend. "pallas" likewise converts on every call, unless `A` is from
            `optimize("pallas")`.
        precise: Add up every row with the care that the longest ones always get, as PageRank does.
    """
    check_matrix(A)
    check_backend(backend)
    name = kernel.kernel if isinstance(kernel, SpMVConfig) else kernel
    check_choice((None, *get_args(KernelName)), kernel=name)
    if name == "ell" and isinstance(A, CSR):
        A = ELL.from_csr(A)
    if name is not None and not isinstance(A, ELL if name == "ell" else CSR):
        raise ValueError(f"kernel={name!r} needs a CSR, got {A}; pass kernel=None")
    _, layout = A.storage()
    if backend == "pallas" and not isinstance(layout, Blocks) and A._has_known_structure():
        A = A.optimize(backend)
    return matmul(A, x, name, backend, precise)
