"""A run's checkpoints: for each, Orbax holds a flat mapping from names to arrays, which any devices can restore."""

import json
import logging
import zlib
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

from sneppx_jax._trees import by_name
from sneppx_jax.train.files import replace_file

KEPT_CHECKPOINTS = 2

Tree = TypeVar("Tree")


def _no_merge_warning(record: logging.LogRecord) -> bool:
    """Orbax's default OCDBT format is unreadable under a path such as `runs/a[1]`, which it takes for a glob.

    Without that format, every save warns that there is nothing to merge.
    """
    return "Skipping merge of OCDBT" not in str(record.msg)


logging.getLogger("absl").addFilter(_no_merge_warning)


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def steps(self) -> list[int]:
        """Those of the complete checkpoints, latest first."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, step: int, tree: Any) -> None:
        """Orbax writes beside the final name and renames, and only then drops the oldest checkpoint."""
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEPT_CHECKPOINTS, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # See `_no_merge_warning`.
        with ocp.CheckpointManager(self.path, options=options, item_handlers=handler) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(by_name(tree)), force=True)
        path = self.path / str(step)
        files = sorted(file for file in (path / "default").rglob("*") if file.is_file())
        sums = {file.relative_to(path).as_posix(): _crc32(file) for file in _own_share(files)}
        replace_file(path / f"crc32-{jax.process_index()}.json", json.dumps(sums).encode())

    def verify(self, step: int) -> None:
        """Orbax would take a changed byte for data. One that was saved just before a crash has no sums, and passes."""
        path = self.path / str(step)
        try:
            sums = [x for file in sorted(path.glob("crc32-*.json")) for x in json.loads(file.read_bytes()).items()]
            intact = all(_crc32(path / name) == crc for name, crc in _own_share(sums))
        except (OSError, ValueError, AttributeError):
            intact = False
        if not intact:
            raise ValueError(f"the checkpoint {path} is damaged")

    def restore(self, step: int, shapes: Tree) -> Tree:
        """The part of a checkpoint that `shapes` describes, with their shardings or on the default device."""
        here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        wanted = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or here)
            for name, x in by_name(shapes).items()
        }
        request = ocp.args.PyTreeRestore(
            wanted, ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
        )
        path = self.path / str(step)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(path / "default", args=request)
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself among them.
            raise ValueError(f"the checkpoint {path} is damaged") from error
        if any(not isinstance(arrays.get(name), jax.Array) for name in wanted):
            raise ValueError(f"the checkpoint {path} is damaged")
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])


def _own_share(items: list[Any]) -> list[Any]:
    return items[jax.process_index() :: jax.process_count()]


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
