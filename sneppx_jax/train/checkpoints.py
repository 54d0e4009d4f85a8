"""A run's checkpoints. Each is a flat mapping from names to arrays, which any devices can restore.

Orbax writes them, each host its own shards. It takes a tenth of a second at the least, which a sweep would pay for
every trial, so a small trial's checkpoint is one NumPy archive.
"""

import contextlib
import errno
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree

from sneppx_jax._core import writing
from sneppx_jax._core.trees import dotted
from sneppx_jax.train import hosts, orbax_noise
from sneppx_jax.train.layout import is_key, to_numpy

KEPT_CHECKPOINTS = 2
ARCHIVE = "state.npz"
_UNFINISHED = ".orbax-checkpoint-tmp"

Tree = TypeVar("Tree")
Item = TypeVar("Item")
Shapes = dict[str, tuple[int, ...]]


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def steps(self) -> list[int]:
        """Those of the complete checkpoints, latest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, step: int, state: PyTree) -> None:
        """With Orbax, which writes beside the final name and renames."""
        with hosts.together(), self._saving(step):
            options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
            # The default OCDBT format is unreadable under a path such as `runs/a[1]`, which it takes for a glob.
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
            arrays = {name: x for name, x in _named(state).items() if x.size}  # Orbax refuses an empty array.
            with ocp.CheckpointManager(self.path, options=options, item_handlers=handler) as manager:
                manager.save(step, args=ocp.args.PyTreeSave(arrays), force=True)
            self._write_checksums(self.path / str(step))
        self._drop_old()

    def save_archive(self, step: int, state: PyTree) -> None:
        """As one file, which has checksums of its own."""
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **{name: to_numpy(x) for name, x in _named(state).items()})
        draft = self.path / f"{step}{_UNFINISHED}"
        with self._saving(step):
            draft.mkdir(parents=True, exist_ok=True)
            writing.write(draft / ARCHIVE, archive.getvalue(), "wb", sync=True)
            draft.rename(self.path / str(step))
        self._drop_old()

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        """A failure, such as a full disk, leaves the earlier checkpoints and becomes one line."""
        try:
            with orbax_noise.silenced():
                yield
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself among them.
            self.drop_unfinished()
            raise OSError(
                f"cannot save step {step} in {self.path}: {_cause(error)}. Mend that, and the same command resumes"
            ) from error

    def _write_checksums(self, path: Path) -> None:
        written = sorted(file for file in (path / "default").rglob("*") if file.is_file())
        checksums = {file.relative_to(path).as_posix(): _crc32(file) for file in _own_share(written)}
        writing.replace_file(path / f"crc32-{jax.process_index()}.json", json.dumps(checksums).encode())

    def _drop_old(self) -> None:
        if hosts.is_first():
            for step in self.steps()[KEPT_CHECKPOINTS:]:
                (self.path / str(step)).rename(self.path / f"{step}{_UNFINISHED}")
                self.drop_unfinished()

    def drop_unfinished(self) -> None:
        if hosts.is_first():
            for draft in self.path.glob(f"*{_UNFINISHED}*"):
                shutil.rmtree(draft, ignore_errors=True)

    def restore(self, step: int, shapes: Tree) -> Tree:
        """The part of a checkpoint that `shapes` describes, with their shardings or on the default device."""
        path = self.path / str(step)
        default_device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        wanted = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or default_device)
            for name, x in _named(shapes).items()
        }
        with hosts.together(), _reading(path):
            _verify(path)
        with hosts.together(), _reading(path):
            arrays = _read_archive(path, wanted) if (path / ARCHIVE).exists() else _read_orbax(path, wanted)
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])

    def stored_shapes(self, step: int) -> Shapes:
        """Of a checkpoint's arrays, by name. A PRNG key has the shape of its data."""
        path = self.path / str(step)
        with _reading(path):
            if (path / ARCHIVE).exists():
                with np.load(path / ARCHIVE) as archive:
                    return {name: archive[name].shape for name in archive}
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.metadata(path / "default").item_metadata.tree
            return {name: tuple(array.shape) for name, array in arrays.items()}


