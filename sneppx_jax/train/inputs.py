"""The data and the base models that runs read, and what a run keeps of them."""

import datetime
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from sneppx_jax import data, zoo
from sneppx_jax._core.options import with_settings
from sneppx_jax._settings.training import BYTE_VALUES, TrainConfig
from sneppx_jax.data.corpus import python_reference
from sneppx_jax.model import Sneppx
from sneppx_jax.train.folder import TOKENIZER, RunFolder
from sneppx_jax.train.manifest import Description, config_of
from sneppx_jax.train.pretrained import Base

DATA_VERSION = 2
"""Version 1, which run.json does not name, shuffled the windows with a table however many there were."""

_MAX_TOKENS_IN_MEMORY = 1 << 20

Model = TypeVar("Model", Sneppx, zoo.Decoder)


class RunData(NamedTuple):
    dataset: data.Dataset
    description: Description  # Entries for run.json.
    attachments: dict[str, bytes]  # Files for the run's folder.


class Inputs:
    """A sweep's trials share one of these, so that each data set and base model is read once."""

    def __init__(self, progress: bool = False) -> None:
        self._progress = progress
        self._bases: dict[str, Base] = {}
        self._data: dict[str, RunData] = {}
        self._held_out: dict[tuple[data.Dataset, int], Sequence[data.Batch]] = {}

    def base(self, config: TrainConfig) -> Base | None:
        """A run that continues keeps its commit of a model on the hub, wherever the main branch has moved."""
        if config.pretrained is None:
            return None
        if config.pretrained not in self._bases:
            stored = RunFolder(config.out).stored_description()
            is_same = stored.get("config", {}).get("pretrained") == config.pretrained
            self._bases[config.pretrained] = Base(config.pretrained, stored.get("base_revision") if is_same else None)
        return self._bases[config.pretrained]

    def corpus(self, config: TrainConfig) -> data.Dataset:
        return self.run_data(config).dataset

    def run_data(self, config: TrainConfig) -> RunData:
        stored = RunFolder(config.out).stored_description()
        earlier = stored.get("data", {"version": 1} if "config" in stored else {})
        version = earlier.get("version", DATA_VERSION)
        if version > DATA_VERSION:
            raise ValueError(f"{config.out} has data version {version}, and this sneppx-jax reads up to {DATA_VERSION}")
        date = earlier.get("date", datetime.date.today().isoformat())
        options = _loading_options(config, version, date)
        key = repr((config.data, config.pretrained, config.model.vocab_size, options))
        if key not in self._data:
            dataset = self._load(config, options | self._tokenizer_options(config, stored))
            self._data[key] = _run_data(config, dataset, version, date)
        return self._data[key]

    def held_out(self, dataset: data.Dataset, batch_size: int, rows: slice) -> Sequence[data.Batch]:
        """A few batches are kept in memory, and many are read again for each score."""
        if (dataset, batch_size) not in self._held_out:
            batches = dataset.held_out_batches(batch_size, rows)
            are_few = len(batches) * batch_size * dataset.context <= _MAX_TOKENS_IN_MEMORY
            self._held_out[dataset, batch_size] = list(batches) if are_few else batches
        return self._held_out[dataset, batch_size]

    def _tokenizer_options(self, config: TrainConfig, stored: Description) -> dict[str, Any]:
        """A run that continues keeps its tokenizer, whatever has become of the one that it was copied from."""
        earlier = config_of(stored) if stored.get("data", {}).get("has_own_tokenizer") else None
        if earlier and (earlier.tokenizer, earlier.chat_template) == (config.tokenizer, config.chat_template):
            return {"tokenizer": RunFolder(config.out).path / TOKENIZER, "chat_template": None, "vocab_size": None}
        base = self.base(config)
        return {} if base is None else {"tokenizer": base.folder}

    def _load(self, config: TrainConfig, options: dict[str, Any]) -> data.Dataset:
        base = self.base(config)
        if base and config.context > base.config.context:
            raise ValueError(
                f"context must be at most the pretrained model's {base.config.context}, got {config.context}"
            )
        if config.data is not None:
            dataset = data.load(config.data, progress=self._progress, **options)
        else:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "python-reference.txt")
                file.write_bytes(python_reference())
                dataset = data.load(file, cache=False, progress=self._progress, **options)

        if base and dataset.highest_id >= base.config.vocab_size:
            vocabulary = f"[0, {base.config.vocab_size})"
            raise ValueError(
                f"the tokenised data has the token id {dataset.highest_id}, outside the vocabulary {vocabulary}"
            )
        if dataset.kind == "text" and dataset.tokenizer is None and config.model.vocab_size != BYTE_VALUES:
            raise ValueError(f"model.vocab_size must be 256 to model bytes, got {config.model.vocab_size}")
        return dataset


def _loading_options(config: TrainConfig, version: int, date: str) -> dict[str, Any]:
    """For `data.load`."""
    sets_size = config.tokenizer == "bpe" and config.model.vocab_size != BYTE_VALUES
    return {
        "context": config.context,
        "tokenizer": config.tokenizer,
        "vocab_size": config.model.vocab_size if sets_size else None,
        "chat_template": config.chat_template,
        "held_out": config.held_out,
        "data_format": config.data_format,
        "text_field": config.text_field,
        "skip_malformed": config.skip_malformed,
        "date": datetime.date.fromisoformat(date),
        "order_by_table": version == 1,
    }


def _run_data(config: TrainConfig, dataset: data.Dataset, version: int, date: str) -> RunData:
    tokenizer = dataset.tokenizer
    has_own_tokenizer = tokenizer is not None and (config.pretrained is None or config.chat_template is not None)
    facts = {
        "version": version,
        "kind": dataset.kind,
        "vocab_size": dataset.vocab_size,
        "has_own_tokenizer": has_own_tokenizer,
        "stop_token": dataset.stop_token,
        "too_long": dataset.too_long,
        "date": date,
    }
    description: Description = {"data_sha256": dataset.digest(), "data": facts}
    if tokenizer is None:
        return RunData(dataset, description, {})
    files = tokenizer.files() if has_own_tokenizer else {}
    attachments = {f"{TOKENIZER}/{name}": content for name, content in files.items()}
    return RunData(dataset, description | {"tokens_sha256": dataset.tokens_digest()}, attachments)


def with_vocabulary(config: TrainConfig, description: Description) -> TrainConfig:
    """A new model has room for every token of its data."""
    needed = description.get("data", {}).get("vocab_size", BYTE_VALUES)
    if config.pretrained is not None or needed <= config.model.vocab_size:
        return config
    return with_settings(config, {"model.vocab_size": needed})


def ready_for_text(trained: Model, folder: RunFolder, description: Description) -> Model:
    """The model with what `zoo.reply` asks of one: its tokenizer's folder, and the token that it learnt to stop at."""
    facts = description.get("data", {})
    stop_token = facts.get("stop_token")
    model: Any = jax.tree.map(lambda leaf: leaf, trained)
    if facts.get("has_own_tokenizer"):
        model.source = str(folder.path.resolve() / TOKENIZER)
    if isinstance(trained, zoo.Decoder):
        if stop_token not in (None, *trained.stop_tokens):
            ends = {"eos_token_id": [*trained.stop_tokens, stop_token]}
            model.generation_json = json.dumps(json.loads(trained.generation_json) | ends)
        return model
    if stop_token is not None:
        model.stop_tokens = (stop_token,)
    if facts.get("has_own_tokenizer"):  # One from the hub may have a template that this model has never seen.
        model.knows_chat = facts["kind"] == "conversations"
    return model
