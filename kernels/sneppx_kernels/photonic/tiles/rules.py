"""Two kernels, so that what happens to stored codes can come between them. All their floats are float32."""

from jax import ShapeDtypeStruct
from jaxtyping import Array, Float

from sneppx_kernels.photonic.tiles import xla
from sneppx_kernels.photonic.tiles.xla import Matrix, Ranges, Readout
from sneppx_kernels.photonic.tiling import tile_terms
from sneppx_kernels.runtime import sharding
from sneppx_kernels.runtime.derivatives import define_derivatives
from sneppx_kernels.runtime.dispatch import Implementation
from sneppx_kernels.runtime.kernel import Kernel

_VARIES = {
    "x": "x_varies",
    "w": "w_varies",
    "x_ranges": "x_ranges_vary",
    "w_ranges": "w_ranges_vary",
    "readout.scale": "scale_varies",
    "readout.limits": "limits_vary",
    "readout.noise_stds": "noise_varies",
}
"""The product's differentiable arrays, each with the parameter that says whether its gradient is wanted."""


def _on_cpu(module: str) -> dict[str, Implementation]:
    return {"cpu": Implementation(f"sneppx_kernels.photonic.tiles.{module}", "forward", has_tangent=False)}


def _encoded(x: ShapeDtypeStruct, *_: object, tile_size: int, axis: int) -> list[ShapeDtypeStruct]:
    tiles = len(tile_terms(x.shape[axis], tile_size))
    ranges = ShapeDtypeStruct((tiles, x.shape[1 - axis]), x.dtype)
    return [x, ranges, ranges]


def _multiplied(
    *operands: ShapeDtypeStruct, tile_size: int, transposed: bool, **varies: bool
) -> list[ShapeDtypeStruct]:
    x, _, _, w_ranges, _ = operands
    tiles, columns = w_ranges.shape
    rows = x.shape[0]
    kept_rows = rows if any(varies.values()) else 0
    return [ShapeDtypeStruct((rows, columns), x.dtype), ShapeDtypeStruct((tiles, kept_rows, columns), x.dtype)]


_encode = Kernel(
    "photonic_encode",
    ranks={"x": 2, "fixed_ranges": 1, "largest_code": 0},
    results=_encoded,
    xla=xla.encode,
    tuned=_on_cpu("cpu_dac"),
    xla_if_partitioned=True,
)
define_derivatives(
    _encode, differentiable=["x", "fixed_ranges"], result_ranks={"codes": 2, "peaks": 2}, optional_outputs={"ranges": 2}
)

product_kernel = Kernel(
    "photonic_tiles",
    ranks={"x": 2, "w": 2, "x_ranges": 2, "w_ranges": 2, "readout": Readout(0, 1, 0, 1, 2)},
    results=_multiplied,
    xla=xla.product,
    tuned=_on_cpu("cpu"),
    xla_if_partitioned=True,
)
define_derivatives(product_kernel, differentiable=list(_VARIES), result_ranks={"y": 2, "sums": 3}, on_demand=_VARIES)


def encode(
    x: Matrix,
    fixed_ranges: Float[Array, " tiles"] | None,
    largest_code: Array | None,
    *,
    tile_size: int,
    axis: int,
    backend: str | None,
) -> tuple[Matrix, Ranges]:
    """The DAC's codes for a matrix whose tiles lie along `axis`, and the range of each line."""
    if sharding.left_to_xla(backend, x):
        codes, _, ranges = xla.encode(x, fixed_ranges, largest_code, tile_size=tile_size, axis=axis)
    else:
        codes, _, ranges = _encode(x, fixed_ranges, largest_code, tile_size=tile_size, axis=axis, backend=backend)
    return codes, ranges


def product(
    x: Matrix,
    w: Matrix,
    x_ranges: Ranges,
    w_ranges: Ranges,
    readout: Readout,
    *,
    tile_size: int,
    transposed: bool,
    backend: str | None,
) -> Float[Array, "rows columns"]:
    """The total of the tiles' converted sums, in the units of the operands that the codes stand for."""
    operands = x, w, x_ranges, w_ranges, readout
    if sharding.left_to_xla(backend, x, w):
        return xla.product(*operands, tile_size=tile_size, transposed=transposed)[0]
    varies = dict.fromkeys(_VARIES.values(), False)
    return product_kernel(*operands, tile_size=tile_size, transposed=transposed, backend=backend, **varies)[0]
