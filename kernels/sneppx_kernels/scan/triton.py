"""The linear recurrence on NVIDIA GPUs: how a call is cut into tasks.

Each operand is read once. Where the examples and channels are too few to fill the card, a long sequence is cut into
segments, and a first pass reads it once more to find the state before each.
"""

import functools
from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import jax.numpy as jnp
import triton
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime import gpu
from sneppx_kernels.scan import triton_passes as passes
from sneppx_kernels.scan.triton_passes import Call

MIN_SEGMENTS = 4
"""Fewer would not pay for the first pass."""

MIN_SEGMENT_STEPS = 512


class Tiling(NamedTuple):
    steps: int
    channels: int
    warps: int
    stages: int


# A thread has four float32 channels. In the last tiling it therefore has all their steps, and needs no other thread.
TILINGS = Tiling(64, 32, 4, 3), Tiling(32, 32, 1, 3), Tiling(8, 128, 1, 4)

unsupported = functools.partial(gpu.unsupported, dtypes=("float32", "bfloat16", "float16"))


def uncovered(a: Array, b: Array, *_: object) -> str | None:
    if prod(b.shape[-2:]) > gpu.MAX_ELEMENTS // 2:  # The last segment may overhang the end.
        return f"one example may have {gpu.MAX_ELEMENTS // 2} elements"
    return None


def block_sizes(*_: object) -> Sequence[Tiling]:
    return TILINGS


def _plan(b: Array, batch: tuple[int, ...], blocks: Tiling, backward: bool) -> Call:
    time, width = b.shape[-2:]
    tasks = prod(batch) * ceil(width / blocks.channels)
    segments = min(gpu.BUSY_TASKS // tasks, time // MIN_SEGMENT_STEPS)
    if segments < MIN_SEGMENTS:
        segments = 1
    segment_steps = ceil(time / segments / blocks.steps) * blocks.steps
    return Call(time, width, blocks.steps, blocks.channels, segment_steps, blocks.stages, backward)


def _launch(
    kernel: triton.JITFunction,
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    call: Call,
    batch: tuple[int, ...],
    blocks: Tiling,
) -> list[Array]:
    tasks = call.segments * call.channel_tiles
    return gpu.launch(kernel, batch=batch, tasks=tasks, operands=operands, results=results, warps=blocks.warps, C=call)


def _starts(a: Array, b: Array, initial: Array, call: Call, batch: tuple[int, ...], blocks: Tiling) -> Array:
    """The state before each segment. The segments are themselves the steps of a short recurrence."""
    if call.segments == 1:
        return initial[..., None, :]
    by_segment = ShapeDtypeStruct((call.segments, call.width), jnp.float32)
    decays, drives = _launch(passes.scan_segments, (a, b), [by_segment] * 2, call, batch, blocks)
    initial = jnp.broadcast_to(initial, (*batch, call.width)).astype(jnp.float32)
    (ends,) = forward(decays, drives, initial, batch=batch, blocks=blocks)
    return _incoming(initial, ends)


def _incoming(h0: Array, h: Array) -> Array:
    """The state before each step, from those after."""
    first = jnp.broadcast_to(h0[..., None, :], (*h.shape[:-2], 1, h.shape[-1]))
    return jnp.concatenate([first, h], axis=-2)[..., :-1, :]


def forward(a: Array, b: Array, h0: Array, *, batch: tuple[int, ...], blocks: Tiling) -> Sequence[Array]:
    h = ShapeDtypeStruct(b.shape[-2:], b.dtype)
    if 0 in (*batch, *h.shape):
        return [jnp.zeros(batch + h.shape, h.dtype)]
    call = _plan(b, batch, blocks, backward=False)
    starts = _starts(a, b, h0, call, batch, blocks)
    return _launch(passes.scan_forward, (a, b, starts), [h], call, batch, blocks)


def tangent(
    a: Array, b: Array, h0: Array, h: Array, da: Array, db: Array, dh0: Array, *, batch: tuple[int, ...], blocks: Tiling
) -> Sequence[Array]:
    """The same recurrence, with another drive."""
    h = jnp.broadcast_to(h, batch + h.shape[-2:])
    drive = da.astype(jnp.float32) * _incoming(h0, h).astype(jnp.float32) + db.astype(jnp.float32)
    (dh,) = forward(a, drive, dh0, batch=batch, blocks=blocks)
    return [dh.astype(h.dtype)]


def backward(
    a: Array, b: Array, h0: Array, h: Array, dh: Array, *, batch: tuple[int, ...], blocks: Tiling
) -> Sequence[Array]:
    time, width = b.shape[-2:]
    gradients = [ShapeDtypeStruct((time, width), x.dtype) for x in (a, b)]
    zero_state = jnp.zeros((*batch, width), h0.dtype)
    if 0 in (*batch, time, width):
        return [*(jnp.zeros(batch + x.shape, x.dtype) for x in gradients), zero_state]
    call = _plan(b, batch, blocks, backward=True)
    starts = _starts(a, dh, zero_state, call, batch, blocks)
    da, db = _launch(passes.scan_backward, (a, dh, starts, h0, h), gradients, call, batch, blocks)
    return [da, db, (a[..., 0, :] * db[..., 0, :]).astype(h0.dtype)]
