"""What a GGUF file says, and where its tensors lie. The `gguf` package parses it, within limits that are set here."""

import functools
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from sneppx_jax._core.tensor_files import Entry

SUFFIX = ".gguf"
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
"""How the name ends if a model is split into several files."""

MAX_ENTRIES = 1 << 15
MAX_ITEMS = 1 << 22
MAX_HEADER_BYTES = 100_000_000
"""The most keys or tensors, items in an array, and bytes of them all. Each is far beyond any real model."""

FLOATS = ("F32", "F16", "BF16")
QUANTIZED = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "MXFP4"),
)
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # With the inputs last, as in a Hugging Face checkpoint.
    rows: Entry  # The bytes of each row. All axes but the last are joined.

    def floats(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return gguf.dequantize(self.rows.map()[rows], self.kind)


class Header(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}, and the limit is {limit:,}")


class _Reader(gguf.GGUFReader):
    """The library's reader trusts every count and length, and takes ten seconds over a large vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        if self.byte_order == "S":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        self._check_ends_within(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _check_ends_within(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError("it is truncated or damaged in its header")
        _check_count("bytes", end, MAX_HEADER_BYTES)

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count("keys", int(count), MAX_ENTRIES)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _check_count("tensors", int(count), MAX_ENTRIES)
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """The size of a value, its parts, which of them are its contents, and its types."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind = GGUFValueType(self._get(orig_offs, np.uint32).item())
        count = self._get(orig_offs + 4, np.uint64).item()
        _check_count("items in an array", count, MAX_ITEMS)
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            end, parts = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            end, parts = start + numbers.nbytes, [numbers]
        return end - orig_offs, parts, list(range(len(parts))), [GGUFValueType.ARRAY, kind]

    def _strings(self, start: int, count: int) -> tuple[int, list[Any]]:
        """Where they end, and the bytes of each."""
        data = self.data.data
        strings = []
        self._check_ends_within(start + _LENGTH.size)
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(data, start)
            start += _LENGTH.size + length
            self._check_ends_within(start + _LENGTH.size)  # Another string or a tensor's description follows.
            strings.append(data[start - length : start])
        return start, strings

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Each tensor is only located, so that it can be mapped piece by piece."""
        self.located: dict[str, Tensor] = {}
        for field in fields:
            if field.name in self.located:
                raise ValueError(f"it has the tensor {field.name} twice")
            *_, sizes, kind, offset = field.parts
            self.located[field.name] = self._locate(field.name, sizes, kind.item(), int(start_offs) + offset.item())
        self._check_only_padding_follows()

    def _check_only_padding_follows(self) -> None:
        """The format has no checksum. Only its size shows that bytes were inserted, which moves every later weight."""
        ends = [tensor.rows.end for tensor in self.located.values()]
        surplus = len(self.data) - max(ends, default=len(self.data))
        if surplus >= self.alignment:
            raise ValueError(
                f"it has {surplus:,} bytes more than its tensors take, as after a copy in text mode; download it again"
            )

    def _locate(self, name: str, sizes: np.ndarray, number: int, offset: int) -> Tensor:
        type_name = _TYPE_NAMES.get(number, number)
        if type_name not in FLOATS + QUANTIZED:
            raise ValueError(f"the tensor {name} has the unsupported type {type_name}; take a Q8_0, Q4_0 or K file")
        if not 1 <= len(sizes) <= 4 or not sizes.all():
            raise ValueError(f"the tensor {name} must have 1 to 4 axes, none of them empty")
        kind = GGMLQuantizationType(number)
        shape = tuple(reversed(sizes.tolist()))
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % block:
            raise ValueError(f"the rows of the tensor {name} are not whole blocks of {type_name}")
        in_bytes = math.prod(shape[:-1]), shape[-1] // block * block_bytes
        rows = Entry(Path(self.data.filename), offset, np.dtype(np.uint8), in_bytes)
        if rows.end > len(self.data):
            raise ValueError(f"it is truncated in the tensor {name}; download it again")
        return Tensor(kind, shape, rows)


def _has_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@functools.lru_cache(maxsize=8)
def _parse(path: Path, version: tuple[int, ...]) -> Header:
    """Loading asks for the header several times. `version` tells apart the files that have been at the path."""
    if not _has_magic(path):
        raise ValueError(f"{path} is not a GGUF file; if it is a pointer of Git LFS or a web page, download it")
    try:
        reader = _Reader(path)
        return Header({name: field.contents() for name, field in reader.fields.items()}, reader.located)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _read_one(path: Path) -> Header:
    status = path.stat()
    return _parse(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def is_gguf(source: str | Path) -> bool:
    """Whether it is a file that is named like one or, as Ollama's have no suffix, starts like one."""
    path = Path(source)
    return path.is_file() and (path.suffix.lower() == SUFFIX or _has_magic(path))


def files_of(path: Path) -> list[Path]:
    """The file itself or, if it is one part of a model, all the parts."""
    part = PART.search(path.name)
    if part is None:
        return [path]
    stem = path.name[: part.start()]
    numbers = range(1, max(1, int(part[2])) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{part[2]}{SUFFIX}") for number in numbers]


def read(path: Path) -> Header:
    """The first of a model's files has the metadata, and each has some tensors."""
    first, *others = files_of(path)
    metadata, tensors = _read_one(first)
    for other in others:
        tensors = {**tensors, **_read_one(other).tensors}
    return Header(metadata, tensors)
