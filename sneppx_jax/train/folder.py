"""A run's folder. Whenever a process is killed, what it leaves here can be resumed.

run.json        format version, settings, and digests of the data and of any base model
metrics.jsonl   one object for each step
checkpoints/N/  the state after N steps
damaged/        checkpoints that could not be read, each with the metrics as they stood
loss.png        drawn from metrics.jsonl
"""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from jaxtyping import PyTree

from sneppx_jax._trees import by_name
from sneppx_jax.train import hosts
from sneppx_jax.train.checkpoints import Checkpoints, Tree
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.files import replace_file, write
from sneppx_jax.train.step import TrainState
from sneppx_jax.train.trainer import RunState

FORMAT_VERSION = 1

Record = dict[str, float]


class Manifest:
    """The JSON file that says whose a folder is, and the lock that keeps a second writer out."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind, self.path = folder, kind, folder / f"{kind}.json"

    def read(self) -> dict[str, Any]:
        """Settings that a later release added get their defaults."""
        if not self.path.is_file():
            raise ValueError(f"{self.folder} is not the folder of a training {self.kind}: it has no {self.path.name}")
        try:
            manifest = json.loads(self.path.read_bytes())
            version = manifest["format_version"]
            if version == FORMAT_VERSION:
                if self.kind == "run" and "settings" not in manifest:
                    manifest["config"] = TrainConfig.from_identity(manifest["config"]).identity()
                return manifest
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path} does not describe a sneppx {self.kind}: {cause}") from None
        raise ValueError(f"{self.folder} has format version {version!r}, and this sneppx-jax reads {FORMAT_VERSION}")

    def check(self, manifest: dict[str, Any]) -> None:
        """The folder must be new, empty, or the same run's."""
        if self.path.exists():
            if changes := _changes(self.read(), manifest):
                raise ValueError(f"{self.folder} holds a different {self.kind} ({changes}); choose another --out")
        elif self.folder.exists() and {x.name for x in self.folder.iterdir()} - {".lock", f".{self.path.name}"}:
            raise ValueError(f"{self.folder} already holds other files; choose another --out")

    @contextlib.contextmanager
    def claim(self, manifest: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this run alone. Of many hosts the first holds it, and the others must agree."""
        manifest = {"format_version": FORMAT_VERSION} | manifest
        with contextlib.ExitStack() as held:
            with hosts.together():
                if hosts.is_first():
                    self._take(manifest, held)
            with hosts.together():
                if not self.path.exists():
                    raise ValueError(f"{self.folder} must be on a file system that all hosts share")
                self.check(manifest)
            yield

    def _take(self, manifest: dict[str, Any], held: contextlib.ExitStack) -> None:
        self.check(manifest)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.folder}; wait, or choose another --out") from None
        self.check(manifest)  # Another run may have come and gone before the lock.
        if not self.path.exists() or _location(self.read()) != _location(manifest):
            replace_file(self.path, json.dumps(manifest, indent=2).encode())


def _location(manifest: dict[str, Any]) -> tuple[Any, Any]:
    """A base model is known by its digests, so it may move."""
    return manifest.get("config", {}).get("pretrained"), manifest.get("base_revision")


def _changes(*manifests: dict[str, Any]) -> str:
    old, new = (by_name(json.loads(json.dumps(x)), is_leaf=lambda x: not isinstance(x, dict)) for x in manifests)
    changes = []
    for name in old | new:
        section, _, rest = name.partition(".")
        both = None not in (old.get(name), new.get(name))
        if old.get(name) == new.get(name) or (name == "config.pretrained" and both):
            continue
        if section in ("config", "settings"):
            changes.append(f"{rest} was {old.get(name)}, not {new.get(name)}")
        elif section == "base_sha256":
            changes.append(f"its base model's {rest} was different")
        elif section == "data_sha256" or (section == "code_sha256" and both):
            changes.append(f"its {section.removesuffix('_sha256')} was different")
    return "; ".join(changes[:4])


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.manifest, self.checkpoints = Manifest(self.path, "run"), Checkpoints(self.path / "checkpoints")
        self._metrics = self.path / "metrics.jsonl"

    def log(self, records: Iterable[Record]) -> None:
        if hosts.is_first():
            write(self._metrics, "".join(json.dumps(record) + "\n" for record in records).encode(), "ab")

    def records(self, step: int) -> list[Record]:
        """Those up to `step`."""
        return [record for record, _ in self._lines(step) if record]

    def latest(self, shapes: Tree) -> tuple[int, Tree | None]:
        """The latest checkpoint that can be read, or (0, None) if there has never been one."""
        steps = self.checkpoints.steps()
        for step in steps:
            try:
                with hosts.together():
                    self.checkpoints.verify(step)
                with hosts.together():
                    tree = self.checkpoints.restore(step, shapes)
                return step, tree
            except ValueError as error:
                if step == steps[-1]:
                    raise ValueError(f"{error}, and there is no other to use") from error
                logging.getLogger(__name__).warning("%s; trying the one before.", error)
        return 0, None

    def model(self, shapes: RunState) -> PyTree:
        """The model of the latest checkpoint, without the rest of the state."""
        train = TrainState(shapes.model if shapes.average is None else None, None, None, None)  # type: ignore[arg-type]
        _, state = self.latest(RunState(train, shapes.average))
        if state is None:
            raise ValueError(f"{self.path} has no checkpoint yet")
        return state.model

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, which no checkpoint covers, and set aside any later checkpoint."""
        with hosts.together():
            if hosts.is_first():
                self._metrics.touch()
                for later in (later for later in self.checkpoints.steps() if later > step):
                    (self.path / "damaged").mkdir(exist_ok=True)
                    aside = Path(tempfile.mkdtemp(prefix=f"{later}-", dir=self.path / "damaged"))
                    shutil.copy(self._metrics, aside)
                    (self.checkpoints.path / str(later)).rename(aside / "checkpoint")
                os.truncate(self._metrics, sum(size for _, size in self._lines(step)))

    def _lines(self, step: int) -> Iterator[tuple[Record | None, int]]:
        with contextlib.suppress(FileNotFoundError), self._metrics.open("rb") as file:
            for line in file:
                record = _parse(line)
                if not line.endswith(b"\n") or (record and record["step"] > step):
                    return
                yield record, len(line)


def _parse(line: bytes) -> Record | None:
    """A line's record, or None if an editor has left something else there."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"step", "loss"} <= record.keys() else None
