"""Triton's interpreter on NumPy arrays, with every access checked.

Triton decides on import whether it interprets or compiles, so this module runs in a process of its own. The
interpreter of Triton 3.6 is amended where it differs from a GPU, and where it is merely slow.
"""

import dataclasses
import importlib
import os
import types

import ml_dtypes
import numpy as np

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter

builder, Handle = interpreter.interpreter_builder, interpreter.TensorHandle


class Buffer:
    """What the interpreter needs of a tensor, and which program wrote each element."""

    def __init__(self, array, writable):
        self.array, self.dtype = np.array(array, order="C"), array.dtype.name
        self.writers = np.full(array.size, -1) if writable else None

    def data_ptr(self):
        return self.array.ctypes.data


buffers = []


def reached(pointers, mask):
    """Each buffer that an access touches, with the indices in it."""
    enabled = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)  # A scalar's mask is held as integers.
    addresses, found = pointers.data[enabled].astype(np.int64), 0
    for buffer in buffers:
        offsets = addresses - buffer.data_ptr()
        offsets = offsets[(offsets >= 0) & (offsets < buffer.array.nbytes)]
        if offsets.size:
            assert not (offsets % buffer.array.itemsize).any(), "a misaligned access"
            yield buffer, offsets // buffer.array.itemsize
            found += offsets.size
        if found == addresses.size:
            return
    raise AssertionError("an access out of bounds")


def amend(owner, name):
    """Replace an attribute by a function that gets the old one first."""
    old = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **options: new(old, *args, **options))


@amend(builder, "create_masked_load")
def checked_load(load, pointers, mask, *rest):
    assert all(buffer.writers is None for buffer, _ in reached(pointers, mask)), "a result was read"
    return load(pointers, mask, *rest)


@amend(builder, "create_masked_store")
def checked_store(store, pointers, value, mask, *rest):
    for buffer, at in reached(pointers, mask):
        assert buffer.writers is not None, "an operand was written"
        assert (buffer.writers[at] < 0).all(), "an element was written twice"
        assert len(np.unique(at)) == len(at), "two lanes wrote one element"
        buffer.writers[at] = builder.grid_idx[0]
    return store(pointers, value, mask, *rest)


def widened(x):
    return Handle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32) if x.dtype.is_bf16() else x


@amend(builder, "create_dot")
def dot(multiply, a, b, *rest):
    """The interpreter would multiply the bits of a bfloat16 as integers."""
    return multiply(widened(a), widened(b), *rest)


@amend(builder, "cast_impl")
def cast(convert, x, dtype):
    """It would truncate to bfloat16, where a GPU rounds."""
    if dtype.scalar.is_bf16():
        return Handle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return convert(widened(x), dtype)


@amend(builder, "create_inline_asm")
def byte_products(_, assembly, constraints, operands, *rest):
    """It runs no assembly. This is the one instruction that the kernels use, as the PTX manual defines it."""
    assert assembly.startswith("dp4a.u32.s32 $0, $1, $2, $3")
    unsigned, signed, total = (np.ascontiguousarray(x.data, np.int32)[..., None] for x in operands)
    products = unsigned.view(np.uint8).astype(np.int32) * signed.view(np.int8)
    result = Handle(total[..., 0] + products.sum(-1, dtype=np.int32), tl.int32)
    return types.SimpleNamespace(get_result=lambda _: result)


@amend(interpreter.ScanOps, "generic_scan")
def scan(_, self, inputs):
    """In doubling steps as on a GPU, which is right only for an associative function."""
    arrays, distance = [x.handle.data.copy() for x in inputs], 1
    while distance < len(arrays[0]):
        sides = [
            self.to_tensor(np.roll(array, shift, axis=0), x.dtype)
            for shift in (distance, 0)
            for array, x in zip(arrays, inputs, strict=True)
        ]
        for array, combined in zip(arrays, self.combine_fn.fn(*sides), strict=True):
            array[distance:] = combined.handle.data[distance:]
        distance *= 2
    return [self.to_tensor(array, x.dtype) for array, x in zip(arrays, inputs, strict=True)]


# The language is patched once, instead of on every call of a function.
interpreter._patch_lang(widened)
interpreter._patch_lang(tl.standard.zeros.fn)
interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
tl.tensor.__index__ = lambda self: self.handle.data.item()  # NumPy 2.4 refuses its `int(array)`.
interpreter.GridExecutor._init_args_hst = lambda _, args, options: (args, options)
interpreter.GridExecutor._restore_args_dev = lambda *_: None


def run(module, name, programs, operands, results, constants):
    buffers[:] = [Buffer(x, False) for x in operands] + [Buffer(np.empty(*x), True) for x in results]
    with np.errstate(all="ignore"):
        getattr(importlib.import_module(module), name)[(programs,)](*buffers, **constants)
    assert all((x.writers >= 0).all() for x in buffers[len(operands) :]), "part of a result was not written"
    return [x.array for x in buffers[len(operands) :]]
