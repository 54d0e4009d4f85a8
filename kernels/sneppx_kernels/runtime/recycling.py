"""Keep the large blocks that XLA frees, and hand them out again.

XLA allocates a program's temporaries and results anew for each call, and glibc gives large blocks straight back to the
system, so every step pays for page faults. `mallopt` cannot cure that: a thread that is running already never keeps a
block above 64 MB, and aligned blocks fragment the heap until it holds several copies of each.

So jaxlib's calls of the allocator come here. Every block is still the C library's own, and anyone may free it. Its last
word holds a mark, since a block that was allocated in another way would be kept and never asked for.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import jaxlib
import numpy as np

from sneppx_kernels.runtime import elf, loader
from sneppx_kernels.runtime.call_frame import HUGE_PAGE, MADV_HUGEPAGE, madvise
from sneppx_kernels.runtime.native import WORD, atomic_write, c_function, compare_and_swap, read, symbol, write
from sneppx_kernels.runtime.target import inlined

SMALLEST = 128 << 10
"""glibc keeps smaller blocks itself."""

SLACK = 256 << 20
"""Bytes that may stay while a block of another size is allocated, so that programs can take turns."""

_CAPACITY = 1024
_MARK = 0x534E45505058

# The store: a lock, the most bytes to keep, the bytes and the number of blocks kept, and their addresses, oldest first.
_LOCK, _LIMIT, _BYTES, _COUNT, _BLOCKS = range(0, 5 * WORD, WORD)

_store = symbol("sneppx_store")
_libc_malloc, _libc_free = c_function("malloc", 1), c_function("free", 1)
_size_of = c_function("malloc_usable_size", 1)
_libc_aligned_alloc, _libc_posix_memalign = c_function("aligned_alloc", 2), c_function("posix_memalign", 3)


@inlined
def _try_lock() -> bool:
    """No thread ever waits: one that finds the store in use goes to the C library."""
    return compare_and_swap(_store() + _LOCK, 0, 1)


@inlined
def _unlock() -> None:
    atomic_write(_store() + _LOCK, 0)


@inlined
def _remove(index: int) -> int:
    blocks = _store() + _BLOCKS
    block = read(blocks + WORD * index)
    count = read(_store() + _COUNT) - 1
    for later in range(index, count):
        write(blocks + WORD * later, read(blocks + WORD * (later + 1)))
    write(_store() + _COUNT, count)
    write(_store() + _BYTES, read(_store() + _BYTES) - _size_of(block))
    return block


@inlined
def _shrink_to(size: int) -> None:
    while read(_store() + _BYTES) > size or read(_store() + _COUNT) == _CAPACITY:
        _libc_free(_remove(0))


@inlined
def _take(alignment: int, size: int) -> int:
    """The newest block that fits closely, or 0. If there is none, as many bytes are released as will be allocated."""
    if not _try_lock():
        return 0
    for index in range(read(_store() + _COUNT) - 1, -1, -1):
        block = read(_store() + _BLOCKS + WORD * index)
        if block & (alignment - 1) == 0 and WORD <= _size_of(block) - size <= size // 16:
            _remove(index)
            _unlock()
            return block
    rest = read(_store() + _BYTES) - size
    _shrink_to(rest if rest > SLACK else SLACK)
    _unlock()
    return 0


@inlined
def _is_large(size: int) -> bool:
    return SMALLEST <= size <= read(_store() + _LIMIT)


@inlined
def _prepared(block: int) -> int:
    """Mark the block, and ask for huge pages within it. A KV cache is read much faster from those."""
    if block:
        end = block + _size_of(block)
        start = (block + HUGE_PAGE - 1) & -HUGE_PAGE
        if end - start >= 2 * HUGE_PAGE:
            madvise(start, (end - start) & -HUGE_PAGE, MADV_HUGEPAGE)
        write(end - WORD, block ^ _MARK)
    return block


def _posix_memalign(result: int, alignment: int, size: int) -> int:
    if not _is_large(size):
        return _libc_posix_memalign(result, alignment, size)
    block = _take(alignment, size)
    if block == 0:
        error = _libc_posix_memalign(result, alignment, size + WORD) & 0xFFFFFFFF  # It returns a C int.
        if error:
            return error
        block = read(result)
    write(result, _prepared(block))
    return 0


def _aligned_alloc(alignment: int, size: int) -> int:
    if not _is_large(size):
        return _libc_aligned_alloc(alignment, size)
    return _prepared(_take(alignment, size) or _libc_aligned_alloc(alignment, size + WORD * alignment))


def _malloc(size: int) -> int:
    if not _is_large(size):
        return _libc_malloc(size)
    return _prepared(_take(1, size) or _libc_malloc(size + WORD))


def _free(block: int) -> int:
    size = _size_of(block)
    if not (_is_large(size) and read(block + size - WORD) == block ^ _MARK and _try_lock()):
        _libc_free(block)
        return 0
    limit = read(_store() + _LIMIT)
    _shrink_to(limit - size if limit > size else 0)
    count = read(_store() + _COUNT)
    write(_store() + _BLOCKS + WORD * count, block)
    write(_store() + _COUNT, count + 1)
    write(_store() + _BYTES, read(_store() + _BYTES) + size)
    _unlock()
    return 0


def _set_limit(limit: int) -> int:
    while not _try_lock():
        pass
    write(_store() + _LIMIT, limit)
    _shrink_to(limit)
    _unlock()
    return 0


def _calls_glibc(slots: dict[str, ctypes.c_void_p]) -> bool:
    """Not so under tcmalloc, which keeps large blocks itself, or jemalloc, whose sizes are too coarse to fit."""
    if "free" not in slots or "posix_memalign" not in slots:
        return False
    glibc_free = ctypes.cast(ctypes.CDLL("libc.so.6").free, ctypes.c_void_p)
    return slots["free"].value == glibc_free.value


@functools.cache
def _install() -> int | None:
    """The address of `_set_limit`, or None if jaxlib's calls cannot be redirected here."""
    slots = elf.call_slots(Path(jaxlib.__file__).with_name("libjax_common.so"))
    if not _calls_glibc(slots):
        return None
    store = np.zeros(_BLOCKS // WORD + _CAPACITY, np.int64)
    loader.keep_forever(store)

    def load(function: Callable[..., int]) -> int:
        return loader.link(loader.object_code(function.__name__.lstrip("_"), function), sneppx_store=store.ctypes.data)

    for function in (_malloc, _posix_memalign, _aligned_alloc, _free):
        name = function.__name__.lstrip("_")
        if name in slots:
            slots[name].value = load(function)
    return load(_set_limit)


def keep_at_most(limit: int) -> bool:
    """Keep up to `limit` freed bytes from now on. False if that cannot be done here."""
    address = _install()
    if address is None:
        return False
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(limit)
    return True