def first_difference(tree: PyTree, stored: Shapes, prefix: str) -> str | None:
    """In words, between the arrays of `tree` and those that are stored under `prefix`. Empty ones do not count."""

    def stored_shape(x: Array) -> tuple[int, ...]:
        return jax.eval_shape(jax.random.key_data, x).shape if is_key(x) else x.shape

    wanted = {name: stored_shape(x) for name, x in _named({prefix: tree}).items()}
    found = {name: shape for name, shape in stored.items() if f"{name}.".startswith(f"{prefix}.")}
    for name in wanted | found:
        is_empty = 0 in wanted.get(name, (0,)) and 0 in found.get(name, (0,))
        if wanted.get(name) == found.get(name) or is_empty:
            continue
        shown = name.removeprefix(prefix).lstrip(".") or "its array"
        if name not in found:
            return f"it has no {shown}"
        if name not in wanted:
            return f"it also has {shown}"
        return f"{shown} has shape {found[name]}, not {wanted[name]}"
    return None


def _named(tree: PyTree) -> dict[str, Array]:
    """The leaves by their dotted paths. Of two that read alike, as a key with a dot can, the later gets a mark."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = dotted(path)
        while name in named:
            name += "+"
        named[name] = leaf
    return named


def _system_error(error: BaseException) -> str | None:
    """What the system lacked, if that is behind `error`. TensorStore gives it only as text."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.EACCES, errno.EROFS, errno.ENOMEM
    text = f"{error} {error.__cause__}"
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        return os.strerror(errno.ENOMEM)
    return next((os.strerror(code) for code in codes if os.strerror(code) in text), None)


def _cause(error: BaseException) -> str:
    return _system_error(error) or str(error).partition("\n")[0][:200]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A ValueError says that the checkpoint is damaged, and an OSError that it may be sound but cannot be read now."""
    try:
        with orbax_noise.silenced():
            yield
    except Exception as error:
        if cause := _system_error(error):
            raise OSError(f"cannot read the checkpoint {path}: {cause}") from error
        raise ValueError(f"the checkpoint {path} is damaged") from error


def _verify(path: Path) -> None:
    """Orbax would take a changed byte for data. One that was saved just before a crash has no sums, and passes."""
    checksums: dict[str, int] = {}
    for file in sorted(path.glob("crc32-*.json")):
        checksums |= json.loads(file.read_bytes())
    for name in _own_share(list(checksums)):
        if _crc32(path / name) != checksums[name]:
            raise ValueError(f"{name} has changed")


def _read_orbax(path: Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    stored = {name: shape for name, shape in wanted.items() if shape.size}
    request = ocp.args.PyTreeRestore(stored, ocp.checkpoint_utils.construct_restore_args(stored), partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(path / "default", args=request)
    if missing := [name for name in stored if not isinstance(arrays.get(name), jax.Array)]:
        raise KeyError(missing[0])
    empty = {name: _placed(np.zeros(x.shape, x.dtype), x) for name, x in wanted.items() if not x.size}
    return arrays | empty


def _read_archive(path: Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    with np.load(path / ARCHIVE) as archive:
        return {name: _placed(archive[name], shape) for name, shape in wanted.items()}


def _placed(data: np.ndarray, wanted: jax.ShapeDtypeStruct) -> Array:
    if is_key(wanted):
        return jax.device_put(jax.random.wrap_key_data(jax.device_put(data), dtype=wanted.dtype), wanted.sharding)
    if data.dtype.kind == "V":  # NumPy stores bfloat16 as plain bytes.
        data = data.view(wanted.dtype)
    data = data.astype(wanted.dtype, copy=False).reshape(wanted.shape)
    return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda index: data[index])


def _own_share(items: list[Item]) -> list[Item]:
    return items[jax.process_index() :: jax.process_count()]


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
