"""The product with a chosen kernel or backend, and the choice that `A @ x` makes."""

from typing import Literal, NamedTuple, get_args

from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._checks import check_choice
from sneppx_jax.sparse.csr import CSR
from sneppx_jax.sparse.ell import ELL
from sneppx_jax.sparse.matrix import SparseMatrix, check_matrix
from sneppx_kernels.runtime.dispatch import BackendName, check_backend

KernelName = Literal["scalar_csr", "vector_csr", "merge_path", "ell"]


class SpMVConfig(NamedTuple):
    kernel: KernelName


def auto_config(A: CSR | ELL) -> SpMVConfig:
    """The kernel that `A @ x` takes, which was chosen from the rows' lengths when `A` was made."""
    if not isinstance(A, CSR | ELL):
        raise TypeError(f"A must be a CSR or an ELL, got a {type(A).__name__}")
    return SpMVConfig("ell" if isinstance(A, ELL) else A.strategy)  # type: ignore[arg-type]


def spmv(
    A: SparseMatrix, x: ArrayLike, *, kernel: KernelName | SpMVConfig | None = None, backend: BackendName | None = None
) -> Array:
    """`A @ x` for a vector or a dense matrix `x`.

    Args:
        kernel: The CPU strategy for a vector. "ell" converts a CSR on every call, outside `jit`; to time it
            or compile it, pass `ELL.from_csr(A)`.
        backend: Force a backend.
    """
    check_matrix(A)
    check_backend(backend)
    name = kernel.kernel if isinstance(kernel, SpMVConfig) else kernel
    check_choice((None, *get_args(KernelName)), kernel=name)
    if name == "ell" and isinstance(A, CSR):
        A = ELL.from_csr(A)
    if name is not None and not isinstance(A, ELL if name == "ell" else CSR):
        raise ValueError(f"kernel={name!r} needs a CSR, got {A}; pass kernel=None")
    return A.multiply(x, strategy=name, backend=backend)
