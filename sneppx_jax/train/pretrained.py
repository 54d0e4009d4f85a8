"""The model that a fine-tuning run starts from: its files, their digests and its weights."""

import functools
import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp

from sneppx_jax import zoo
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.quant.weights import Precision
from sneppx_jax.train.manifest import Description
from sneppx_jax.zoo import hub, loading
from sneppx_jax.zoo.formats.gguf import header as gguf_header
from sneppx_jax.zoo.lora import Adapters

TEXT_FILES = ("config.json", "tokenizer.json")


def with_adapters(frozen: zoo.Decoder, adapters: Adapters, config: TrainConfig) -> zoo.Decoder:
    return frozen.with_lora(adapters, alpha=config.lora_alpha, dropout=config.lora_dropout or 0.0)


def _digests(files: dict[str, Path]) -> dict[str, str]:
    digests = {}
    for name, path in files.items():
        with path.open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


class Base:
    """A pretrained model's folder or GGUF file. A sweep's trials share one, and so one copy of the frozen weights."""

    def __init__(self, name_or_folder: str | Path, revision: str | None = None) -> None:
        self.folder = hub.absolute(hub.locate(name_or_folder, revision))
        on_hub = not Path(name_or_folder).expanduser().exists()
        self.name = str(name_or_folder if on_hub else self.folder)
        self.revision = hub.commit_of(self.folder) if on_hub else None
        self.config = loading.read_config(self.folder)
        self.frozen = functools.lru_cache(maxsize=1)(self._frozen)

    @classmethod
    def of_run(cls, description: Description, moved_to: str | Path | None) -> "Base":
        """The base that a run.json names, at the commit that it was fine-tuned from."""
        return cls(moved_to) if moved_to else cls(description["config"]["pretrained"], description.get("base_revision"))

    @functools.cached_property
    def architecture(self) -> zoo.LLMConfig:
        """The config as `zoo.load` will find it."""
        return loading.open_checkpoint(self.folder, self.config).config

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Of the files that decide the loss."""
        weights = {path.name: path for path in sorted(self.folder.glob("*.safetensors"))}
        return _digests(self._text_files | weights)

    @property
    def _text_files(self) -> dict[str, Path]:
        """Those with the config and the tokenizer. A GGUF file has everything, under a name that may change."""
        if gguf_header.is_gguf(self.folder):
            return {f"GGUF part {number}": path for number, path in enumerate(gguf_header.files_of(self.folder), 1)}
        return {name: self.folder / name for name in TEXT_FILES if (self.folder / name).exists()}

    def describe(self) -> Description:
        """For run.json."""
        tied = self.architecture.tie_word_embeddings
        return {"base_sha256": self.digests, "base_revision": self.revision, "base_tied": tied}

    def check_is_base_of(self, run: Path, stored: dict[str, str], *, with_weights: bool) -> None:
        """A full fine-tune has all its own weights, and needs only the base's architecture and tokenizer."""
        digests = self.digests if with_weights else _digests(self._text_files)
        names = stored | digests if with_weights else (*TEXT_FILES, *digests)
        for name in names:
            if stored.get(name) != digests.get(name):
                raise ValueError(f"{name} in {self.folder} is not the one that {run} was fine-tuned from")

    def master(self, on_host: bool) -> zoo.Decoder:
        """Float32 weights, since 16 bits would lose most updates. Each call gives new ones, for a run to consume."""
        with jax.default_device("cpu" if on_host else None):
            return zoo.load(self.folder, dtype=jnp.float32, dequantize=True)

    def _frozen(self, quantize: Precision | None, on_host: bool) -> zoo.Decoder:
        with jax.default_device("cpu" if on_host else None):
            return zoo.load(self.folder, quantize=quantize)
