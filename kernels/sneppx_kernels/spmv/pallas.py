"""Sparse products on TPUs, over dense squares. Their places are prefetched and decide what each step is given.

The dense operand is transposed, so that a vector lies along the lanes.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod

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
    words = [jnp.broadcast_to(masks[i : i + 1, :], (WORD, BLOCK)) for i in range(BLOCK // WORD)]
    bit = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0) & (WORD - 1)
    return (jnp.concatenate(words) >> bit) & 1 == 1


def _dense(x: Array, batch: tuple[int, ...]) -> tuple[Examples, int]:
    """`x.T` in whole blocks, and the number of its rows in one."""
    panel = min(PANEL, x.shape[-1] + -x.shape[-1] % tpu.SUBLANES)
    return Examples.of(tpu.padded(x.swapaxes(-1, -2), panel, BLOCK), batch), panel


def _places(a: Blocks, shape: tuple[int, int], rank: int) -> list[Array]:
    """Each square's row and column, kept inside the matrix whatever arrays were swapped in."""
    batch = common_batch(rank, a.rows, a.columns)

    def inside(places: Array, size: int) -> Array:
        return jnp.broadcast_to(jnp.clip(places, 0, (size - 1) // BLOCK), batch + places.shape[-1:])

    return [inside(a.rows, shape[0]), inside(a.columns, shape[1])]


def _squares(x: Array, height: int, batch: tuple[int, ...], square: Callable[..., Array]) -> tuple[Array, pl.BlockSpec]:
    examples = Examples.of(x.reshape(*x.shape[:-1], -1, height, BLOCK), batch)
    spec = pl.BlockSpec((None, None, height, BLOCK), lambda n, *rest: (examples.row(n), square(n, *rest), 0, 0))
    return examples.rows, spec


def _multiply(
    values: Array, x: Array, a: Blocks, shape: tuple[int, int], transposed: bool, batch: tuple[int, ...]
) -> Array:
    count = a.rows.shape[-1]
    size = shape[transposed]
    width = x.shape[-1]
    square_rows, square_columns = _places(a, shape, len(batch))
    targets, sources = (square_columns, square_rows) if transposed else (square_rows, square_columns)
    # The squares that add to one block of the result must follow each other.
    order = lax.broadcasted_iota(jnp.int32, targets.shape, len(batch))
    scalars = [Examples.of(z, batch) for z in lax.sort((targets, sources, order), num_keys=2)]
    dense, panel = _dense(x, batch)

    def read(which: int) -> Callable[..., Array]:
        return lambda n, _, step, *refs: refs[which][scalars[0].row(n) * count + step]

    target, source, square = map(read, range(3))

    def kernel(targets: Ref, _: Ref, __: Ref, values: Ref, masks: Ref, x: Ref, y: Ref) -> None:
        n = pl.program_id(0)
        step = pl.program_id(2)

        previous_target = target(n, 0, jnp.maximum(step - 1, 0), targets)

        @pl.when((step == 0) | (target(n, 0, step, targets) != previous_target))
        def start() -> None:
            y[...] = jnp.zeros(y.shape, y.dtype)

        entries = jnp.where(_present(masks), values[...].astype(jnp.float32), 0)
        y[...] += tpu.product(x[...], entries, transpose_b=not transposed)

    examples = prod(batch)
    rows = dense.rows.shape[1]
    blocks = -(-size // BLOCK)
    x_spec = pl.BlockSpec((None, panel, BLOCK), lambda n, p, *rest: (dense.row(n), p, source(n, p, *rest)))
    y_spec = pl.BlockSpec((None, panel, BLOCK), lambda n, p, *rest: (n, p, target(n, p, *rest)))
    stored = values.astype(jnp.float32) if values.dtype == jnp.float16 else values  # The chip has no float16.
    (y,) = tpu.launch(
        kernel,
        name="spmv",
        grid=(examples, rows // panel, count),
        ordered=1,
        scalars=[z.rows for z in scalars],
        operands=[
            _squares(stored, BLOCK, batch, square),
            _squares(a.masks, BLOCK // WORD, batch, square),
            (dense.rows, x_spec),
        ],
        results=[(ShapeDtypeStruct((examples, rows, blocks * BLOCK), jnp.float32), y_spec)],
    )
    written = over_batch(lambda at: jnp.zeros(blocks, bool).at[at].set(True), targets.shape[:-1], targets)
    y = jnp.where(jnp.repeat(written, BLOCK, axis=-1)[..., None, :], y.reshape(batch + y.shape[1:]), 0)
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
    if 0 in (*batch, *shape, a.size, x.shape[-1]):
        return [jnp.zeros((*batch, a.size), x.dtype)]
    count = a.rows.shape[-1]
    scalars = [Examples.of(z, batch) for z in _places(a, shape, len(batch))]
    panel = tpu.LANES

    def factor(z: Array, which: int) -> tuple[Array, pl.BlockSpec]:
        dense = Examples.of(tpu.padded(z, BLOCK, panel), batch)

        def index(n: Array, square: Array, p: Array, *places: Ref) -> tuple[Array | int, ...]:
            return dense.row(n), places[which][scalars[0].row(n) * count + square], p

        return dense.rows, pl.BlockSpec((None, BLOCK, panel), index)

    def kernel(_: Ref, __: Ref, masks: Ref, y: Ref, x: Ref, out: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def start() -> None:
            out[...] = jnp.zeros(out.shape, out.dtype)

        out[...] += jnp.where(_present(masks), tpu.product(y[...], x[...], transpose_b=True), 0)

    out_spec = pl.BlockSpec((None, None, BLOCK, BLOCK), lambda n, square, *_: (n, square, 0, 0))
    (out,) = tpu.launch(
        kernel,
        name="spmv_sample",
        grid=(prod(batch), count, -(-x.shape[-1] // panel)),
        ordered=1,
        scalars=[z.rows for z in scalars],
        operands=[_squares(a.masks, BLOCK // WORD, batch, lambda _, square, *__: square), factor(y, 0), factor(x, 1)],
        results=[(ShapeDtypeStruct((prod(batch), count, BLOCK, BLOCK), jnp.float32), out_spec)],
    )
    return [out.reshape(*batch, a.size)]
