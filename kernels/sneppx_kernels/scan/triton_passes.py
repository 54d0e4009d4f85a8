"""The Triton kernels of the linear recurrence. `C` is always a `Call`.

A task takes a few channels through one segment of time, a tile of steps at once. Within a tile, the steps are composed
as a tree. The backward pass is the same recurrence from the last step to the first, with each decay one step late.
"""

from dataclasses import dataclass
from math import ceil

import triton
import triton.language as tl

from sneppx_kernels.runtime.gpu import locate


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for."""

    time: int
    width: int
    steps: int  # In a tile.
    channels: int
    segment_steps: int  # A multiple of `steps`.
    stages: int  # Tiles whose loads are in flight.
    backward: bool

    @property
    def segments(self) -> int:
        return ceil(self.time / self.segment_steps)

    @property
    def channel_tiles(self) -> int:
        return ceil(self.width / self.channels)


@triton.jit
def _compose(first_decay: tl.tensor, first_drive: tl.tensor, decay: tl.tensor, drive: tl.tensor) -> tl.tuple:
    return decay * first_decay, decay * first_drive + drive


@triton.jit
def _own_part(task: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A task's segment, and its channels as a row."""
    channels = task % C.channel_tiles * C.channels + tl.arange(0, C.channels)[None, :]
    return task // C.channel_tiles, channels


@triton.jit
def _times(segment: tl.tensor, offset: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Those of a tile, as a column, in the order of the pass."""
    steps = segment * C.segment_steps + offset + tl.arange(0, C.steps)[:, None]
    return C.time - 1 - steps if C.backward else steps


@triton.jit
def _exists(times: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (times >= 0) & (times < C.time) & (channels < C.width)


@triton.jit
def _load(x: tl.tensor, times: tl.tensor, channels: tl.tensor, other: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    present = _exists(times, channels, C)
    return tl.where(present, tl.load(x + times * C.width + channels, present, other=0).to(tl.float32), other)


@triton.jit
def _store(x: tl.tensor, times: tl.tensor, channels: tl.tensor, values: tl.tensor, C: tl.constexpr) -> None:
    tl.store(x + times * C.width + channels, values.to(x.dtype.element_ty), _exists(times, channels, C))


@triton.jit
def _last(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    is_last = tl.arange(0, C.steps)[:, None] == C.steps - 1
    return tl.sum(tl.where(is_last, tile, 0), 0, keep_dims=True)


@triton.jit
def _scan_tile(
    a: tl.tensor, b: tl.tensor, state: tl.tensor, times: tl.tensor, channels: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """For each step of a tile, the product of the decays so far, and the state after it."""
    decay = _load(a, times + 1 if C.backward else times, channels, 1.0, C)
    drive = _load(b, times, channels, 0.0, C)
    is_first = tl.arange(0, C.steps)[:, None] == 0
    drive = tl.where(is_first, decay * state + drive, drive)
    return tl.associative_scan((decay, drive), 0, _compose)


@triton.jit
def scan_segments(
    a: tl.tensor, b: tl.tensor, decays: tl.tensor, drives: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr
) -> None:
    """Each segment as one step: the product of its decays, and the state that it reaches from zero."""
    task, pointers = locate((a, b, decays, drives), PLACES)
    a, b, decays, drives = pointers
    segment, channels = _own_part(task, C)
    decay = tl.full([1, C.channels], 1, tl.float32)
    state = tl.full([1, C.channels], 0.0, tl.float32)
    for offset in tl.range(0, C.segment_steps, C.steps, num_stages=C.stages):
        products, states = _scan_tile(a, b, state, _times(segment, offset, C), channels, C)
        decay *= _last(products, C)
        state = _last(states, C)
    tl.store(decays + segment * C.width + channels, decay, channels < C.width)
    tl.store(drives + segment * C.width + channels, state, channels < C.width)


@triton.jit
def scan_forward(
    a: tl.tensor, b: tl.tensor, starts: tl.tensor, h: tl.tensor, PLACES: tl.constexpr, C: tl.constexpr
) -> None:
    """`starts` has the state before each segment."""
    task, pointers = locate((a, b, starts, h), PLACES)
    a, b, starts, h = pointers
    segment, channels = _own_part(task, C)
    state = tl.load(starts + segment * C.width + channels, channels < C.width, other=0).to(tl.float32)
    for offset in tl.range(0, C.segment_steps, C.steps, num_stages=C.stages):
        times = _times(segment, offset, C)
        _, states = _scan_tile(a, b, state, times, channels, C)
        _store(h, times, channels, states, C)
        state = _last(states, C)


@triton.jit
def scan_backward(
    a: tl.tensor,
    dh: tl.tensor,
    starts: tl.tensor,
    h0: tl.tensor,
    h: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    PLACES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The state is the gradient in `b`. Times the step's incoming `h`, it is the gradient in `a`."""
    task, pointers = locate((a, dh, starts, h0, h, da, db), PLACES)
    a, dh, starts, h0, h, da, db = pointers
    segment, channels = _own_part(task, C)
    state = tl.load(starts + segment * C.width + channels, channels < C.width, other=0).to(tl.float32)
    initial = tl.load(h0 + channels, channels < C.width, other=0).to(tl.float32)
    for offset in tl.range(0, C.segment_steps, C.steps, num_stages=C.stages):
        times = _times(segment, offset, C)
        _, gradients = _scan_tile(a, dh, state, times, channels, C)
        incoming = tl.where(times == 0, initial, _load(h, times - 1, channels, 0.0, C))
        _store(da, times, channels, gradients * incoming, C)
        _store(db, times, channels, gradients, C)
        state = _last(gradients, C)
