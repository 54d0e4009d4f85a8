"""The data of leaves: what each may hold, and how it is read from bytes and files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax import quant, tensor
from sneppx_jax._core import tensor_files
from sneppx_jax._core.checks import check_array, check_int
from sneppx_jax.graph.batch import with_batch_size
from sneppx_jax.graph.ir import BITS, Value
from sneppx_kernels.quant_matmul.layout import GROUP

Data = Array | np.ndarray | quant.QuantizedWeights
"""What a leaf holds."""

Buffer = bytes | bytearray | memoryview
AnyArray = TypeVar("AnyArray", bound=Array | np.ndarray)


def check_data(leaf: Value, data: object) -> Data:
    """Require data that is already of the leaf's type. Only a Python number is converted."""
    if leaf in leaf.graph.quantized:
        if not isinstance(data, quant.QuantizedWeights):
            raise TypeError(
                f"{leaf} stands for quantised weights and needs their scales: give it a quant.QuantizedWeights, "
                "or call the executor's set_grouped_scales"
            )
        return check_weights(leaf, data)
    if not isinstance(data, Array | np.ndarray):
        raise TypeError(f"{leaf} must be given an array, got a {type(data).__name__}")
    is_python_number = getattr(data, "weak_type", False)  # Under `jit` one arrives as a weakly typed array.
    if is_python_number and jnp.result_type(data, leaf.dtype) == leaf.dtype:
        data = data.astype(leaf.dtype)
    return _check_array(leaf, data)


def check_weights(leaf: Value, weights: quant.QuantizedWeights) -> quant.QuantizedWeights:
    if weights.bits != BITS[leaf.dtype]:
        raise TypeError(f"{leaf} was given weights of {weights.bits} bits")
    _check_shape(leaf, weights.shape)
    return weights


def _check_array(leaf: Value, array: AnyArray) -> AnyArray:
    _check_shape(leaf, array.shape)
    if array.dtype != leaf.dtype:
        raise TypeError(f"{leaf} was given an array of {array.dtype}")
    return array


