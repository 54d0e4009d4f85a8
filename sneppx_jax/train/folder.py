"""A run's folder. Whenever a process is killed, what it leaves here can be resumed, and nothing here is erased.

run.json        format version, settings, and digests of the data and of any base model
metrics.jsonl   one object for each step
tokenizer/      the run's own tokenizer, or its own chat template
checkpoints/N/  the state after N steps
repeated.jsonl  the metrics of steps that no checkpoint covered, and that were therefore taken again
damaged/        checkpoints that could not be read, each with the metrics as they stood
kernels.json    on a GPU or TPU, the results of tuning that the run goes by
loss.png        drawn from metrics.jsonl
"""

import contextlib
import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxtyping import PyTree

from sneppx_jax._core import writing
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.train import files, hosts
from sneppx_jax.train.checkpoints import Checkpoints, Tree, first_difference
from sneppx_jax.train.compiled import RunState
from sneppx_jax.train.manifest import Description, Manifest
from sneppx_jax.train.parts import from_arrays

Record = dict[str, float]

TOKENIZER = "tokenizer"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = files.local_folder(path)
        self.manifest = Manifest(self.path, "run")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.plot = self.path / "loss.png"
        self._metrics = self.path / "metrics.jsonl"

    def holds_work(self) -> bool:
        """A run that failed before its first step holds none, and gives way to any other."""
        has_metrics = self._metrics.is_file() and self._metrics.stat().st_size > 0
        return self.manifest.path.is_file() and (has_metrics or bool(self.checkpoints.steps()))

    def stored_description(self) -> Description:
        """The content of run.json, or nothing if the folder holds no work."""
        return self.manifest.read() if self.holds_work() else {}

    def stored_config(self) -> TrainConfig | None:
        """What the run that is here was last started with."""
        description = self.stored_description()
        if "config" not in description:
            return None
        options = description.get("options", {}) | {"out": self.path}
        if "data" not in description:  # Its file was read as plain text, whatever its name.
            options["data_format"] = "text"
        return TrainConfig.from_identity(description["config"] | options)

    def check(self, description: Description) -> None:
        """Raise unless the run that is described may train here."""
        self.manifest.check_may_write()
        if self.holds_work():
            self.manifest.check_describes(description)

    def describe(self, description: Description, attachments: Mapping[str, bytes]) -> None:
        """Write run.json, after `check`. The caller holds this folder's lock, or that of its sweep."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.holds_work():
            self.manifest.update(description)
        else:
            self.manifest.write(description)
            if attachments:  # A run that failed before its first step may have left another's files.
                shutil.rmtree(self.path / TOKENIZER, ignore_errors=True)
        for name, content in attachments.items():
            if not (self.path / name).exists():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                writing.replace_file(self.path / name, content)

    @contextlib.contextmanager
    def claim(self, description: Description) -> Iterator[None]:
        """Hold the folder for this run alone. Of many hosts the first holds it, and the others must agree."""
        with contextlib.ExitStack() as held:
            with hosts.together():
                if hosts.is_first():
                    self.check(description)
                    self.path.mkdir(parents=True, exist_ok=True)
                    held.enter_context(files.locked(self.path))
                    self._check_no_sweep_is_running()
                    self.check(description)  # Another run may have come and gone before the lock.
                    self._check_checkpoints_remain()
                    if not self.holds_work():
                        self.manifest.write(description)
            with hosts.together():
                if not self.manifest.path.exists():
                    raise ValueError(f"{self.path} must be on a file system that all hosts share")
                self.manifest.check_describes(description)
            yield

    def _check_no_sweep_is_running(self) -> None:
        """A sweep may have more trials than a process has open files, so one lock covers them all."""
        parent = self.path.resolve().parent
        if Manifest(parent, "sweep").path.exists():
            files.check_unlocked(parent)

    def _check_checkpoints_remain(self) -> None:
        """A run that ended in order has a plot and a last score, if any. It has saved, so its checkpoints are gone."""
        if self.checkpoints.steps() or not self.plot.exists():
            return
        records = self.records()
        if not records:
            return
        is_scored = any(name.startswith("val_") for name in records[-1])
        if is_scored or records[-1]["step"] == self.manifest.read().get("options", {}).get("steps"):
            raise ValueError(
                f"{self.path} holds the history of {records[-1]['step']} steps, but no checkpoint to continue from; "
                "put checkpoints/ back, or choose another --out"
            )

    def log(self, records: Iterable[Record], *, sync: bool) -> None:
        """`sync` before a checkpoint, which must never be ahead of the log."""
        lines = "".join(json.dumps(_finite_or_null(record)) + "\n" for record in records)
        writing.write(self._metrics, lines.encode(), "ab", sync=sync)

    def records(self, last_step: float = math.inf) -> list[Record]:
        return [record for _, record in self._lines(last_step) if record]

    def latest(self, shapes: Tree) -> tuple[int, Tree | None]:
        """The latest checkpoint that can be read, or (0, None) if there is none at all."""
        steps = self.checkpoints.steps()
        for step in steps:
            try:
                return step, self.checkpoints.restore(step, shapes)
            except ValueError as error:
                if step == steps[-1]:
                    raise ValueError(f"{error}, and there is no other to use") from error
                logging.getLogger(__name__).warning("%s; trying the one before.", error)
        return 0, None

    def matching(self, shapes: RunState) -> RunState:
        """A user's `shapes`, with an average if the checkpoints have one. Raises if those hold another model."""
        for step in self.checkpoints.steps():
            try:
                stored = self.checkpoints.stored_shapes(step)
            except ValueError:
                continue  # Reading it will say that it is damaged.
            if difference := first_difference(shapes.train.model, stored, prefix="train.model"):
                raise ValueError(f"{self.path} holds another model than the recipe's init gives: {difference}")
            has_average = any(name.partition(".")[0] == "average" for name in stored)
            return shapes._replace(average=shapes.train.model if has_average else None)
        return shapes

    def model(self, shapes: RunState, step: int | None = None) -> PyTree:
        """The model of a checkpoint, by default the latest, without the rest of the state."""
        wanted = shapes.model_only()
        if step is None:
            _, state = self.latest(wanted)
        elif step in self.checkpoints.steps():
            state = self.checkpoints.restore(step, wanted)
        else:
            raise ValueError(f"{self.path} has no checkpoint of step {step} any more")
        if state is None:
            raise ValueError(f"{self.path} has no checkpoint yet")
        return from_arrays(state.model)

    def rewind(self, step: int) -> None:
        """Set aside the records after `step`, which no sound checkpoint covers, and any later checkpoint."""
        self.checkpoints.drop_unfinished()
        for later in self.checkpoints.steps():
            if later > step:
                self._set_aside(later)
        if self._metrics.exists():
            kept_bytes = sum(len(line) for line, _ in self._lines(step))
            if repeated := self._metrics.read_bytes()[kept_bytes:]:
                writing.write(self.path / "repeated.jsonl", repeated.rstrip(b"\n") + b"\n", "ab", sync=True)
                os.truncate(self._metrics, kept_bytes)
            self._end_last_line()

    def _end_last_line(self) -> None:
        """An editor may have dropped the last line's end."""
        content = self._metrics.read_bytes()
        if content and not content.endswith(b"\n"):
            writing.write(self._metrics, b"\n", "ab", sync=False)

    def _set_aside(self, step: int) -> None:
        damaged = self.path / "damaged"
        damaged.mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=f"{step}-", dir=damaged))
        if self._metrics.exists():
            shutil.copy(self._metrics, aside)
        (self.checkpoints.path / str(step)).rename(aside / "checkpoint")

    def _lines(self, last_step: float) -> Iterator[tuple[bytes, Record | None]]:
        """The log up to a step, or to a line that a crash cut short."""
        with contextlib.suppress(FileNotFoundError), self._metrics.open("rb") as file:
            for line in file:
                record = _parse(line)
                was_cut = record is None and not line.endswith(b"\n")
                if was_cut or (record and record["step"] > last_step):
                    return
                yield line, record


def _finite_or_null(record: Record) -> dict[str, float | None]:
    """JSON has no NaN, which a loss's own metric may be."""
    return {name: value if math.isfinite(value) else None for name, value in record.items()}


def _parse(line: bytes) -> Record | None:
    """A line's record, or None if an editor has left something else there."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"step", "loss"} <= record.keys():
        return None
    return {name: math.nan if value is None else value for name, value in record.items()}
