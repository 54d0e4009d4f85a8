"""What the threads that run kernels keep from call to call: their scratch memory, and seats in which to wait.

Waking a thread takes as long as a whole product of decoding. So a helper that has finished stays in its seat for a
moment, and the next call hands it work with one write.
"""

import ctypes
import functools
import time

import numpy as np

from sneppx_kernels.runtime import loader
from sneppx_kernels.runtime.host import ALIGNMENT, aligned_zeros
from sneppx_kernels.runtime.native import (
    WORD,
    atomic_read,
    atomic_write,
    c_function,
    compare_and_swap,
    read,
    stack_words,
    symbol,
    write,
)
from sneppx_kernels.runtime.target import compiled, inlined

SEATS = 1024
"""One for each worker's number, so that a thread gets the same share of call after call."""

LINGER = 50_000
"""Nanoseconds for which a helper waits for the next call."""

KEPT_SCRATCH = 16 << 20
"""The most bytes of scratch that a thread keeps between calls."""

# The shared memory has a cache line for the scratch's key, one for a time, and one for each seat.
_SCRATCH_KEY, _LAST_CALL_ENDED, _FIRST_SEAT = range(0, 3 * ALIGNMENT, ALIGNMENT)
_EMPTY, _WAITING = 0, 1  # A seat holds one of these, or the address of the work that was handed over.
_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)

allocate, free = c_function("aligned_alloc", 2), c_function("free", 1)
yield_core = c_function("sched_yield", 0)
_read_clock = c_function("clock_gettime", 2)
_get_own, _set_own = c_function("pthread_getspecific", 1), c_function("pthread_setspecific", 2)
_shared = symbol("sneppx_shared")


@functools.cache
def shared_memory() -> int:
    """The address that `sneppx_shared` is bound to. The C library frees a thread's scratch when the thread ends."""
    memory = aligned_zeros(_FIRST_SEAT + SEATS * ALIGNMENT, np.uint8)
    loader.keep_forever(memory)
    libc = ctypes.CDLL(None)
    if libc.pthread_key_create(ctypes.c_void_p(memory.ctypes.data + _SCRATCH_KEY), libc.free):
        raise OSError("no key for thread-local storage is left")
    return memory.ctypes.data


@inlined
def drop_scratch() -> None:
    key = read(_shared() + _SCRATCH_KEY)
    free(_get_own(key))
    _set_own(key, 0)


@inlined
def scratch(size: int) -> int:
    """This thread's memory, of at least `size` bytes, or 0 if there is none. Its size lies in front of it."""
    key = read(_shared() + _SCRATCH_KEY)
    block = _get_own(key)
    if block == 0 or read(block) < size:
        drop_scratch()
        block = allocate(ALIGNMENT, ALIGNMENT + size)
        if block == 0:
            return 0
        write(block, size)
        _set_own(key, block)
    return block + ALIGNMENT


@compiled
def now() -> int:
    """In nanoseconds."""
    timespec = stack_words()
    _read_clock(_MONOTONIC, timespec)
    return read(timespec) * 1_000_000_000 + read(timespec + WORD)


@inlined
def last_call_ended() -> int:
    return atomic_read(_shared() + _LAST_CALL_ENDED)


@inlined
def note_end_of_call() -> None:
    atomic_write(_shared() + _LAST_CALL_ENDED, now())


@inlined
def _seat(worker: int) -> int:
    return _shared() + _FIRST_SEAT + ALIGNMENT * worker


@inlined
def is_waiting(worker: int) -> bool:
    return atomic_read(_seat(worker)) == _WAITING


@inlined
def hand_over(worker: int, work: int) -> bool:
    """Give `work` to the helper in a seat, if there is one."""
    return compare_and_swap(_seat(worker), _WAITING, work)


@inlined
def sit_down(worker: int) -> bool:
    """False if the seat is taken, as by a helper of another device."""
    return compare_and_swap(_seat(worker), _EMPTY, _WAITING)


@inlined
def wait_for_work(worker: int, deadline: int) -> int:
    """After `sit_down`, what is handed over by the deadline, or 0. Any other thread that needs the core gets it."""
    seat = _seat(worker)
    while atomic_read(seat) == _WAITING and now() < deadline:
        yield_core()
    if compare_and_swap(seat, _WAITING, _EMPTY):
        return 0
    work = atomic_read(seat)
    atomic_write(seat, _EMPTY)
    return work
