"""A matrix product on a chip that converts only its sums. All its tiles go through one kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sneppx_jax.photonic.cells import Cells
from sneppx_jax.photonic.chip import Chip
from sneppx_jax.photonic.converters import largest_code
from sneppx_jax.photonic.device import Range
from sneppx_jax.photonic.tiles import tile_ranges
from sneppx_kernels.photonic.converters import NO_RANGE
from sneppx_kernels.photonic.tiles import rules
from sneppx_kernels.photonic.tiles.xla import Readout
from sneppx_kernels.photonic.tiling import in_tiles, joined, tile_terms
from sneppx_kernels.runtime.dispatch import BackendName


def _read_back(
    cells: Cells, codes: Array, full_scales: Float[Array, "tiles lines"], axis: int, tile_size: int
) -> Array:
    """What the cells hold. Each tile has a block of its own."""

    def of_tile(codes: Array, full_scale: Array, number: Array) -> Array:
        return cells.block(number).read_back(codes, jnp.expand_dims(full_scale, axis), axis)

    tiles = jax.vmap(of_tile)(in_tiles(codes, axis, tile_size), full_scales, jnp.arange(len(full_scales)))
    return joined(tiles, axis, codes.shape[axis])


def _readout(chip: Chip, terms: np.ndarray, full_scale: Array) -> Readout:
    assert chip.output_bits is not None
    gain = 1 if chip.gain is None else chip.gain
    limits = tile_ranges(max(terms[0], 1) if chip.output_range is None else chip.output_range, len(terms))
    readout = Readout(gain / full_scale**2, limits, largest_code(chip.output_bits), None, None)
    if chip.key is None or chip.noise_std is None:
        return readout
    noise_stds = jnp.float32(chip.noise_std) * np.sqrt(terms, dtype=np.float32)
    return readout._replace(noise_stds=noise_stds, keys=jax.random.bits(chip.key, (len(terms), 2), jnp.uint32))


def converted_sums(x: Array, w: Array, chip: Chip, backend: BackendName | None, transposed: bool) -> Array:
    """`x @ w.T`, or `x @ w`, in float32."""
    terms = tile_terms(x.shape[1], chip.tile_size)
    tile_size = max(int(terms[0]), 1)
    dac_code = None if chip.dac_bits is None else largest_code(chip.dac_bits)
    full_scale = jnp.float32(1) if dac_code is None else dac_code

    def encode(operand: Array, axis: int, fixed_range: Range, cells: Cells | None) -> tuple[Array, Array]:
        fixed_ranges = None if fixed_range is None else tile_ranges(fixed_range, len(terms))
        codes, ranges = rules.encode(
            operand.astype(jnp.float32), fixed_ranges, dac_code, tile_size=tile_size, axis=axis, backend=backend
        )
        if cells is not None:
            codes = _read_back(cells, codes, jnp.where(ranges > NO_RANGE, full_scale, 0), axis, tile_size)
        return codes, ranges

    x_codes, x_ranges = encode(x, 1, chip.input_range, chip.input_cells)
    w_codes, w_ranges = encode(w, 1 if transposed else 0, chip.weight_range, chip.weight_cells)
    readout = _readout(chip, terms, full_scale)
    return rules.product(
        x_codes, w_codes, x_ranges, w_ranges, readout, tile_size=tile_size, transposed=transposed, backend=backend
    )
