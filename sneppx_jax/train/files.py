"""Local folders, their locks, and writing that survives a crash or a full disk."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

LOCK = ".lock"


def local_folder(path: Path | str) -> Path:
    """`pathlib` would take gs://bucket/run for a local folder that is called gs:."""
    if scheme := re.match(r"([A-Za-z][\w+.-]+):/", Path(path).as_posix()):
        raise ValueError(
            f"a run needs a folder on a file system, not a {scheme[1]}:// address; "
            "mount the bucket, or copy the folder there later"
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def locked(folder: Path, wait: float = 0) -> Iterator[None]:
    """Keep other processes from training in the folder."""
    lock = filelock.FileLock(folder / LOCK, timeout=wait)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another process is training in {folder}; wait, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def check_unlocked(folder: Path) -> None:
    with locked(folder, wait=0.5):  # Another process may be checking too.
        pass


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def replace_file(path: Path, data: bytes) -> None:
    """Write it whole or not at all."""
    draft = draft_of(path)
    try:
        write(draft, data, "wb", sync=True)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    draft.replace(path)


def write(path: Path, data: bytes, mode: str, *, sync: bool) -> None:
    """With `sync`, the whole file is on the disk when this returns."""
    try:
        with path.open(mode) as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)  # An error of `write` names no file.
        raise
