"""A run's folder. Whenever a process is killed, what it leaves here can be resumed.

run.json        format version, settings and a digest of the data; written once
metrics.jsonl   one object for each step
checkpoints/N/  Orbax: a flat mapping from names to arrays, after N steps
loss.png        drawn from metrics.jsonl
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import jax
import orbax.checkpoint as ocp

from sneppx_jax.train.config import TrainConfig

FORMAT_VERSION = 1
KEPT_CHECKPOINTS = 2

Tree = TypeVar("Tree")


def _no_merge_warning(record: logging.LogRecord) -> bool:
    """Orbax's default OCDBT format is unreadable under a path such as `runs/a[1]`, which it takes for a glob.

    Without that format, every save warns that there is nothing to merge.
    """
    return "Skipping merge of OCDBT" not in str(record.msg)


logging.getLogger("absl").addFilter(_no_merge_warning)


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._manifest, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self._checkpoints = self.path.absolute() / "checkpoints"

    def manifest(self) -> tuple[TrainConfig, str]:
        """The run's settings and the digest of its data."""
        if not self._manifest.is_file():
            raise ValueError(f"{self.path} is not the folder of a training run: it has no run.json")
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version = manifest["format_version"]
            if version == FORMAT_VERSION:
                return TrainConfig.from_identity(manifest["config"]), manifest["data_sha256"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self._manifest} does not describe a sneppx run: {error!r}") from None
        raise ValueError(f"{self.path} has format version {version}, and this sneppx-jax reads {FORMAT_VERSION}")

    @contextlib.contextmanager
    def claim(self, config: TrainConfig, digest: str) -> Iterator[None]:
        """Hold the folder for this run alone. It must be new, empty, or the same run's."""
        lock, draft = filelock.FileLock(self.path / ".lock", timeout=0), self.path / ".run.json"
        self.path.mkdir(parents=True, exist_ok=True)
        if self._manifest.exists():
            self._check_same_run(config, digest)
        elif {entry.name for entry in self.path.iterdir()} - {".lock", draft.name}:
            raise ValueError(f"{self.path} already holds other files; choose another --out")
        try:
            held = lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}; wait, or choose another --out") from None
        with held:
            if not self._manifest.exists():
                manifest = {"format_version": FORMAT_VERSION, "data_sha256": digest, "config": config.identity()}
                _append(draft, json.dumps(manifest, indent=2), mode="w")
                draft.replace(self._manifest)
            self._check_same_run(config, digest)  # Another run may have come and gone before the lock.
            yield

    def _check_same_run(self, config: TrainConfig, digest: str) -> None:
        stored, stored_digest = self.manifest()
        old, new = (_by_name(c.identity(), is_leaf=lambda x: not isinstance(x, dict)) for c in (stored, config))
        changes = [f"{name} was {old[name]}, not {new[name]}" for name in old if old[name] != new[name]]
        changes += ["its data was different"] * (stored_digest != digest)
        if changes:
            raise ValueError(f"{self.path} holds a different run ({'; '.join(changes)}); choose another --out")

    def log(self, records: Iterable[dict[str, float]]) -> None:
        _append(self._metrics, "".join(json.dumps(record) + "\n" for record in records))

    def rewind_log(self, step: int) -> list[dict[str, float]]:
        """Drop the records after `step`, which no checkpoint covers, and return the others."""
        records, kept_bytes = [], 0
        with self._metrics.open("a+b") as file:
            file.seek(0)
            for line in file:
                record = _parse(line)
                if not line.endswith(b"\n") or (record and record["step"] > step):
                    break
                records += [record] if record else []
                kept_bytes += len(line)
            file.truncate(kept_bytes)
        return records

    def latest_step(self) -> int | None:
        steps = ocp.utils.checkpoint_steps(self._checkpoints) if self._checkpoints.is_dir() else []
        return max(steps, default=None)

    def save(self, step: int, tree: Any) -> None:
        """Orbax writes beside the final name and renames, and only then drops the oldest checkpoint."""
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEPT_CHECKPOINTS, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # See `_no_merge_warning`.
        with ocp.CheckpointManager(self._checkpoints, options=options, item_handlers=handler) as manager:
            manager.save(step, args=ocp.args.PyTreeSave(_by_name(tree)), force=True)

    def restore(self, step: int, shapes: Tree) -> Tree:
        """The part of a checkpoint that `shapes` describes, on the default device."""
        here = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        wanted = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in _by_name(shapes).items()}
        request = ocp.args.PyTreeRestore(
            wanted, ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
        )
        path = self._checkpoints / str(step)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(path / "default", args=request)
        except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself among them.
            raise ValueError(f"the checkpoint {path} is damaged; move it away to use the one before") from error
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])


def _by_name(tree: Any, **options: Any) -> dict[str, Any]:
    """Leaves under dotted names, without the `.value` that an NNX variable adds."""
    leaves = jax.tree.leaves_with_path(tree, **options)
    return {jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): x for path, x in leaves}


def _parse(line: bytes) -> dict[str, float] | None:
    """A line's record, or None if an editor has left something else there."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"step", "loss"} <= record.keys() else None


def _append(path: Path, text: str, mode: str = "a") -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
