"""What compiled code reads from the frame that XLA passes to a custom call."""

import mmap

from sneppx_kernels.runtime import abi
from sneppx_kernels.runtime.arguments import ENTRY_BYTES, ENTRY_DATA, ENTRY_DIMS, ENTRY_EXAMPLE
from sneppx_kernels.runtime.host import ALIGNMENT
from sneppx_kernels.runtime.native import WORD, c_function, call_xla, read, read32, write
from sneppx_kernels.runtime.target import compiled, inlined

# The plan is the call's one attribute, an array of words.
PLAN_BATCH_RANK, PLAN_TASKS, PLAN_COST, PLAN_SCRATCH_BYTES, PLAN_SETTINGS = range(0, 5 * WORD, WORD)

HUGE_PAGE = 2 << 20
MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", 0)
madvise = c_function("madvise", 3)


@inlined
def _aligned(size: int, alignment: int) -> int:
    return (size + alignment - 1) & -alignment


@inlined
def plan_of(frame: int) -> int:
    return read(read(read(frame + abi.FRAME_ATTRIBUTES)) + abi.ARRAY_DATA)


@inlined
def _result(frame: int, index: int) -> int:
    return read(read(frame + abi.FRAME_RESULTS) + WORD * index)


@inlined
def table_bytes(frame: int) -> int:
    buffers = read(frame + abi.FRAME_OPERAND_COUNT) + read(frame + abi.FRAME_RESULT_COUNT)
    return _aligned(ENTRY_BYTES * buffers, ALIGNMENT)


@inlined
def _count(buffer: int, axes: int) -> int:
    """The product of a buffer's first `axes` dimensions."""
    count = 1
    for axis in range(axes):
        count *= read(read(buffer + abi.BUFFER_DIMS) + WORD * axis)
    return count


@inlined
def examples_of(frame: int) -> int:
    return _count(_result(frame, 0), read(plan_of(frame) + PLAN_BATCH_RANK))


@compiled
def locate(frame: int, example: int, table: int) -> None:
    """Write where one example of the batch lies in each buffer. A shorter batch axis holds copies of one array."""
    operands = read(frame + abi.FRAME_OPERAND_COUNT)
    batch_rank = read(plan_of(frame) + PLAN_BATCH_RANK)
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


@inlined
def failed(api: int, error: int) -> bool:
    if error:
        call_xla(read(api + abi.API_DESTROY_ERROR), error)
    return error != 0


@compiled
def request_huge_pages(frame: int) -> None:
    """Faulting in a large, fresh result 4 kB at a time can cost more than computing it.

    The advice is rounded outwards, since XLA cuts a program's temporaries from one fresh block.
    """
    for i in range(read(frame + abi.FRAME_RESULT_COUNT)):
        buffer = _result(frame, i)
        data = read(buffer + abi.BUFFER_DATA)
        dtype = read32(buffer + abi.BUFFER_DTYPE)
        item_bytes = abi.ITEM_BYTES[dtype] if 0 <= dtype < len(abi.ITEM_BYTES) else 1
        size = item_bytes * _count(buffer, read(buffer + abi.BUFFER_RANK))
        start = data & -HUGE_PAGE
        if MADV_HUGEPAGE and size >= HUGE_PAGE // 2:
            madvise(start, _aligned(data + size, HUGE_PAGE) - start, MADV_HUGEPAGE)
