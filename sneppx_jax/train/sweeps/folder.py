"""A sweep's folder. Every call adds to what is here, and the table covers all of it.

sweep.json      format version, the names that are swept, the settings that are not, and any halving
lr=0.1,seed=0/  a run's folder for each trial, with diverged.txt if it did
results.csv     every trial that has ended
kernels.json    on a GPU or TPU, the results of tuning that the trials go by
curves.png      the best of them
"""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sneppx_jax._core.options import settings as settings_of
from sneppx_jax._settings.training import DERIVED, TrainConfig
from sneppx_jax.train import files, report
from sneppx_jax.train.folder import TOKENIZER, RunFolder
from sneppx_jax.train.manifest import Description, Manifest, config_of
from sneppx_jax.train.sweeps.results import SweepResult
from sneppx_jax.train.sweeps.rungs import Halving, Rung
from sneppx_jax.train.sweeps.space import Settings, folder_name, plain_value

FORMAT_VERSION = 2
HALVING_FORMAT_VERSION = 3
"""Of a sweep.json with halving, which an earlier release would overlook. Its trials keep version 2."""

DIVERGED = "diverged.txt"


class Planned(NamedTuple):
    """A trial, before its run is made."""

    settings: Settings
    seed: int
    path: Path | None


class SweepFolder:
    """It reads what the folder holds once, when first asked."""

    def __init__(self, path: Path | str) -> None:
        self.path = files.local_folder(path)
        self.manifest = Manifest(self.path, "sweep")

    @functools.cached_property
    def _run_folders(self) -> list[RunFolder]:
        if not self.manifest.path.is_file():
            return []
        folders = [RunFolder(entry) for entry in sorted(self.path.iterdir())]
        return [folder for folder in folders if folder.manifest.path.is_file()]

    @functools.cached_property
    def description(self) -> Description | None:
        """None for a new folder, and for a sweep that failed before its first step, which gives way to any other."""
        if any(folder.holds_work() for folder in self._run_folders):
            return self.manifest.read()
        return None

    @property
    def swept(self) -> list[str]:
        return self.description["settings"]["swept"] if self.description else []

    @property
    def halving(self) -> Halving | None:
        stored = self.description.get("halving") if self.description else None
        return Halving(stored["factor"], [Rung(**cut) for cut in stored["cuts"]]) if stored else None

    @functools.cached_property
    def trials(self) -> list[Planned]:
        """Those of earlier calls, begun or not. Other runs that were put here are none, nor is a trial's copy."""
        if self.description is None:
            return []
        found: dict[str, Planned] = {}
        for folder in self._run_folders:
            if trial := _stored_trial(folder, self.swept):
                name = folder_name(trial.settings, trial.seed)
                if name not in found or folder.path.name == name:
                    found[name] = trial
        return list(found.values())

    def stored_config(self) -> TrainConfig | None:
        """What the trials share, with the first of their seeds and with the last call's options."""
        configs = (RunFolder(trial.path).stored_config() for trial in self.trials if trial.path)
        config = next((config for config in configs if config is not None), None)
        if config is None or self.description is None:
            return None
        changes = {"out": self.path, "seed": min(trial.seed for trial in self.trials)}
        changes |= self.description.get("options", {})
        if {"optimizer", "pretrained", "lora_rank"} & set(self.swept):  # Then the trials' defaults differ.
            changes |= {name: self.description["settings"].get(name) for name in DERIVED}
            if self.description["format_version"] == 1:  # It left out the optimizer that was then the default.
                changes["optimizer"] = changes["optimizer"] or "adamw"
        return dataclasses.replace(config, **changes)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def claim(self, swept: list[str]) -> Iterator[None]:
        """Hold the folder for this sweep alone."""
        self.manifest.check_may_write()
        self.path.mkdir(parents=True, exist_ok=True)
        with files.locked(self.path):
            for name in "_run_folders", "description", "trials":
                vars(self).pop(name, None)  # Another call may have come and gone before the lock.
            if self.description and self.swept != swept:
                raise ValueError(
                    f"{self.path} holds a different sweep (swept was {self.swept}, not {swept}); choose another --out"
                )
            for folder in self._run_folders:
                if (folder.path / files.LOCK).exists():
                    files.check_unlocked(folder.path)
            yield

    def describe(self, settings: Settings, options: Settings, halving: Halving | None) -> None:
        description = {"format_version": FORMAT_VERSION, "settings": settings, "options": options}
        if halving:
            description["format_version"] = HALVING_FORMAT_VERSION
            description["halving"] = {"factor": halving.factor, "cuts": [cut._asdict() for cut in halving.cuts]}
        if self.description is None:
            self._drop_trials_never_begun()
        if description != self.description:
            self.manifest.write(description)

    def _drop_trials_never_begun(self) -> None:
        """Those of a sweep that failed before its first step would pass for this one's."""
        for folder in self._run_folders:
            folder.manifest.path.unlink()
            for name in files.LOCK, "metrics.jsonl", "loss.png", DIVERGED:
                (folder.path / name).unlink(missing_ok=True)
            shutil.rmtree(folder.path / TOKENIZER, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.path.rmdir()

    def write_results(self, result: SweepResult) -> None:
        result.to_csv(self.path / "results.csv")
        report.save_figure(result.plot(), self.path / "curves.png")


def _stored_trial(folder: RunFolder, swept: list[str]) -> Planned | None:
    description = folder.manifest.read()
    if "trial" in description:
        values = description["trial"]
    elif not re.search(r"(^|,)seed=\d+|,[0-9a-f]{10}$", folder.path.name):
        return None
    elif config := config_of(description):
        # Version 1 has a config's swept steps only in the folder's name.
        values = settings_of(config)
        if steps := re.search(r"(?:^|,)steps=(\d+)", folder.path.name):
            values["steps"] = int(steps[1])
    else:
        values = description["settings"]
    if not values.keys() >= set(swept):
        return None
    return Planned({name: plain_value(name, values[name]) for name in swept}, values["seed"], folder.path)
