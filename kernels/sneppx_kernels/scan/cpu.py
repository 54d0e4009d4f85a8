"""The linear recurrence on a CPU: one pass over memory, with a task for each range of channels."""

import functools
from collections.abc import Callable, Sequence
from math import ceil, gcd, prod

import numpy as np
from jax import Array, ShapeDtypeStruct

from sneppx_kernels.runtime.bridge import CORES, Arrays, Tree, floats, launch, unsupported
from sneppx_kernels.runtime.matrix import fill
from sneppx_kernels.runtime.simd import Lanes, load, load_within, store, store_within
from sneppx_kernels.runtime.target import LANES, compiled, inlined

__all__ = ["backward", "forward", "tangent", "unsupported"]

STEPS = 4
"""Steps that the state stays in a register. Each is one more stream for the prefetcher to follow."""

SMALL_ROW = 32
"""Rows up to this wide share cache lines and pages, so the state can stay in a register for longer."""


@functools.cache
def _tasks(lanes: int) -> dict[str, Callable[..., None]]:
    """The three passes, on vectors of this many lanes."""

    @inlined
    def schedule(task: int, state: np.ndarray, width: int) -> tuple[range, int]:
        """A task's channels, and the steps to take in one before turning to the next."""
        channels = range(task * state.shape[1], min(width, (task + 1) * state.shape[1]), lanes)
        return channels, STEPS if width > SMALL_ROW else 8 * STEPS

    @inlined
    def before(h: np.ndarray, h0: np.ndarray, t: int, n: int) -> Lanes:
        return load_within(h, (t - 1, n), lanes) if t else load_within(h0, (n,), lanes)

    @inlined
    def recur(
        task: int,
        a: np.ndarray,
        drive: Callable[..., Lanes],
        inputs: Tree,
        h0: np.ndarray,
        h: np.ndarray,
        state: np.ndarray,
    ) -> None:
        """h[t] = a[t] * h[t - 1] + drive(inputs, t, ...)"""
        channels, steps = schedule(task, state, h.shape[1])
        for first in range(0, len(h), steps):
            for n in channels:
                slot = (0, n - channels.start)
                carry = load(state, slot, lanes) if first else load_within(h0, (n,), lanes)
                for t in range(first, min(first + steps, len(h))):
                    carry = load_within(a, (t, n), lanes) * carry + drive(inputs, t, n)
                    store_within(h, (t, n), carry)
                store(state, slot, carry)

    @inlined
    def given(b: np.ndarray, t: int, n: int) -> Lanes:
        return load_within(b, (t, n), lanes)

    @inlined
    def given_tangent(inputs: Arrays, t: int, n: int) -> Lanes:
        h0, h, da, db = inputs
        return load_within(da, (t, n), lanes) * before(h, h0, t, n) + load_within(db, (t, n), lanes)

    @compiled
    def forward(task: int, operands: Arrays, results: Arrays, state: np.ndarray, _: tuple[()]) -> None:
        a, b, h0 = operands
        (h,) = results
        recur(task, a, given, b, h0, h, state)

    @compiled
    def tangent(task: int, operands: Arrays, results: Arrays, state: np.ndarray, _: tuple[()]) -> None:
        a, _b, h0, h, da, db, dh0 = operands
        (dh,) = results
        recur(task, a, given_tangent, (h0, h, da, db), dh0, dh, state)

    @compiled
    def backward(task: int, operands: Arrays, results: Arrays, state: np.ndarray, _: tuple[()]) -> None:
        a, h0, h, dh = operands
        da, db, dh0 = results
        channels, steps = schedule(task, state, h.shape[1])
        fill(state, 0.0)
        for stop in range(len(h), 0, -steps):
            for n in channels:
                slot = (0, n - channels.start)
                carry = load(state, slot, lanes)
                for t in range(stop - 1, max(stop - steps, 0) - 1, -1):
                    carry += load_within(dh, (t, n), lanes)
                    store_within(db, (t, n), carry)
                    store_within(da, (t, n), carry * before(h, h0, t, n))
                    carry *= load_within(a, (t, n), lanes)
                store(state, slot, carry)
        for n in channels:
            store_within(dh0, (n,), load(state, (0, n - channels.start), lanes))

    return {"forward": forward, "tangent": tangent, "backward": backward}


def _launch(name: str, batch: tuple[int, ...], operands: tuple[Array, ...], like: Sequence[Array]) -> Sequence[Array]:
    time, width = like[0].shape[-2:]
    parts = CORES // gcd(CORES, prod(batch)) if prod(batch) < 4 * CORES else 1  # Equally many for each core.
    channels = max(1, ceil(width / parts / 16)) * 16  # Whole cache lines, which threads should not share.
    lanes = LANES if width > 2 else 1
    return launch(
        _tasks(lanes)[name],
        batch=batch,
        tasks=ceil(width / channels),
        cost=20 * len(operands) * time * max(width, LANES),
        operands=operands,
        results=tuple(ShapeDtypeStruct(x.shape[len(batch) :], x.dtype) for x in like),
        scratch=floats(1, channels),
        variant=lanes,
    )


def forward(a: Array, b: Array, h0: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    return _launch("forward", batch, (a, b, h0), like=[b])


def tangent(
    a: Array, b: Array, h0: Array, h: Array, da: Array, db: Array, dh0: Array, *, batch: tuple[int, ...]
) -> Sequence[Array]:
    return _launch("tangent", batch, (a, b, h0, h, da, db, dh0), like=[a])


def backward(a: Array, b: Array, h0: Array, h: Array, dh: Array, *, batch: tuple[int, ...]) -> Sequence[Array]:
    return _launch("backward", batch, (a, h0, h, dh), like=[a, b, h0])
