"""Keep the trials on disk, and say which of them the dispatcher goes by.

Each machine has a folder, and each trial a file in it that is named after the digest of its content. No writer can
therefore undo another's work, and a file that is damaged or half written is recognised and costs only its own trial.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from sneppx_kernels.runtime import machine
from sneppx_kernels.runtime.trials import Trial

FORMAT_VERSION = 1
"""It is part of the path, so that releases with different formats can share a cache."""

Trials = frozenset[Trial]

_pinned: list[Trials] = []


def root() -> Path:
    from sneppx_kernels.runtime import cache  # It loads a compiler, which most importers of this module never need.

    return cache.directory() / f"tuning-{FORMAT_VERSION}"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def own_folder() -> Path:
    """That of the default device, which this opens."""
    return root() / digest(json.dumps(machine.identity(), sort_keys=True).encode())


def path(folder: Path, trial: Trial) -> Path:
    return folder / f"{digest(json.dumps(trial).encode())}.json"


def write(folder: Path, trial: Trial) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path(folder, trial).write_bytes(json.dumps(trial).encode())


def read(folder: Path) -> Trials:
    trials = set()
    with contextlib.suppress(OSError):
        for file in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                content = file.read_bytes()
                if digest(content) == file.stem:
                    trials.add(Trial.from_json(json.loads(content)))
    return frozenset(trials)


@functools.cache
def stored() -> Trials:
    """The default device's trials. They are read once, so that both passes of a gradient get the same backend."""
    return read(own_folder()) if os.path.isdir(root()) else frozenset()  # noqa: PTH112, as it never raises


def reload() -> None:
    """Let this process's later calls go by what has been stored since it last looked."""
    if stored.cache_info().currsize:
        stored.cache_clear()
        jax.clear_caches()


def current() -> Trials:
    """The trials that the dispatcher goes by.

    Hosts must compile the same program, and their stores may differ. So many hosts go only by what they have pinned.
    """
    if _pinned:
        return _pinned[-1]
    return stored() if jax.process_count() == 1 else frozenset()


@contextlib.contextmanager
def pinned(trials: Trials) -> Iterator[None]:
    """Go by these trials, whatever is stored."""
    differs = trials != current()
    if differs:
        jax.clear_caches()  # A backend is chosen while lowering, and JAX keeps what it has lowered.
    _pinned.append(trials)
    try:
        yield
    finally:
        _pinned.pop()
        if differs:
            jax.clear_caches()
