"""Sparse products on TPUs, for a matrix stored as dense squares.

Each step of the grid takes one square and one panel of the dense operand's columns. The squares' coordinates are
prefetched, and choose the blocks that a step is given. The dense operand is transposed, so that a vector lies along
the lanes.
"""

import functools
from collections.abc import Callable, Sequence
from math import ceil, prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from sneppx_kernels.runtime import dispatch, tpu
from sneppx_kernels.runtime.batch import Examples, common_batch, over_batch
from sneppx_kernels.runtime.tpu import Ref
from sneppx_kernels.spmv import xla
from sneppx_kernels.spmv.layouts import BLOCK, WORD, Blocks, Layout, Strategy

PANEL = 256
"""The most dense columns in a step."""

unsupported = functools.partial(dispatch.wrong_dtype, dtypes=("float32", "bfloat16", "float16"))


def uncovered(first: Array, x: Array, a: Layout, **_: object) -> str | None:
    if not isinstance(a, Blocks):
        return "it takes a matrix from A.optimize(backend='pallas')"
    count = prod(common_batch(x.ndim - 2, a)) * a.rows.shape[-1]
    if 3 * count > tpu.SCALAR_WORDS:
        return f"the places of {count} squares do not fit scalar memory; the limit is {tpu.SCALAR_WORDS // 3}"
    return dispatch.wrong_dtype(x.dtype, ["float32"])


