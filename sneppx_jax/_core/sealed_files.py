"""Files that hold a JSON document and its arrays, sealed with a kind, a version and a checksum.

Each is a safetensors file, so reading one runs no code. Its metadata has one entry, "sneppx", which is the seal as
JSON. The document is the tensor of that name. An array whose dtype safetensors lacks is stored as its bytes.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import ArrayLike

from sneppx_jax._core import tensor_files
from sneppx_jax._core.writing import replace_users_file

Json = Any
Arrays = dict[str, np.ndarray]

_SEAL = "sneppx"
_DOCUMENT = "document"


class Format(NamedTuple):
    """One kind of file."""

    kind: str  # The part of the library whose `load` opens it, such as "sx.graph".
    version: int  # The one that is written, and the latest that is read.

    def write(self, path: Path | str, document: Json, arrays: Mapping[str, ArrayLike]) -> None:
        """Write the file whole, or else leave what was at `path` as it is."""
        contents = {name: _as_numbers(name, array) for name, array in arrays.items()}
        contents[_DOCUMENT] = np.frombuffer(json.dumps(document).encode(), np.uint8)
        as_bytes = {name: x.dtype.name for name, x in contents.items() if not tensor_files.is_storable(x.dtype)}
        seal = {"kind": self.kind, "version": self.version, "as_bytes": as_bytes, "crc32": _checksum(contents)}
        tensors = {name: x[..., None].view(np.uint8) if name in as_bytes else x for name, x in contents.items()}
        replace_users_file(path, safetensors.numpy.save(tensors, {_SEAL: json.dumps(seal)}))

    @contextlib.contextmanager
    def read(self, path: Path | str) -> Iterator[tuple[Json, Arrays]]:
        """Yield the document and copies of the arrays. An error in the block is reported as a fault of the file."""
        path = Path(path).expanduser()
        tensors = tensor_files.read(path)
        seal = self._read_seal(path)
        with _faults_of(f"{path} is damaged"):
            for name, dtype in seal["as_bytes"].items():
                tensors[name] = tensors[name].view(dtype).squeeze(-1)
            arrays = {name: _as_numbers(name, tensor).copy() for name, tensor in tensors.items()}
            if _checksum(arrays) != seal["crc32"]:
                raise ValueError("its checksum does not match its contents")
        with _faults_of(f"{path} is not a valid file of {self.kind}"):
            document = json.loads(arrays.pop(_DOCUMENT).tobytes())
            yield document, arrays

    def _read_seal(self, path: Path) -> Json:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if _SEAL not in metadata:
            raise ValueError(f"{path} is a safetensors file, but not one that {self.kind} saved")
        with _faults_of(f"{path} is damaged"):
            seal = json.loads(metadata[_SEAL])
            kind, version = seal["kind"], seal["version"]
            if not isinstance(version, int) or version < 1:
                raise ValueError(f"its format version is {version!r}")
        if kind != self.kind:
            raise ValueError(f"{path} was saved by {kind!r:.40}, so {self.kind}.load cannot open it")
        if version > self.version:
            raise ValueError(
                f"{path} has format version {version}, and this sneppx-jax reads up to {self.version}; upgrade it"
            )
        return seal


@contextlib.contextmanager
def _faults_of(subject: str) -> Iterator[None]:
    """Turn what JSON of the wrong form raises into one line about the file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{subject}: it lacks {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{subject}: {error}") from None


def _as_numbers(name: str, array: ArrayLike) -> np.ndarray:
    """In row-major order and this machine's byte order, which safetensors takes for granted."""
    numbers = np.asarray(array)
    if not jnp.issubdtype(numbers.dtype, jnp.number) and numbers.dtype != bool:
        raise TypeError(f"{name} must be an array of numbers, got {numbers.dtype}")
    return np.asarray(numbers, numbers.dtype.newbyteorder("="), order="C")


def _checksum(arrays: Arrays) -> int:
    """Of each array's name, dtype, shape and bytes."""
    crc = 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc
