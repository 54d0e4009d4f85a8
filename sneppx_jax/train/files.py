"""Local folders and their locks."""

import contextlib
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
