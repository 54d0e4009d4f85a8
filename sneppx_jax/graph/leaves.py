"""The data of leaves: what each may hold, and how it is read from bytes and files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sneppx_jax import _safetensors, quant, tensor
from sneppx_jax._checks import check_array, check_int
from sneppx_jax.graph.ir import BITS, Value
from sneppx_kernels.quant_matmul.layout import GROUP


def check_data(leaf: Value, data: Any) -> Any:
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
    if getattr(data, "weak_type", False) and jnp.result_type(data, leaf.dtype) == leaf.dtype:
        data = data.astype(leaf.dtype)
    return _check_array(leaf, data)


def check_weights(leaf: Value, weights: quant.QuantizedWeights) -> quant.QuantizedWeights:
    if weights.bits != BITS[leaf.dtype]:
        raise TypeError(f"{leaf} was given weights of {weights.bits} bits")
    _check_shape(leaf, weights.shape)
    return weights


def _check_array(leaf: Value, array: Any) -> Any:
    _check_shape(leaf, array.shape)
    if array.dtype != leaf.dtype:
        raise TypeError(f"{leaf} was given an array of {array.dtype}")
    return array


def _check_shape(leaf: Value, shape: tuple[int, ...]) -> None:
    if shape != leaf.shape:
        raise ValueError(f"{leaf} was given data of shape {list(shape)}")


def converted(leaf: Value, data: Any) -> Array:
    """Numbers or raw bytes as the leaf's type, in memory that the caller cannot change."""
    if isinstance(data, jax.core.Tracer):
        raise TypeError("data is traced; use the builder's compile under jit, grad and vmap")
    if isinstance(data, bytes | bytearray | memoryview):
        data = _nibbles(leaf, bytes(data)) if leaf.dtype == jnp.int4 else data
    else:
        _check_shape(leaf, np.shape(data))
        if isinstance(data, Array) and data.dtype == leaf.dtype and not data.weak_type:
            return data
        if (data := np.asarray(data)).dtype.kind in "OSU":
            raise TypeError(f"{leaf} must be given numbers, got {data.dtype}")
    return tensor.from_buffer(data, leaf.shape, leaf.dtype)


def viewed(leaf: Value, data: Any) -> np.ndarray:
    """The memory of `data` itself as an array of the leaf's type."""
    if isinstance(data, bytes | bytearray | memoryview):
        if leaf.dtype == jnp.int4:
            raise TypeError("packed INT4 cannot be read in place; use set_input")
        if (given := memoryview(data).nbytes) != (needed := math.prod(leaf.shape) * leaf.dtype.itemsize):
            raise ValueError(f"data has {given} bytes, but {leaf} needs {needed}")
        return np.frombuffer(data, leaf.dtype).reshape(leaf.shape)
    if not isinstance(data, np.ndarray):
        raise TypeError(f"data must be a NumPy array or a buffer, got a {type(data).__name__}; use set_input")
    return _check_array(leaf, np.asarray(data))


def stored(leaf: Value, data: np.ndarray) -> Any:
    """A file's tensor: still mapped if it has the leaf's dtype, and otherwise converted."""
    if data.dtype == jnp.int8 and jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise TypeError(f"{leaf} was given int8; quantised weights need an INT8 or INT4 leaf, and their scales")
    return _check_array(leaf, data) if data.dtype == leaf.dtype else converted(leaf, data)


def _nibbles(leaf: Value, packed: bytes) -> np.ndarray:
    """Two signed integers from each byte, the low half first."""
    size, pairs = math.prod(leaf.shape), np.frombuffer(packed, np.int8)
    if len(pairs) != -(-size // 2):
        raise ValueError(f"data has {len(pairs)} bytes, but {leaf} needs {-(-size // 2)}")
    return np.stack([pairs << 4 >> 4, pairs >> 4], -1).ravel()[:size]


def grouped_scales(leaf: Value, group_size: int, num_groups: int, scales: Any) -> Array:
    """Scales for groups of any size that the kernel's groups fit into, as one for each of the kernel's."""
    check_int(1, group_size=group_size, num_groups=num_groups)
    rows, inner = leaf.shape
    if group_size % GROUP and group_size < inner:
        raise ValueError(f"group_size must be a multiple of {GROUP}, or cover all {inner} inputs; got {group_size}")
    if num_groups != -(-inner // group_size):
        raise ValueError(f"{inner} inputs make {-(-inner // group_size)} groups of {group_size}, not {num_groups}")
    scales = np.asarray(scales)
    scales = scales.reshape(rows, num_groups) if scales.shape == (rows * num_groups,) else scales
    check_array("scales", scales, "out num_groups", out=rows, num_groups=num_groups)
    repeated = scales[:, np.arange(0, inner, GROUP) // group_size]
    return tensor.from_buffer(repeated, repeated.shape, jnp.bfloat16 if scales.dtype == jnp.bfloat16 else jnp.float32)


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


def mapped(filename: Path | str) -> dict[str, np.ndarray]:
    """The tensors of a safetensors file, or the one of a `.npy` file under the file's stem, as read-only mappings."""
    path = Path(filename)
    if path.suffix.lower() != ".npy":
        return _safetensors.read(path)
    try:
        return {path.stem: np.asarray(np.lib.format.open_memmap(path, "r"))}
    except ValueError as error:
        raise ValueError(f"{path} is truncated, damaged or not a .npy file of numbers: {error}") from None
