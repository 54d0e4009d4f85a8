"""What is slow to make and is kept in the user's cache: converted models, perplexities and best settings."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

FOLDER = platformdirs.user_cache_path("sneppx-jax-benchmarks")
Value = TypeVar("Value")


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name. `write` makes it if it is missing, and if that fails nothing is kept."""
    path = FOLDER / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            draft = Path(scratch, path.name)
            write(draft)
            draft.rename(path)
    return path


def remembered(name: str, compute: Callable[[], Value]) -> Value:
    """A value that is computed once and kept as JSON."""
    path = kept(f"{name}.json", lambda draft: draft.write_text(json.dumps(compute())))
    return json.loads(path.read_text())
