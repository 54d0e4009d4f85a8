"""Array functions that check their arguments, then call a kernel or `jax.numpy`."""

from sneppx_jax.ops._attention import attention, rope
from sneppx_jax.ops._products import grouped_matmul, linear, linear_scan
from sneppx_kernels.runtime.kernel import which_backend

__all__ = ["attention", "grouped_matmul", "linear", "linear_scan", "rope", "which_backend"]
