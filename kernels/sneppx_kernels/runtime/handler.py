"""The XLA custom-call handler: a parallel loop over a kernel's tasks, on XLA's own thread pool.

The same machine code serves every kernel; the linker binds `sneppx_slot` to the kernel's `Slot`.
"""

import ctypes
import functools

from sneppx_kernels.runtime import abi, jobs, loader, threads
from sneppx_kernels.runtime.call_frame import PLAN_COST, PLAN_TASKS, examples_of, failed, plan_of, request_huge_pages
from sneppx_kernels.runtime.native import (
    atomic_read,
    c_function,
    c_string,
    call_xla,
    read,
    read32,
    stack_words,
    symbol,
    write32,
)
from sneppx_kernels.runtime.target import inlined

COST_PER_THREAD = 2_000_000
"""Floating-point operations that pay for waking one more thread."""

COST_OF_HANDING_OVER = 1_000_000
"""Those that pay for sharing a call with a helper that is waiting already."""

_SLOT_TASK, _SLOT_ERROR = loader.Slot.task.offset, loader.Slot.error.offset
_MAJOR, _MINOR = abi.installed_version()

_sleep = c_function("usleep", 1)
_slot = symbol("sneppx_slot")
_out_of_memory = c_string("sneppx: no memory for a kernel's scratch space")


@inlined
def _workers(frame: int, tasks: int, cost: int) -> int:
    wanted = cost // COST_PER_THREAD
    if wanted < 2 and cost >= COST_OF_HANDING_OVER and threads.is_waiting(1):
        wanted = 2
    if wanted < 2 or tasks < 2:
        return 1
    api = read(frame + abi.FRAME_API)
    pool_size = stack_words()
    if failed(api, call_xla(read(api + abi.API_COUNT_THREADS), read(frame + abi.FRAME_CONTEXT), pool_size)):
        return 1
    return max(1, min(min(wanted, tasks), min(read(pool_size), threads.SEATS)))


def _handle(frame: int) -> int:
    """What XLA calls. Returns an error, or 0."""
    extension = read(frame + abi.FRAME_EXTENSION)
    if extension and read32(extension + abi.EXTENSION_TYPE) == abi.METADATA_EXTENSION:
        metadata = read(extension + abi.EXTENSION_METADATA)
        write32(metadata + abi.METADATA_MAJOR, _MAJOR)
        write32(metadata + abi.METADATA_MINOR, _MINOR)
        write32(metadata + abi.METADATA_TRAITS, 0)
        return 0

    create_error = read(read(frame + abi.FRAME_API) + abi.API_CREATE_ERROR)
    while not atomic_read(_slot() + _SLOT_TASK):  # The task is still being compiled.
        message = atomic_read(_slot() + _SLOT_ERROR)
        if message:
            return call_xla(create_error, message, abi.INTERNAL)
        _sleep(1000)

    request_huge_pages(frame)
    examples = examples_of(frame)
    tasks = examples * read(plan_of(frame) + PLAN_TASKS)
    workers = _workers(frame, tasks, examples * read(plan_of(frame) + PLAN_COST))
    if not jobs.run_tasks(frame, read(_slot() + _SLOT_TASK), tasks, workers):
        return call_xla(create_error, _out_of_memory(), abi.RESOURCE_EXHAUSTED)
    return 0


@functools.cache
def _shared_code() -> tuple[bytes, dict[str, int]]:
    """The handler's object code, and the addresses that every copy of it shares."""
    shared = threads.shared_memory()
    helper = loader.link(loader.object_code("helper", jobs.helper), sneppx_shared=shared)
    return loader.object_code("handler", _handle), {"sneppx_shared": shared, "sneppx_helper": helper}


def handler_for(slot: loader.Slot) -> int:
    """The address of a handler that runs the task in `slot`."""
    loader.keep_forever(slot)
    code, addresses = _shared_code()
    return loader.link(code, sneppx_slot=ctypes.addressof(slot), **addresses)