def _present(masks: Ref) -> Array:
    """Unpack a square's bit masks: which of its places hold an entry."""
    words = [jnp.broadcast_to(masks[i : i + 1, :], (WORD, BLOCK)) for i in range(BLOCK // WORD)]
    bit = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0) & (WORD - 1)
    return (jnp.concatenate(words) >> bit) & 1 == 1


def _transposed_panels(x: Array, batch: tuple[int, ...]) -> tuple[Examples, int]:
    """`x.T` padded to whole blocks, and the number of its rows in a panel."""
    padded_width = tpu.SUBLANES * ceil(x.shape[-1] / tpu.SUBLANES)
    panel = min(PANEL, padded_width)
    transposed = tpu.padded(x.swapaxes(-1, -2), panel, BLOCK)
    return Examples.of(transposed, batch), panel


def _coordinates(a: Blocks, shape: tuple[int, int], rank: int) -> list[Array]:
    """Each square's row and column, kept inside the matrix whatever arrays were swapped in."""
    batch = common_batch(rank, a.rows, a.columns)

    def inside(places: Array, size: int) -> Array:
        return jnp.broadcast_to(jnp.clip(places, 0, (size - 1) // BLOCK), batch + places.shape[-1:])

    return [inside(a.rows, shape[0]), inside(a.columns, shape[1])]


def _squares(x: Array, height: int, batch: tuple[int, ...], square: Callable[..., Array]) -> tuple[Array, pl.BlockSpec]:
    """An array with `height` rows for each square, of which a step gets those of the square that `square` names."""
    examples = Examples.of(x.reshape(*x.shape[:-1], -1, height, BLOCK), batch)
    spec = pl.BlockSpec(
        (None, None, height, BLOCK), lambda example, *rest: (examples.row(example), square(example, *rest), 0, 0)
    )
    return examples.rows, spec


def _multiply(
    values: Array, x: Array, a: Blocks, shape: tuple[int, int], transposed: bool, batch: tuple[int, ...]
) -> Array:
    count = a.rows.shape[-1]
    size = shape[transposed]
    width = x.shape[-1]
    square_rows, square_columns = _coordinates(a, shape, len(batch))
    targets, sources = (square_columns, square_rows) if transposed else (square_rows, square_columns)
    # A square multiplies its source block of x into its target block of y. A block of y stays in fast memory only
    # between consecutive steps, so the squares are sorted by target.
    order = lax.broadcasted_iota(jnp.int32, targets.shape, len(batch))
    scalars = [Examples.of(z, batch) for z in lax.sort((targets, sources, order), num_keys=2)]
    dense, panel = _transposed_panels(x, batch)

    def prefetched(which: int) -> Callable[..., Array]:
        """A function from a step of the grid to its element of one of the `scalars`."""

        def read(example: Array, _panel: Array | int, step: Array, *refs: Ref) -> Array:
            return refs[which][scalars[0].row(example) * count + step]

        return read

    target = prefetched(0)
    source = prefetched(1)
    square = prefetched(2)

    def kernel(targets: Ref, _sources: Ref, _order: Ref, values: Ref, masks: Ref, x: Ref, y: Ref) -> None:
        example = pl.program_id(0)
        step = pl.program_id(2)
        previous_target = target(example, 0, jnp.maximum(step - 1, 0), targets)
        first_of_target = (step == 0) | (target(example, 0, step, targets) != previous_target)

        @pl.when(first_of_target)
        def start() -> None:
            y[...] = jnp.zeros(y.shape, y.dtype)

        entries = jnp.where(_present(masks), values[...].astype(jnp.float32), 0)
        y[...] += tpu.product(x[...], entries, transpose_b=not transposed)

    def x_index(example: Array, panel_index: Array, *rest: Ref) -> tuple[Array | int, ...]:
        return dense.row(example), panel_index, source(example, panel_index, *rest)

    def y_index(example: Array, panel_index: Array, *rest: Ref) -> tuple[Array | int, ...]:
        return example, panel_index, target(example, panel_index, *rest)

    examples = prod(batch)
    padded_width = dense.rows.shape[1]
    blocks = ceil(size / BLOCK)
    x_spec = pl.BlockSpec((None, panel, BLOCK), x_index)
    y_spec = pl.BlockSpec((None, panel, BLOCK), y_index)
    stored = values.astype(jnp.float32) if values.dtype == jnp.float16 else values  # The chip has no float16.
    (y,) = tpu.launch(
        kernel,
        name="spmv",
        grid=(examples, padded_width // panel, count),
        ordered=1,
        scalars=[z.rows for z in scalars],
        operands=[
            _squares(stored, BLOCK, batch, square),
            _squares(a.masks, BLOCK // WORD, batch, square),
            (dense.rows, x_spec),
        ],
        results=[(ShapeDtypeStruct((examples, padded_width, blocks * BLOCK), jnp.float32), y_spec)],
    )

    # A block of y that no square targets was never written, and holds garbage.
    block_written = over_batch(lambda at: jnp.zeros(blocks, bool).at[at].set(True), targets.shape[:-1], targets)
    written = jnp.repeat(block_written, BLOCK, axis=-1)[..., None, :]
    y = jnp.where(written, y.reshape(batch + y.shape[1:]), 0)
    return y[..., :width, :size].swapaxes(-1, -2)


def product(
    values: Array,
    x: Array,
    a: Blocks,
    *,
    shape: tuple[int, int],
    transposed: bool,
    strategy: Strategy,
    batch: tuple[int, ...],
) -> Sequence[Array]:
    if 0 in (*batch, *shape, a.size, x.shape[-1]):
        return [jnp.zeros((*batch, shape[transposed], x.shape[-1]), x.dtype)]
    definition = functools.partial(xla.product, shape=shape, transposed=transposed, strategy=strategy)
    # The matrix unit multiplies a square's zeros too, which would spread an infinity in x over rows without it.
    y = lax.cond(
        jnp.isfinite(x).all(),
        lambda: _multiply(values, x, a, shape, transposed, batch),
        lambda: over_batch(definition, batch, values, x, a)[0],
    )
    return [y]


def sample(y: Array, x: Array, a: Blocks, *, shape: tuple[int, int], batch: tuple[int, ...]) -> Sequence[Array]:
    """The sampled dense product (SDDMM): `y @ x.T` at the matrix's entries, a square at a time."""
    if 0 in (*batch, *shape, a.size, x.shape[-1]):
        return [jnp.zeros((*batch, a.size), x.dtype)]
    count = a.rows.shape[-1]
    scalars = [Examples.of(z, batch) for z in _coordinates(a, shape, len(batch))]
    panel = tpu.LANES

    def factor(array: Array, axis: int) -> tuple[Array, pl.BlockSpec]:
        """A dense factor, of which a step gets the block at its square's row (axis 0) or column (axis 1)."""
        dense = Examples.of(tpu.padded(array, BLOCK, panel), batch)

        def index(example: Array, square: Array, panel_index: Array, *coordinates: Ref) -> tuple[Array | int, ...]:
            dense_example = dense.row(example)
            block = coordinates[axis][scalars[0].row(example) * count + square]
            return dense_example, block, panel_index

        return dense.rows, pl.BlockSpec((None, BLOCK, panel), index)

    def kernel(_rows: Ref, _columns: Ref, masks: Ref, y: Ref, x: Ref, out: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def start() -> None:
            out[...] = jnp.zeros(out.shape, out.dtype)

        out[...] += jnp.where(_present(masks), tpu.product(y[...], x[...], transpose_b=True), 0)

    out_spec = pl.BlockSpec((None, None, BLOCK, BLOCK), lambda example, square, *_: (example, square, 0, 0))
    (out,) = tpu.launch(
        kernel,
        name="spmv_sample",
        grid=(prod(batch), count, ceil(x.shape[-1] / panel)),
        ordered=1,
        scalars=[z.rows for z in scalars],
        operands=[_squares(a.masks, BLOCK // WORD, batch, lambda _, square, *__: square), factor(y, 0), factor(x, 1)],
        results=[(ShapeDtypeStruct((prod(batch), count, BLOCK, BLOCK), jnp.float32), out_spec)],
    )
    return [out.reshape(*batch, a.size)]
