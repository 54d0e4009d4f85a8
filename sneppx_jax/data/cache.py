"""Make something from data files once, and keep it in the user's cache.

data/KEY/          for these paths and settings
data/KEY/lock      held by the process that writes
data/KEY/draft/    what it is writing, or was when it was killed
data/KEY/VERSION/  whole, for the files as they were at some time. Its time of modification is its last use
"""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
import platformdirs
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from sneppx_jax.data.reader import Reader
from sneppx_jax.data.sources import status_of
from sneppx_jax.data.store import FORMAT_VERSION

SMALLEST_KEPT = 1 << 20
"""Bytes of data. Less is read again in a moment."""

UNUSED_DAYS = 30
"""What has not been read for so long is deleted when something new is written."""

_DIGEST_LENGTH = 32

_CLOCK_TICK = 0.02
"""Seconds, within which a file can change again and keep its times."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class Cache:
    keeps: bool = True  # Or else everything is made anew, in a temporary folder.
    progress: bool = True

    def get(
        self,
        reader: Reader,
        settings: object,
        write: Callable[[Path], None],
        read: Callable[[Path], Result],
        title: str,
    ) -> Result:
        """`read` of a folder that `write` has filled from the reader's files. It must raise if the folder is damaged.

        Args:
            settings: Their `repr` tells apart all that `write` may do with the same records.
            title: Of the progress bar.
        """

        def write_with_bar(folder: Path) -> None:
            with _progress_bar(reader, title, enabled=self.progress and reader.total_bytes >= SMALLEST_KEPT):
                write(folder)

        statuses = [status_of(file) for file in reader.files]
        if not self.keeps or reader.total_bytes < SMALLEST_KEPT or not are_regular(statuses):
            return _uncached(write_with_bar, read)
        names = [(str(file.resolve()), file.suffixes) for file in reader.files]
        key = _digest((FORMAT_VERSION, names, reader.settings, settings))
        folder = _root() / key / _digest(list(map(_version, statuses)))
        _mark_used(folder)
        with _if_damaged_go_on():
            return read(folder)
        if not _make_writable(folder.parent):
            return _uncached(write_with_bar, read)

        with _locked(folder.parent / "lock", announce=self.progress):
            with _if_damaged_go_on():
                return read(folder)  # Another process has written it meanwhile.
            for stale in folder.parent.glob("*/"):
                shutil.rmtree(stale, ignore_errors=True)
            _evict_unused()
            _write_whole(folder, write_with_bar, reader.files, statuses)
            return read(folder)


def are_regular(statuses: list[os.stat_result]) -> bool:
    """A pipe is not, and has other content each time."""
    return all(stat.S_ISREG(status.st_mode) for status in statuses)


def _root() -> Path:
    """Beside the compiled kernels, whose own module would import Numba."""
    return Path(os.environ.get("SNEPPX_CACHE_DIR") or platformdirs.user_cache_dir("sneppx"), "data")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGEST_LENGTH]


def _version(status: os.stat_result) -> tuple[int, ...]:
    """A program can set a file's time of modification back, but not its time of change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It may be missing, or read-only.
        os.utime(folder)


def _evict_unused() -> None:
    """A run that has mapped the tokens keeps them. Other names stay, since the root may hold the user's own files."""
    digest = "[0-9a-f]" * _DIGEST_LENGTH
    oldest_kept = time.time() - UNUSED_DAYS * 24 * 3600
    for folder in [*_root().glob(f"{digest}/{digest}"), *_root().glob(f"{digest}/draft")]:
        with contextlib.suppress(OSError):  # Another process may be deleting it too.
            if folder.stat().st_mtime < oldest_kept:
                shutil.rmtree(folder)


def _if_damaged_go_on() -> contextlib.suppress:
    return contextlib.suppress(OSError, ValueError, TypeError)


def _uncached(write: Callable[[Path], None], read: Callable[[Path], Result]) -> Result:
    with tempfile.TemporaryDirectory(prefix="sneppx-data-") as folder:
        write(Path(folder))
        return read(Path(folder))


def _make_writable(folder: Path) -> bool:
    """The tokens are as private as the data may be."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def _locked(path: Path, announce: bool) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        if announce:
            print("Waiting for another process that is reading the same data.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _write_whole(folder: Path, write: Callable[[Path], None], files: list[Path], before: list[os.stat_result]) -> None:
    draft = folder.with_name("draft")
    draft.mkdir()
    time.sleep(_CLOCK_TICK)
    try:
        write(draft)
        for file, status in zip(files, before, strict=True):
            if _version(status_of(file)) != _version(status):
                raise ValueError(f"the data file {file} changed while it was read; try again when it is complete")
        draft.rename(folder)
    except OSError as error:
        raise OSError(
            f"cannot write the tokens to {folder.parent}: {error.strerror}; make room, or set SNEPPX_CACHE_DIR"
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class _ReadingBar(Progress):
    """It asks the reader how far it is whenever it is drawn."""

    reader: Reader

    def get_renderables(self) -> Iterator:
        for task in self.tasks:
            self.update(task.id, completed=self.reader.bytes_read)
        yield from super().get_renderables()


@contextlib.contextmanager
def _progress_bar(reader: Reader, title: str, enabled: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not enabled, highlight=False, markup=False)
    columns = BarColumn(bar_width=24), DownloadColumn(), TimeRemainingColumn()
    bar = _ReadingBar(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
    bar.reader = reader
    bar.add_task("", total=reader.total_bytes)
    console.print(f"{title} {decimal(reader.total_bytes)} of data.")
    with bar:
        yield
