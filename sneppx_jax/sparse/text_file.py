"""From a file, which may be compressed, to its text."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from sneppx_jax._settings.graph_files import UTF_8

# Each format, by the signature that its files start with.
DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh[1-9]1AY&SY": bz2.decompress,
    rb"\xfd7zXZ\0": lzma.decompress,
}
ARCHIVES = {
    rb"PK(\x03\x04|\x05\x06)": "zip",
    rb"(?s).{257}ustar(\0| +\0)": "tar",
    rb"7z\xbc\xaf": "7z",
    rb"Rar!\x1a": "RAR",
    rb"\x28\xb5\x2f\xfd": "Zstandard",
}


def read_text(path: Path, encoding: str) -> bytes:
    """The text as UTF-8, with a line feed for every line end. It stays in bytes because Polars and SciPy take bytes."""
    data = _decompressed(path.read_bytes())
    for signature, name in ARCHIVES.items():
        if re.match(signature, data):
            raise ValueError(
                f"it is a {name} archive; unpack the graph or matrix that it holds. Compressed files are read only "
                "if they are one text in gzip, bz2 or xz, and a spreadsheet must be saved as CSV"
            )
    if encoding != UTF_8 or not data.isascii():
        try:
            data = data.decode(encoding).encode()
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"{error}; save it as UTF-8 text, or pass its encoding (--encoding)") from None
    if b"\0" in data:
        raise ValueError("it holds NUL bytes; save it as UTF-8 text, or pass its encoding (--encoding)")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _decompressed(data: bytes) -> bytes:
    for signature, decompress in DECOMPRESSORS.items():
        if re.match(signature, data):
            try:
                return decompress(data)
            except (EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise ValueError(f"the compressed file is cut short or damaged: {error}") from None
    return data
