"""Keep XLA's compiled programs between commands, which halves the wait for a first step or token.

JAX writes an entry in place, KEY-cache first and then KEY-atime, and never writes it again. Ctrl-C or a full disk
would leave one that warns at every later start, so such entries are removed here.
"""

import contextlib
import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

import filelock
import jax

from sneppx_kernels.runtime import cache, target

MAX_BYTES = 1 << 30
_ATIME_BYTES = 8
_CACHE_WARNING = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([^']*)'")


def _folder() -> Path:
    """Machines that share a home may differ, so each processor has its own."""
    processor = hashlib.sha256(f"{target.CPU}{target.FEATURES}".encode()).hexdigest()[:16]
    return cache.directory() / f"xla-{processor}"


def keep() -> None:
    """Unless the user has chosen a place."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = _folder()
    with contextlib.suppress(OSError):  # A read-only cache costs time, nothing else.
        folder.mkdir(parents=True, exist_ok=True)
        _drop_unfinished(folder)
        _mend_on_warnings(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def stop_keeping() -> None:
    """For many hosts. Only the first would write, and the others would then compile while it waits for them."""
    if jax.config.values["jax_compilation_cache_dir"] == str(_folder()):
        jax.config.update("jax_compilation_cache_dir", None)


def _drop_unfinished(folder: Path) -> None:
    with filelock.FileLock(folder / ".lockfile", timeout=10):  # JAX's own lock.
        for entry in folder.glob("*-cache"):
            atime = _atime_of(entry)
            if not atime.exists() or atime.stat().st_size != _ATIME_BYTES:
                _drop(entry)


def _mend_on_warnings(folder: Path) -> None:
    """JAX warns of an entry that it cannot read, and compiles. With the entry gone, it then writes a new one."""
    show_warning = warnings.showwarning

    def mend_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        found = _CACHE_WARNING.match(str(message))
        if found is None:
            show_warning(message, *args, **kwargs)
            return
        action, program = found.groups()
        with contextlib.suppress(OSError):
            _drop_unfinished(folder)
            if action == "reading":  # The warning names the program, but not which of its entries.
                for entry in folder.glob("*-cache"):
                    if entry.name.startswith(f"{program}-"):
                        _drop(entry)

    warnings.showwarning = mend_or_show
    warnings.filterwarnings("always", _CACHE_WARNING.pattern)


def _atime_of(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("-cache") + "-atime")


def _drop(entry: Path) -> None:
    entry.unlink(missing_ok=True)
    _atime_of(entry).unlink(missing_ok=True)
