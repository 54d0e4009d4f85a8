"""The XLA custom-call handler: a parallel loop over a kernel's tasks, on XLA's own thread pool.

The same machine code serves every kernel; the linker binds `sneppx_slot` to the kernel's `Slot`. Each thread
starts on its own run of the tasks, whose data the kernel before has likely left in its cache, and then takes from the
others' runs. So the call never waits for a helper to start.
"""

import mmap

from sneppx_kernels.runtime import abi
from sneppx_kernels.runtime.arguments import ENTRY_BYTES, ENTRY_DATA, ENTRY_DIMS, ENTRY_EXAMPLE
from sneppx_kernels.runtime.loader import Slot
from sneppx_kernels.runtime.native import (
    WORD,
    atomic_add,
    atomic_read,
    c_function,
    c_string,
    call,
    call_xla,
    read,
    read32,
    stack_words,
    symbol,
    write,
    write32,
)
from sneppx_kernels.runtime.target import compiled, inlined

# The plan is the call's one attribute, an array of words.
PLAN_BATCH_RANK, PLAN_TASKS, PLAN_COST, PLAN_SCRATCH_BYTES, PLAN_SETTINGS = range(0, 5 * WORD, WORD)

_SLOT_TASK, _SLOT_ERROR = Slot.task.offset, Slot.error.offset

# A helper may start after the call has returned, so the job record is freed by its last owner.
# A counter of the tasks taken from each run follows it, each in a cache line of its own.
_DONE, _TOTAL, _WORKERS, _OWNERS, _HELPERS_STARTED, _FRAME, _BODY, _MEMORY, _COUNTERS = range(0, 9 * WORD, WORD)

ALIGNMENT = 64
COST_PER_THREAD = 2_000_000
"""Floating-point operations that pay for waking one more thread."""

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", 0)
_MAJOR, _MINOR = abi.installed_version()

_allocate, _free = c_function("aligned_alloc", 2), c_function("free", 1)
_advise, _yield = c_function("madvise", 3), c_function("sched_yield", 0)
_sleep = c_function("usleep", 1)
_slot, _helper_address = symbol("sneppx_slot"), symbol("sneppx_helper")
_out_of_memory = c_string("sneppx: no memory for a kernel's scratch space")


@inlined
def _aligned(size: int, alignment: int) -> int:
    return (size + alignment - 1) & -alignment


@inlined
def _plan(frame: int) -> int:
    return read(read(read(frame + abi.FRAME_ATTRIBUTES)) + abi.ARRAY_DATA)


@inlined
def _result(frame: int, index: int) -> int:
    return read(read(frame + abi.FRAME_RESULTS) + WORD * index)


@inlined
def _table_bytes(frame: int) -> int:
    buffers = read(frame + abi.FRAME_OPERAND_COUNT) + read(frame + abi.FRAME_RESULT_COUNT)
    return _aligned(ENTRY_BYTES * buffers, ALIGNMENT)


@inlined
def _worker_bytes(frame: int) -> int:
    return _table_bytes(frame) + read(_plan(frame) + PLAN_SCRATCH_BYTES)


@inlined
def _count(buffer: int, axes: int) -> int:
    """The product of a buffer's first `axes` dimensions."""
    count = 1
    for axis in range(axes):
        count *= read(read(buffer + abi.BUFFER_DIMS) + WORD * axis)
    return count


@compiled
def _locate(frame: int, example: int, table: int) -> None:
    """Write where one example of the batch lies in each buffer. A shorter batch axis holds copies of one array."""
    operands = read(frame + abi.FRAME_OPERAND_COUNT)
    batch_rank = read(_plan(frame) + PLAN_BATCH_RANK)
    batch = read(_result(frame, 0) + abi.BUFFER_DIMS)
    for i in range(operands + read(frame + abi.FRAME_RESULT_COUNT)):
        buffer = read(read(frame + abi.FRAME_OPERANDS) + WORD * i) if i < operands else _result(frame, i - operands)
        dims = read(buffer + abi.BUFFER_DIMS)
        rest = example
        index = 0
        stride = 1
        for axis in range(batch_rank - 1, -1, -1):
            size = read(batch + WORD * axis)
            own = read(dims + WORD * axis)
            if own == size:
                index += rest % size * stride
            stride *= own
            rest //= size
        entry = table + ENTRY_BYTES * i
        write(entry + ENTRY_DATA, read(buffer + abi.BUFFER_DATA))
        write(entry + ENTRY_DIMS, dims + WORD * batch_rank)
        write(entry + ENTRY_EXAMPLE, index)


