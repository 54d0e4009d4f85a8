"""Map the tensors of a safetensors file into memory. The library checks the file, but would copy each tensor."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

_DTYPES = {"BF16": jnp.bfloat16, "BOOL": np.bool_} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


class Entry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def view(self, file: np.ndarray) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        return file[self.offset : self.offset + size].view(self.dtype).reshape(self.shape)

    def map(self) -> np.ndarray:
        """A read-only mapping of its own, whose pages leave the process when the array is dropped."""
        return self.view(_map(self.path))


def _map(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def index(path: Path | str) -> dict[str, Entry]:
    path = Path(path)
    with path.open("rb") as file:
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {tensor['dtype']}")
    return {
        name: Entry(path, 8 + length + t["data_offsets"][0], np.dtype(_DTYPES[t["dtype"]]), tuple(t["shape"]))
        for name, t in header.items()
    }


def read(path: Path | str) -> dict[str, np.ndarray]:
    """Every tensor, as a read-only view of one mapping of the file."""
    entries, file = index(path), _map(Path(path))
    return {name: entry.view(file) for name, entry in entries.items()}
