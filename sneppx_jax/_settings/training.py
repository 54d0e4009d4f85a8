"""Everything that decides a training run."""

from __future__ import annotations

import dataclasses
import os
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_type_hints

from sneppx_jax._core.options import Options, given_settings, with_settings
from sneppx_jax._core.value_checks import check_choice, check_int, check_range
from sneppx_jax._settings.model import SneppxConfig
from sneppx_kernels.runtime.backend_names import BackendName, check_backend

DataFormat = Literal["text", "json", "npy", "uint16", "uint32"]
OptimizerName = Literal["sgd", "adam", "adamw", "rmsprop", "adagrad", "muon"]

BYTE_VALUES = 256
PATHS = ("data", "held_out")
MAY_CHANGE = (
    *PATHS,
    "data_format",
    "text_field",
    "skip_malformed",
    "out",
    "steps",
    "checkpoint_every",
    "eval_every",
    "sharding",
    "tensorboard",
    "gradient_checkpointing",
)
_LORA_SETTINGS = ("lora_alpha", "lora_dropout", "lora_targets")
DERIVED = ("optimizer", "lr", "warmup_steps", "weight_decay", "average")
"""Settings for which None stands for a default that depends on other settings."""

BEFORE_THEY_EXISTED = {"ngrams.orders": (), "init_scale": 1.0, "embedding_gain": 1.0, "ser.expansion": 4}
"""What the model of a run that was stored without these settings had. Any other that it lacks has its default."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Options):
    """Train a SNEPPX model on texts or conversations, or fine-tune a pretrained one. The same command resumes."""

    data: Path | tuple[Path, ...] | None = None
    """Files, folders or glob patterns: texts, JSON Lines or token arrays. By default, Python's language reference."""
    held_out: Path | tuple[Path, ...] | None = None
    """The data to score. By default a tenth of the data, up to 256 KiB or 256 conversations."""
    tokenizer: str = "bytes"
    """For a new model: bytes, a name on the hub, a folder, or bpe to learn one of model.vocab_size (2,048) tokens."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template takes the place of the tokenizer's."""
    data_format: DataFormat | None = None
    """For every data file, in place of what its suffix says."""
    text_field: str | None = None
    """The field of each JSON record that holds its text, if that is not "text"."""
    skip_malformed: bool = False
    """Count and report the JSON records that cannot be read, and go on."""
    out: Path = Path("runs/default")
    """The run's folder."""
    pretrained: str | None = None
    """Fine-tune this model, given by its folder or its name on the Hugging Face hub."""
    lora_rank: int | None = None
    """Freeze the pretrained weights, and train adapters of this rank."""
    lora_alpha: float | None = None
    """An adapter's change is multiplied by this over the rank. By default it is the rank."""
    lora_dropout: float | None = None
    """The share of the adapters' inputs to drop while training."""
    lora_targets: str | None = None
    """Modules to adapt as PEFT does, such as q_proj,v_proj or all-linear. By default all, with fewer parameters."""
    quantize: Literal["int8", "int4"] | None = None
    """Keep the frozen weights in this precision."""
    steps: int = 750
    """Updates in all. Raise it to continue a finished run."""
    seed: int = 0
    """Decides the initial weights, the order of the data, dropout and routing noise."""
    privacy_seed: int | None = None
    """Makes the fm stage's privacy noise repeatable, and so useless against anyone who reads run.json."""
    batch_size: int = 8
    """Windows of text in one update."""
    context: int = 256
    """Tokens in a window. By default a token is a byte."""
    micro_batches: int = 1
    """Accumulate each update over this many parts of the batch."""
    optimizer: OptimizerName | None = None
    """The update rule. By default muon, and adamw for a pretrained model."""
    lr: float | None = None
    """Learning rate after the warm-up. By default 0.01 for Muon, else 5e-3; 3e-5 if pretrained, 3e-4 for adapters."""
    warmup_steps: int | None = None
    """Steps over which the learning rate rises. By default 10 for Muon or a pretrained model, else 50."""
    decay_steps: int | None = None
    """Lower the learning rate along a cosine, to a tenth at this step. None keeps it constant."""
    weight_decay: float | None = None
    """By default 0.3 for Muon and 0.1 for AdamW, which decay only matrices; 0 for others or a pretrained model."""
    clip_norm: float | None = 1.0
    """Largest gradient norm."""
    average: float | None = None
    """Average the weights over about this share of the steps. By default 0.2 for Muon, else 0.1; 0 if pretrained."""
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 gives mixed precision."""
    gradient_checkpointing: bool | None = None
    """Compute each layer of a pretrained model again for its gradient. By default only if memory is short."""
    backend: BackendName | None = None
    """Force a backend for every kernel; xla runs the same model on stock JAX operations."""
    sharding: Literal["data", "full"] | None = None
    """Use every device: data divides the batch, and full also the weights and the optimizer's state."""
    tensorboard: bool = False
    """Also log for TensorBoard."""
    checkpoint_every: int = 250
    """Steps between checkpoints."""
    eval_every: int = 250
    """Steps between evaluations on the held-out text."""
    model: SneppxConfig = field(default_factory=SneppxConfig)
    """The shape of a new model."""

    def __post_init__(self) -> None:
        for name in PATHS:
            object.__setattr__(self, name, _as_paths(name, getattr(self, name)))
        self._check_numbers()
        check_choice((None, *get_args(DataFormat)), data_format=self.data_format)
        check_choice((None, *get_args(OptimizerName)), optimizer=self.optimizer)
        check_choice(("float32", "bfloat16"), compute_dtype=self.compute_dtype)
        check_choice((None, "data", "full"), sharding=self.sharding)
        check_choice((None, "int8", "int4"), quantize=self.quantize)
        check_backend(self.backend)
        if self.batch_size % self.micro_batches:
            raise ValueError(f"micro_batches must divide batch_size={self.batch_size}, got {self.micro_batches}")
        if self.model.vocab_size < BYTE_VALUES:
            raise ValueError(f"model.vocab_size must be 256 for bytes, or more; got {self.model.vocab_size}")
        for name in self._unless_none("tokenizer", "chat_template"):
            object.__setattr__(self, name, os.fspath(getattr(self, name)))
        self._check_fine_tuning()

    def _unless_none(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _check_numbers(self) -> None:
        counts = ("steps", "batch_size", "context", "micro_batches", "checkpoint_every", "eval_every")
        positive = {name: getattr(self, name) for name in counts} | self._unless_none("decay_steps", "lora_rank")
        natural: dict[str, Any] = {"seed": self.seed} | self._unless_none("privacy_seed", "warmup_steps")
        check_int(1, **positive)
        check_int(0, **natural)
        check_range(0, 2**31, **positive, **natural)
        check_range(0, open_low=True, **self._unless_none("lr", "clip_norm"))
        check_range(0, **self._unless_none("weight_decay"))
        check_range(0, 1, **self._unless_none("average"))

    def _check_fine_tuning(self) -> None:
        check_choice((None, True, False), gradient_checkpointing=self.gradient_checkpointing)
        check_range(0, open_low=True, **self._unless_none("lora_alpha"))
        check_range(0, 1, **self._unless_none("lora_dropout"))
        if not isinstance(self.lora_targets, str | None):
            raise TypeError(f"lora_targets must be names with commas between them, got {self.lora_targets!r}")
        if not self.lora_rank:
            for name in self._unless_none(*_LORA_SETTINGS):
                raise ValueError(f"{name} applies only to adapters; give lora_rank too")
        if self.pretrained is None:
            for name in self._unless_none("lora_rank", "quantize", "gradient_checkpointing"):
                raise ValueError(f"{name} applies only to a pretrained model; name one with pretrained")
            return
        if not str(self.pretrained):
            raise ValueError("pretrained must be a folder or a name on the hub, got an empty text")
        if self.model != SneppxConfig():
            raise ValueError("the model options shape a new SNEPPX model, and cannot change a pretrained one")
        if self.tokenizer != "bytes":
            raise ValueError("a pretrained model has its own tokenizer, and cannot take another")
        if self.quantize and not self.lora_rank:
            raise ValueError("quantised weights cannot be trained; give lora_rank to train adapters over them")

    def resolved(self) -> Self:
        """With the defaults that depend on other settings filled in."""
        defaults: dict[str, Any]
        if self.pretrained is not None:
            lr = 3e-4 if self.lora_rank else 3e-5
            defaults = {"optimizer": "adamw", "lr": lr, "warmup_steps": 10, "weight_decay": 0.0, "average": 0.0}
        elif self.optimizer in (None, "muon"):
            defaults = {"optimizer": "muon", "lr": 0.01, "warmup_steps": 10, "weight_decay": 0.3, "average": 0.2}
        else:
            weight_decay = 0.1 if self.optimizer == "adamw" else 0.0
            defaults = {"lr": 5e-3, "warmup_steps": 50, "weight_decay": weight_decay, "average": 0.1}
        return dataclasses.replace(self, **defaults | self._unless_none(*DERIVED))

    def continuing(self, stored: Self | None) -> Self:
        """With `stored`'s value for each setting that this config was not given.

        Args:
            stored: The config of the run in the folder, if there is one.
        """
        if stored is None:
            return self
        given = given_settings(self)
        given = {name: value for name, value in given.items() if value is not None or name not in DERIVED}
        return with_settings(stored, given)

    @property
    def lora_modules(self) -> list[str] | None:
        """The names in `lora_targets`."""
        return None if self.lora_targets is None else self.lora_targets.replace(",", " ").split()

    def model_config(self) -> SneppxConfig:
        """The model, with attention that never looks further back than it did in training."""
        window = min(self.model.attention.window or self.context, self.context)
        return with_settings(self.model, {"attention.window": window})

    def identity(self) -> dict[str, Any]:
        """The settings that decide the weights at each step, as JSON data."""
        fine_tuning = ("pretrained", "lora_rank", *_LORA_SETTINGS, "quantize")
        unused = fine_tuning if self.pretrained is None else ("model", "tokenizer")
        values = dataclasses.asdict(self.resolved())
        return {name: value for name, value in values.items() if name not in (*MAY_CHANGE, *unused)}

    def options(self) -> dict[str, Any]:
        """The other settings but `out`, which may change when the run continues, as JSON data."""
        values = {name: getattr(self, name) for name in MAY_CHANGE if name != "out"}
        return values | {name: _absolute(values[name]) for name in PATHS}

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        """The inverse of `identity`, and of `options`.

        Args:
            identity: Settings as JSON data.
        """
        config = _build(cls, identity)
        if "model" not in identity:
            return config
        stored = given_settings(config.model)
        missing = {name: value for name, value in BEFORE_THEY_EXISTED.items() if name not in stored}
        return dataclasses.replace(config, model=with_settings(config.model, missing))


def _as_paths(name: str, given: Any) -> Path | tuple[Path, ...] | None:
    """One path is never in a tuple, so that equal settings compare equal."""
    if given is None:
        return None
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
        raise ValueError(f"{name} must be one or more paths, got {reprlib.repr(given)}")
    return Path(paths[0]) if len(paths) == 1 else tuple(map(Path, paths))


def _absolute(paths: Path | tuple[Path, ...] | None) -> str | list[str] | None:
    if isinstance(paths, tuple):
        return [str(path.expanduser().absolute()) for path in paths]
    return None if paths is None else str(paths.expanduser().absolute())


def _build(config_class: Any, values: dict[str, Any]) -> Any:
    classes = get_type_hints(config_class)
    nested = {name: _build(classes[name], value) for name, value in values.items() if isinstance(value, dict)}
    return config_class(**values | nested)