@compiled
def _work(job: int, worker: int) -> None:
    """Run tasks until none is left. The frame is touched only while a task is held, which keeps it alive."""
    total = read(job + _TOTAL)
    workers = read(job + _WORKERS)
    located = -1
    done = 0
    for step in range(workers):
        run = (worker + step) % workers
        while True:
            task = total * run // workers + atomic_add(job + _COUNTERS + ALIGNMENT * run, 1)
            if task >= total * (run + 1) // workers:
                break
            frame = read(job + _FRAME)
            plan = _plan(frame)
            table = read(job + _MEMORY) + worker * _worker_bytes(frame)
            example, index = divmod(task, read(plan + PLAN_TASKS))
            if example != located:
                _locate(frame, example, table)
                located = example
            call(read(job + _BODY), index, table, table + _table_bytes(frame), plan + PLAN_SETTINGS)
            done += 1
    atomic_add(job + _DONE, done)


@inlined
def _release(job: int) -> None:
    if atomic_add(job + _OWNERS, -1) == 1:
        _free(job)


@inlined
def _failed(api: int, error: int) -> bool:
    if error:
        call_xla(read(api + abi.API_DESTROY_ERROR), error)
    return error != 0


@compiled
def _request_huge_pages(frame: int) -> None:
    """Faulting in a large, fresh result 4 kB at a time can cost more than computing it.

    The advice is rounded outwards, since XLA cuts a program's temporaries from one fresh block.
    """
    for i in range(read(frame + abi.FRAME_RESULT_COUNT)):
        buffer = _result(frame, i)
        data = read(buffer + abi.BUFFER_DATA)
        dtype = read32(buffer + abi.BUFFER_DTYPE)
        item_bytes = abi.ITEM_BYTES[dtype] if 0 <= dtype < len(abi.ITEM_BYTES) else 1
        size = item_bytes * _count(buffer, read(buffer + abi.BUFFER_RANK))
        start = data & -_HUGE_PAGE
        if size >= _HUGE_PAGE // 2:
            _advise(start, _aligned(data + size, _HUGE_PAGE) - start, _MADV_HUGEPAGE)


def helper(job: int) -> int:
    """What a thread of XLA's pool runs."""
    _work(job, 1 + atomic_add(job + _HELPERS_STARTED, 1))
    _release(job)
    return 0


def handler(frame: int) -> int:
    """What XLA calls. Returns an error, or 0."""
    extension = read(frame + abi.FRAME_EXTENSION)
    if extension and read32(extension + abi.EXTENSION_TYPE) == abi.METADATA_EXTENSION:
        metadata = read(extension + abi.EXTENSION_METADATA)
        write32(metadata + abi.METADATA_MAJOR, _MAJOR)
        write32(metadata + abi.METADATA_MINOR, _MINOR)
        write32(metadata + abi.METADATA_TRAITS, 0)
        return 0

    api = read(frame + abi.FRAME_API)
    while not atomic_read(_slot() + _SLOT_TASK):
        message = atomic_read(_slot() + _SLOT_ERROR)
        if message:
            return call_xla(read(api + abi.API_CREATE_ERROR), message, abi.INTERNAL)
        _sleep(1000)

    context = read(frame + abi.FRAME_CONTEXT)
    plan = _plan(frame)
    examples = _count(_result(frame, 0), read(plan + PLAN_BATCH_RANK))
    total = examples * read(plan + PLAN_TASKS)
    workers = max(1, min(total, examples * read(plan + PLAN_COST) // COST_PER_THREAD))
    if workers > 1:
        threads = stack_words()
        _failed(api, call_xla(read(api + abi.API_COUNT_THREADS), context, threads))
        workers = max(1, min(workers, read(threads)))

    job = _allocate(ALIGNMENT, _COUNTERS + ALIGNMENT * workers)
    memory = _allocate(ALIGNMENT, workers * _worker_bytes(frame))
    if job == 0 or memory == 0:
        _free(job)
        _free(memory)
        return call_xla(read(api + abi.API_CREATE_ERROR), _out_of_memory(), abi.RESOURCE_EXHAUSTED)
    if _MADV_HUGEPAGE:
        _request_huge_pages(frame)

    for run in range(workers):
        write(job + _COUNTERS + ALIGNMENT * run, 0)
    for counter in (_DONE, _HELPERS_STARTED):
        write(job + counter, 0)
    write(job + _WORKERS, workers)
    write(job + _TOTAL, total)
    write(job + _OWNERS, workers)
    write(job + _FRAME, frame)
    write(job + _BODY, read(_slot() + _SLOT_TASK))
    write(job + _MEMORY, memory)
    for _ in range(workers - 1):
        if _failed(api, call_xla(read(api + abi.API_SCHEDULE), context, _helper_address(), job)):
            _release(job)
    _work(job, 0)
    while atomic_read(job + _DONE) < total:
        _yield()
    _free(memory)
    _release(job)
    return 0
