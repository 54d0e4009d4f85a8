"""Map the tensors of a safetensors file into memory. The library checks the file, but would copy each tensor."""

import contextlib
import json
import math
from pathlib import Path
from typing import NamedTuple, TypedDict

import jax.numpy as jnp
import numpy as np
import safetensors

_MAX_HEADER = 100_000_000  # The library's limit.
_DTYPES = {
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}


def is_storable(dtype: np.dtype) -> bool:
    """Whether a file can hold this dtype, so that it is read here again."""
    return dtype in _DTYPES.values()


class _Description(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


class Entry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def view(self, file: np.ndarray) -> np.ndarray:
        return file[self.offset : self.end].view(self.dtype).reshape(self.shape)

    def map(self) -> np.ndarray:
        """A read-only mapping of its own, whose pages leave the process when the array is dropped."""
        return self.view(_map(self.path))


def _map(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _header(path: Path) -> tuple[int, dict[str, _Description]]:
    """Where the tensors start, and their descriptions."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _MAX_HEADER)))
    return 8 + length, {name: tensor for name, tensor in header.items() if name != "__metadata__"}


def _fault(path: Path) -> str:
    """The library does not say where a file was cut."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        start, header = _header(path)
        ends = sorted((start + tensor["data_offsets"][1], name) for name, tensor in header.items())
        if lost := [name for end, name in ends if end > path.stat().st_size]:
            return f"is truncated in the tensor {lost[0]}"
    return "is damaged or not a safetensors file"


def index(path: Path | str) -> dict[str, Entry]:
    path = Path(path)
    try:
        with path.open("rb"):  # For Python's error, which names the file.
            safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_fault(path)}: {error}") from None
    start, header = _header(path)
    entries = {}
    for name, tensor in header.items():
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {tensor['dtype']}")
        offset = start + tensor["data_offsets"][0]
        entries[name] = Entry(path, offset, np.dtype(_DTYPES[tensor["dtype"]]), tuple(tensor["shape"]))
    return entries


def read(path: Path | str) -> dict[str, np.ndarray]:
    """Every tensor, as a read-only view of one mapping of the file."""
    entries = index(path)
    file = _map(Path(path))
    return {name: entry.view(file) for name, entry in entries.items()}
