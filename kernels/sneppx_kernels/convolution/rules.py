"""A convolution and its two gradients: three bilinear kernels that transpose into each other."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad

from sneppx_kernels.convolution import xla
from sneppx_kernels.convolution.windows import Windows
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_product_rule
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel


def _kernel(name: str, function: str, shape: Callable[..., tuple[int, ...]]) -> Kernel:
    kernel = Kernel(
        name,
        ranks=(4, 4),
        results=lambda a, b, windows: [ShapeDtypeStruct(shape(a.shape, b.shape, *windows), a.dtype)],
        xla=getattr(xla, function),
        tuned={"cpu": Implementation("sneppx_kernels.convolution.cpu", function)},
        xla_if_partitioned=True,
    )
    define_product_rule(kernel)
    return kernel


def _transposes(kernel: Kernel, first: Callable[..., Sequence[Array]], second: Callable[..., Sequence[Array]]) -> None:
    """Each function takes the cotangent and the other operand, and gives the cotangent of its own."""

    def rule(cotangents: Sequence[Array], a: Any, b: Any, **params: Any) -> Sequence[Array | None]:
        if ad.is_undefined_primal(a):
            return *first(*cotangents, b, **params), None
        return None, *second(*cotangents, a, **params)

    kernel.define_transpose(rule)


def _swapped(kernel: Kernel) -> Callable[..., Sequence[Array]]:
    return lambda a, b, **params: kernel(b, a, **params)


_forward = _kernel("conv2d", "forward", lambda x, w, rows, columns: (x[0], rows.count, columns.count, w[0]))
_to_images = _kernel("conv2d_images", "to_images", lambda y, w, rows, columns: (y[0], rows.size, columns.size, w[3]))
_to_filters = _kernel("conv2d_filters", "to_filters", lambda x, y, rows, columns: (y[3], rows.taps, columns.taps, x[3]))
_transposes(_forward, _to_images, _swapped(_to_filters))
_transposes(_to_images, _forward, _to_filters)
_transposes(_to_filters, _swapped(_to_images), _swapped(_forward))


def conv2d(x: xla.Images, w: xla.Filters, windows: Windows, *, backend: str | None) -> xla.Outputs:
    if sharding.left_to_xla(backend, x, w):
        return xla.forward(x, w, windows=windows)[0]
    return _forward(x, w, windows=windows, backend=backend)[0]
