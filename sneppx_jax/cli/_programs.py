"""Keep XLA's compiled programs between commands, which halves the wait for a first step or token."""

import contextlib
import hashlib

import jax

from sneppx_kernels.runtime import cache, target

MAX_BYTES = 1 << 30


def keep() -> None:
    """Unless the user has chosen a place. Machines that share a home may differ, so each processor has a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        processor = hashlib.sha256(f"{target.CPU}{target.FEATURES}".encode()).hexdigest()[:16]
        folder = cache.directory() / f"xla-{processor}"
        with contextlib.suppress(OSError):  # A read-only cache costs time, nothing else.
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".lockfile").touch()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
