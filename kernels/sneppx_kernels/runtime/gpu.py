"""Launch a Triton kernel over a batch, and say which cards can run one.

A kernel takes pointers to its operands and results, then `PLACES` and its own constants. It is written for one
task of one example, and starts with `task, pointers = locate(pointers, PLACES)`. No two tasks write to the
same place and none uses atomics, so results repeat bit for bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import jax_triton
import numpy as np
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import dispatch
from sneppx_kernels.runtime.batch import Examples
from sneppx_kernels.runtime.operands import Static

FAMILIES = {75: 75, 80: 80, 86: 80, 87: 80, 89: 80, 90: 90, 100: 90, 103: 90, 120: 80, 121: 80}
"""For each compute capability, the one whose block sizes it takes.

Blackwell is two designs. The B200 and B300 have the shared memory of an H100, and the RTX 50 that of an RTX 40.
"""

SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}
"""The shared memory that one task can have on every card of a family."""

MAX_ELEMENTS = 2**31 - 2**20
"""Offsets within one example are 32-bit, with room for a block that overhangs the end."""

BUSY_TASKS = 512
"""About this many tasks fill the largest cards. A kernel with far fewer may cut its sums into parts."""


def family() -> int:
    return FAMILIES[dispatch.compute_capability()]


def dot_precision() -> str:
    """Where there is TF32, float32 is multiplied as three such products, which keep nearly all of its precision."""
    return "tf32x3" if family() >= 80 else "ieee"


def unsupported(dtype: np.dtype, dtypes: Sequence[str]) -> str | None:
    capability = dispatch.compute_capability()
    if capability not in FAMILIES:
        cards = ", ".join(f"sm_{known}" for known in FAMILIES)
        return f"it runs on {cards}, and " + (f"the card is sm_{capability}" if capability else "JAX sees no such card")
    if capability < 80 and dtype == jnp.bfloat16:
        return f"sm_{capability} has no bfloat16"
    return dispatch.wrong_dtype(dtype, dtypes)


def power_of_two(n: int, low: int = 1, high: int = 2**30) -> int:
    """The first that holds `n`, within these limits. The sides of a block must be such."""
    return min(max(1 << max(n - 1, 0).bit_length(), low), high)


@dataclass(frozen=True)
class Places:
    tasks: int  # In one example.
    layouts: tuple[tuple[int, int, int], ...]  # For each pointer: its `Examples.run`, its rows, and a row's size.


@triton.jit
def _row(
    pointer: tl.tensor, example: tl.tensor, RUN: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    if ROWS > 1:
        pointer += (example // RUN % ROWS).to(tl.int64) * SIZE
    return pointer


@triton.jit
def locate(pointers: tl.tuple, PLACES: tl.constexpr) -> tl.tuple:
    """This program's task, and the pointers moved to its example."""
    example = tl.program_id(0) // PLACES.tasks
    moved: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        moved += (_row(pointers[i], example, PLACES.layouts[i][0], PLACES.layouts[i][1], PLACES.layouts[i][2]),)
    return tl.program_id(0) % PLACES.tasks, moved


def launch(
    kernel: triton.JITFunction,
    *,
    batch: tuple[int, ...],
    tasks: int,
    operands: Sequence[Array | None],
    results: Sequence[ShapeDtypeStruct],
    warps: int = 4,
    stages: int = 1,
    **constants: Static,
) -> list[Array]:
    """Run `tasks` programs for each example. `results` are those of one example, and must all be written.

    The pointer of an operand that is None must not be read.
    """
    count = prod(batch)
    unread = Examples(jnp.zeros(1, jnp.int32), run=1)
    examples = [unread if x is None else Examples.of(x, batch) for x in operands]
    layouts = [(x.run, len(x.rows), prod(x.rows.shape[1:])) for x in examples]
    layouts += [(1, count, x.size) for x in results]
    return jax_triton.triton_call(
        *(x.rows if x.rows.size else jnp.zeros(1, x.rows.dtype) for x in examples),
        kernel=kernel,
        out_shape=[ShapeDtypeStruct(batch + x.shape, x.dtype) for x in results],
        grid=count * tasks,
        name=f"sneppx_{kernel.__name__}",
        num_warps=warps,
        num_stages=stages,
        compute_capability=dispatch.compute_capability(),
        PLACES=Places(tasks, tuple(layouts)),
        **constants,
    )
