"""run.json and sweep.json: the files that say whose a folder is."""

import json
from pathlib import Path
from typing import Any, Literal

from sneppx_jax._core import writing
from sneppx_jax._core.trees import by_name
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.train import files

FORMAT_VERSIONS = (1, 2, 3)
"""A folder has the lowest version that describes it. Version 2 adds a sweep's one-file checkpoints, and 3 halving."""

Description = dict[str, Any]
"""A manifest's content, as JSON data."""


class Manifest:
    def __init__(self, folder: Path, kind: Literal["run", "sweep"]) -> None:
        self.folder = folder
        self.kind = kind
        self.path = folder / f"{kind}.json"

    def read(self) -> Description:
        """Settings that a later release added get their defaults."""
        if not self.path.is_file():
            raise ValueError(f"{self.folder} is not the folder of a training {self.kind}: it has no {self.path.name}")
        try:
            description = json.loads(self.path.read_bytes())
            version = description["format_version"]
            if version in FORMAT_VERSIONS:
                return self._checked(description)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.path} does not describe a sneppx {self.kind}: {cause}") from None
        raise ValueError(
            f"{self.folder} has format version {version!r}, and this sneppx-jax reads up to {max(FORMAT_VERSIONS)}"
        )

    def _checked(self, description: Description) -> Description:
        if self.kind == "sweep":
            description["settings"]["swept"] = list(description["settings"]["swept"])
            if halving := description.get("halving"):
                cuts = [{"steps": int(cut["steps"]), "seeds": int(cut["seeds"])} for cut in halving["cuts"]]
                description["halving"] = {"factor": int(halving["factor"]), "cuts": cuts}
        elif "settings" not in description:
            description["config"] = TrainConfig.from_identity(description["config"]).identity()
        return description

    def check_may_write(self) -> None:
        """The folder must be new, empty, or have a manifest that this release can read."""
        if self.path.exists():
            self.read()
        elif self.folder.exists():
            ours = {files.LOCK, writing.draft_of(self.path).name}
            if any(entry.name not in ours for entry in self.folder.iterdir()):
                raise ValueError(f"{self.folder} already holds other files; choose another --out")

    def check_describes(self, description: Description) -> None:
        if changes := _changes(self.read(), description):
            raise ValueError(f"{self.folder} holds a different run ({changes}); choose another --out")

    def write(self, description: Description) -> None:
        writing.replace_file(self.path, json.dumps(description, indent=2).encode())

    def update(self, description: Description) -> None:
        """Note what may change, such as the options and a base model's place, and keep the rest."""
        stored = self.read()
        updated = stored | description
        updated["format_version"] = max(stored["format_version"], description["format_version"])
        if _as_json(updated) != _as_json(stored):
            self.write(updated)


def config_of(description: Description) -> TrainConfig | None:
    """The settings that decide a run's weights, or None if a recipe trained it."""
    return TrainConfig.from_identity(description["config"]) if "config" in description else None


def _as_json(description: Description) -> Description:
    return json.loads(json.dumps(description))


def _changes(stored: Description, wanted: Description) -> str:
    """The first few differences that would change the weights, in words."""
    if ("config" in stored) != ("config" in wanted):
        return "it was trained from a config" if "config" in stored else "it was trained by a recipe"

    def flattened(description: Description) -> Description:
        return by_name(_as_json(description), is_leaf=lambda value: not isinstance(value, dict))

    old = flattened(stored)
    new = flattened(wanted)
    changes = []
    for name in old | new:
        if old.get(name) == new.get(name):
            continue
        section, _, setting = name.partition(".")
        in_both = None not in (old.get(name), new.get(name))
        if name == "config.pretrained" and in_both:
            continue  # A base model is known by its digests, so it may move.
        if section in ("config", "settings"):
            changes.append(f"{setting} was {old.get(name)}, not {new.get(name)}")
        elif section == "base_sha256":
            changes.append(f"its base model's {setting} was different")
        elif section == "data_sha256":
            changes.append("its data was different")
        elif section == "tokens_sha256" and in_both:
            changes.append("its tokens were different")
        elif section == "code_sha256" and in_both:
            changes.append("its code was different")
    return "; ".join(changes[:4])
