"""Writing that survives a crash."""

import os
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """Write it whole or not at all."""
    write(draft := path.with_name(f".{path.name}"), data, "wb")
    draft.replace(path)


def write(path: Path, data: bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