def _check_shape(leaf: Value, shape: tuple[int, ...]) -> None:
    expected = leaf.shape
    if leaf.batch_axis is not None and len(shape) == leaf.ndim:
        axis, factor = leaf.batch_axis
        if shape[axis] == 0:
            raise ValueError(f"{leaf} was given an empty batch")
        expected = with_batch_size(leaf.shape, shape[axis] // factor)
    if shape != expected:
        raise ValueError(f"{leaf} was given data of shape {list(shape)}")


def _shape_of_bytes(leaf: Value, data: Buffer) -> tuple[int, ...]:
    """The leaf's shape, with the batch size that this many bytes hold."""
    if leaf.batch_axis is None:
        return leaf.shape
    if leaf.dtype == jnp.int4:
        raise TypeError(f"packed INT4 does not show the batch size of {leaf}; give it an array")
    given = memoryview(data).nbytes
    example_bytes = math.prod(with_batch_size(leaf.shape, 1)) * leaf.dtype.itemsize
    if not 0 < example_bytes <= given or given % example_bytes:
        raise ValueError(f"data has {given} bytes, but {leaf} needs a positive multiple of {example_bytes}")
    return with_batch_size(leaf.shape, given // example_bytes)


def copy_as_leaf(leaf: Value, data: Data | ArrayLike | Sequence | Buffer) -> Array:
    """Numbers or raw bytes as the leaf's type, in memory that the caller cannot change."""
    if isinstance(data, jax.core.Tracer):
        raise TypeError("data is traced; use the builder's compile under jit, grad and vmap")
    if isinstance(data, Buffer):
        shape = _shape_of_bytes(leaf, data)
        if leaf.dtype == jnp.int4:
            data = _unpack_int4(leaf, bytes(data))
        return tensor.from_buffer(data, shape, leaf.dtype)

    if isinstance(data, quant.QuantizedWeights):
        raise TypeError(f"{leaf} was given QuantizedWeights, but no node reads it as such")
    _check_shape(leaf, np.shape(data))
    if isinstance(data, Array) and data.dtype == leaf.dtype and not data.weak_type:
        return data  # JAX's arrays are immutable, so this one needs no copy.
    numbers = np.asarray(data)
    if numbers.dtype.kind in "OSU":  # Objects, bytes or strings.
        raise TypeError(f"{leaf} must be given numbers, got {numbers.dtype}")
    return tensor.from_buffer(numbers, numbers.shape, leaf.dtype)


def view_as_leaf(leaf: Value, data: np.ndarray | Buffer) -> np.ndarray:
    """The memory of `data` itself as an array of the leaf's type."""
    if isinstance(data, Buffer):
        if leaf.dtype == jnp.int4:
            raise TypeError("packed INT4 cannot be read in place; use set_input")
        shape = _shape_of_bytes(leaf, data)
        _check_bytes(leaf, memoryview(data).nbytes, needed=math.prod(shape) * leaf.dtype.itemsize)
        return np.frombuffer(data, leaf.dtype).reshape(shape)
    if not isinstance(data, np.ndarray):
        raise TypeError(f"data must be a NumPy array or a buffer, got a {type(data).__name__}; use set_input")
    return _check_array(leaf, np.asarray(data))


def from_file_tensor(leaf: Value, data: Array | np.ndarray) -> Array | np.ndarray:
    """A file's tensor: still mapped if it has the leaf's dtype, and otherwise converted."""
    if data.dtype == jnp.int8 and jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise TypeError(f"{leaf} was given int8; quantised weights need an INT8 or INT4 leaf, and their scales")
    if data.dtype == leaf.dtype:
        return _check_array(leaf, data)
    return copy_as_leaf(leaf, data)


def _check_bytes(leaf: Value, given: int, needed: int) -> None:
    if given != needed:
        raise ValueError(f"data has {given} bytes, but {leaf} needs {needed}")


def _unpack_int4(leaf: Value, packed: bytes) -> np.ndarray:
    """Two signed integers from each byte, the low half first."""
    size = math.prod(leaf.shape)
    _check_bytes(leaf, len(packed), needed=(size + 1) // 2)
    pairs = np.frombuffer(packed, np.int8)
    low = (pairs << 4) >> 4  # Shifting back down extends the sign.
    high = pairs >> 4
    return np.stack([low, high], axis=-1).ravel()[:size]


def grouped_scales(leaf: Value, group_size: int, num_groups: int, scales: ArrayLike) -> Array:
    """The kernel's scales, one for every `GROUP` inputs, from the user's, whose groups may be larger."""
    check_int(1, group_size=group_size, num_groups=num_groups)
    rows, inner = leaf.shape
    if group_size % GROUP and group_size < inner:
        raise ValueError(f"group_size must be a multiple of {GROUP}, or cover all {inner} inputs; got {group_size}")
    needed_groups = math.ceil(inner / group_size)
    if num_groups != needed_groups:
        raise ValueError(f"{inner} inputs make {needed_groups} groups of {group_size}, not {num_groups}")
    scales = np.asarray(scales)
    if scales.shape == (rows * num_groups,):
        scales = scales.reshape(rows, num_groups)
    check_array("scales", scales, "out num_groups", out=rows, num_groups=num_groups)

    group_starts = np.arange(0, inner, GROUP)
    repeated = scales[:, group_starts // group_size]
    chex.assert_shape(repeated, (rows, math.ceil(inner / GROUP)))
    dtype = jnp.bfloat16 if scales.dtype == jnp.bfloat16 else jnp.float32
    return tensor.from_buffer(repeated, repeated.shape, dtype)


class MappedFile(NamedTuple):
    """A file as it was when it was mapped."""

    path: Path
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def at(cls, filename: Path | str) -> "MappedFile":
        path = Path(filename).absolute()
        status = path.stat()
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)

    def was_rewritten(self) -> bool:
        """A mapping outlives the removal or replacement of its file, but not writing to it."""
        try:
            now = self.at(self.path)
        except FileNotFoundError:
            return False
        return now.inode == self.inode and now != self


def map_tensors(filename: Path | str) -> dict[str, np.ndarray]:
    """The tensors of a safetensors file, or the one of a `.npy` file under the file's stem, as read-only mappings."""
    path = Path(filename)
    if path.suffix.lower() != ".npy":
        return tensor_files.read(path)
    try:
        return {path.stem: np.asarray(np.lib.format.open_memmap(path, "r"))}
    except ValueError as error:
        raise ValueError(f"{path} is truncated, damaged or not a .npy file of numbers: {error}") from None
