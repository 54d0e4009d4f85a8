"""Turn the handler's raw addresses into the arrays and numbers that a task takes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from sneppx_kernels.runtime.native import I64, WORD, pointer

# The handler passes a table with one such entry for each operand and result.
ENTRY_DATA, ENTRY_DIMS, ENTRY_EXAMPLE, ENTRY_BYTES = range(0, 4 * WORD, WORD)

# Numba has no 16-bit floats. Arrays of these records can be sliced, and `simd` loads and stores them.
BFLOAT16 = from_dtype(np.dtype([("bfloat16", np.uint16)]))
FLOAT16 = from_dtype(np.dtype([("float16", np.uint16)]))


def array_type(dtype: np.dtype, rank: int) -> types.Array:
    """Laid out like its own slices, so that a helper is compiled once for an array and its views."""
    element = {"bfloat16": BFLOAT16, "float16": FLOAT16}.get(dtype.name) or from_dtype(dtype)
    return types.Array(element, rank, "A" if rank > 1 else "C")


def tuple_type(tree: object, leaves: Iterator[types.Type]) -> types.Type:
    """The Numba type of nested plain or named tuples."""
    if tree is None:
        return types.none
    if not isinstance(tree, tuple):
        return next(leaves)
    return types.BaseTuple.from_types([tuple_type(child, leaves) for child in tree], type(tree))


class _Reader:
    """Emits the code that reads each argument, in order."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, table: ir.Value, scratch: ir.Value, settings: ir.Value
    ) -> None:
        self.context = context
        self.builder = builder
        self.entry = table
        self.scratch_address = scratch
        self.setting_address = settings

    def word(self, address: ir.Value, offset: int = 0) -> ir.Value:
        return self.builder.load(pointer(self.builder, self.builder.add(address, I64(offset))))

    def array(self, kind: types.Array, start: ir.Value, shape: list[ir.Value], example: ir.Value) -> ir.Value:
        """Number `example` of the row-major arrays that follow each other from `start`."""
        builder = self.builder
        element = self.context.get_data_type(kind.dtype)
        strides = [I64(self.context.get_abi_sizeof(element))]
        for size in reversed(shape):
            strides.insert(0, builder.mul(strides[0], size))
        data = pointer(builder, builder.add(start, builder.mul(example, strides[0])), element)
        array = self.context.make_array(kind)(self.context, builder)
        self.context.populate_array(
            array, data=data, shape=shape, strides=strides[1:], itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    def buffer(self, kind: types.Array) -> ir.Value:
        entry = self.entry
        self.entry = self.builder.add(self.entry, I64(ENTRY_BYTES))
        dims = self.word(entry, ENTRY_DIMS)
        shape = [self.word(dims, WORD * axis) for axis in range(kind.ndim)]
        return self.array(kind, self.word(entry, ENTRY_DATA), shape, self.word(entry, ENTRY_EXAMPLE))

    def setting(self, kind: types.Number = types.int64) -> ir.Value:
        address = self.setting_address
        self.setting_address = self.builder.add(self.setting_address, I64(WORD))
        return self.builder.bitcast(self.word(address), self.context.get_value_type(kind))

    def scratch(self, kind: types.Array) -> ir.Value:
        start = self.builder.add(self.scratch_address, self.setting())
        return self.array(kind, start, [self.setting() for _ in range(kind.ndim)], I64(0))

    def tree(self, kind: types.Type, leaf: Callable[[types.Type], ir.Value]) -> ir.Value:
        if kind is types.none:
            return self.context.get_dummy_value()
        if not isinstance(kind, types.BaseTuple):
            return leaf(kind)
        return self.context.make_tuple(self.builder, kind, [self.tree(child, leaf) for child in kind])


def entry_point(task: Callable[..., None], kinds: Sequence[types.Type]) -> Callable[..., int]:
    """Wrap `task(index, operands, results, scratch, settings)`, of these types, for the handler to call."""
    everything = types.Tuple(kinds)

    @intrinsic
    def unpack(_: object, table: types.Type, scratch: types.Type, settings: types.Type) -> tuple[object, ...]:
        def lower(context: BaseContext, builder: ir.IRBuilder, _: object, addresses: Sequence[ir.Value]) -> ir.Value:
            reader = _Reader(context, builder, *addresses)
            leaves = reader.buffer, reader.buffer, reader.scratch, reader.setting
            return cgutils.make_anonymous_struct(builder, list(map(reader.tree, kinds, leaves)))

        return everything(table, scratch, settings), lower

    def entry(index: int, table: int, scratch: int, settings: int) -> int:
        task(index, *unpack(table, scratch, settings))
        return 0

    return entry
