"""Keep each compiled function on disk, as an object file.

Numba's own cache notices edits to one source file only, and loading from it starts the whole compiler. Here
the key covers every source file that the code can depend on, and a warm start only links.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numba
import platformdirs

from sneppx_kernels.runtime import IMPORTED_AT, abi, target

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"(?:from|import) sneppx_kernels([^\n(]*(?:\([^)]*\))?)")
_DIGEST_BYTES = hashlib.sha256().digest_size

_COMPILER = "arguments", "codegen", "frontend", "target"
_JAX_SIDE = {"batch", "bridge", "derivatives", "dispatch", "gpu", "handler", "kernel", "operands", "sharding", "tpu"}
_JAX_SIDE |= {"machine", "store", "trials"}
"""The modules of the runtime that tasks take nothing from."""

_OTHER_BACKENDS = "triton", "pallas", "cudnn"


def directory() -> Path:
    return Path(os.environ.get("SNEPPX_CACHE_DIR") or platformdirs.user_cache_dir("sneppx"))


def _files_named(name: str) -> list[Path]:
    """The source of the kernel's folder, or of the module in the package or its runtime, that has this name."""
    if name == "runtime" or name in _JAX_SIDE:
        return []
    folder = [file for file in _PACKAGE.glob(f"{name}/**/*.py") if not file.name.startswith(_OTHER_BACKENDS)]
    return [*folder, *_PACKAGE.glob(f"{name}.py"), *_PACKAGE.glob(f"runtime/{name}.py")]


def sources(file: Path) -> set[Path]:
    """What code in `file` can depend on: the compiler, its own kernel's folder, and all that these import."""
    names = set(_COMPILER)
    if file.is_relative_to(_PACKAGE):
        names.add(file.relative_to(_PACKAGE).parts[0])
    pending = [file, *(source for name in names for source in _files_named(name))]
    found: set[Path] = set()
    while pending:
        source = pending.pop()
        found.add(source)
        imports = " ".join(_IMPORT.findall(source.read_text(encoding="utf-8")))
        for name in set(re.findall(r"\w+", imports)) - names:
            names.add(name)
            pending += _files_named(name)
    return found


@functools.cache
def _key(file: Path) -> str:
    """A digest of everything but its arguments that decides the machine code of a function in `file`."""
    versions = numba.__version__, llvmlite.__version__, sys.version_info[:2], abi.installed_version()
    digest = hashlib.sha256(repr((versions, llvm.get_process_triple(), target.CPU, target.FEATURES)).encode())
    for source in sorted(sources(file)):
        digest.update(source.read_bytes())
        if source.stat().st_ctime > IMPORTED_AT:
            # As after an upgrade under a running notebook. Its old code must not be stored for the new source.
            digest.update(str(IMPORTED_AT).encode())
    return digest.hexdigest()[:16]


def path_of(name: str, file: Path) -> Path:
    """Where the code of a function in `file` is kept. `name` must identify the function."""
    return directory() / f"{name}-{_key(file)}.o"


def read(path: Path) -> bytes | None:
    """The object code, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[:-_DIGEST_BYTES]
        if hashlib.sha256(code).digest() == stored[-_DIGEST_BYTES:]:
            return code
    return None


def write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # A read-only cache or a full disk costs time, nothing else.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.replace(path)
