"""Writing that survives a crash or a full disk."""

import os
import stat
import uuid
from pathlib import Path


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}")


def replace_file(path: Path, data: bytes, draft: Path | None = None) -> None:
    """Write it whole or not at all. The default draft suits a folder that is ours alone."""
    draft = draft or draft_of(path)
    try:
        write(draft, data, "wb", sync=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_users_file(path: Path | str, data: bytes) -> None:
    """`replace_file` in a folder where any name may be taken, and other processes may save too."""
    given = Path(path).expanduser()
    if given.exists() and not given.is_file():  # A pipe or a device, such as /dev/null, must stay what it is.
        write(given, data, "wb", sync=False)
        return
    target = given.resolve()  # A link keeps pointing to the file.
    draft = target.parent / f".{uuid.uuid4().hex}.draft"
    try:
        if target.exists():
            draft.touch(stat.S_IMODE(target.stat().st_mode))  # A private file stays private.
        replace_file(target, data, draft)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # The caller knows of no draft.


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
