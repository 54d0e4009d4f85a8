"""Everything that decides a training run."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sneppx_jax import optim
from sneppx_jax._checks import check_choice, check_int, check_range
from sneppx_jax.model import Sneppx, SneppxConfig
from sneppx_kernels.runtime.dispatch import BackendName, check_backend

_MAY_CHANGE = ("data", "out", "steps", "checkpoint_every", "eval_every")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Train a SNEPPX language model on the bytes of a text. Running the same command again resumes."""

    data: Path | None = None
    """A text file. By default, the language reference that ships with Python."""
    out: Path = Path("runs/default")
    """The run's folder."""
    steps: int = 750
    """Updates in all. Raise it to continue a finished run."""
    seed: int = 0
    """Decides the initial weights, the order of the data, dropout and routing noise."""
    privacy_seed: int | None = None
    """Makes the fm stage's privacy noise repeatable, and so useless against anyone who reads run.json."""
    batch_size: int = 8
    """Windows of text in one update."""
    context: int = 256
    """Bytes in a window."""
    micro_batches: int = 1
    """Accumulate each update over this many parts of the batch."""
    optimizer: Literal["sgd", "adam", "adamw", "rmsprop", "adagrad"] = "adamw"
    """The update rule."""
    lr: float = 5e-3
    """Learning rate after the warm-up."""
    warmup_steps: int = 50
    """Steps over which the learning rate rises."""
    decay_steps: int | None = None
    """Lower the learning rate along a cosine, to a tenth at this step. None keeps it constant."""
    weight_decay: float | None = None
    """By default 0.1 for AdamW, which decays only the matrices, and 0 for the other optimizers."""
    clip_norm: float | None = 1.0
    """Largest gradient norm."""
    average: float = 0.1
    """Evaluate and sample a running mean of the weights over about this share of the steps; 0 takes the last."""
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 gives mixed precision."""
    backend: BackendName | None = None
    """Force a backend for every kernel; xla runs the same model on stock JAX operations."""
    checkpoint_every: int = 250
    """Steps between checkpoints."""
    eval_every: int = 250
    """Steps between evaluations on the held-out text."""
    model: SneppxConfig = field(default_factory=SneppxConfig)

    def __post_init__(self) -> None:
        counts = ("steps", "batch_size", "context", "micro_batches", "checkpoint_every", "eval_every")
        check_int(1, **{name: getattr(self, name) for name in counts})
        check_int(0, seed=self.seed, warmup_steps=self.warmup_steps)
        check_range(0, 2**31, seed=self.seed, steps=self.steps, warmup_steps=self.warmup_steps)
        if self.privacy_seed is not None:
            check_int(0, privacy_seed=self.privacy_seed)
            check_range(0, 2**31, privacy_seed=self.privacy_seed)
        check_range(0, open_low=True, lr=self.lr)
        if self.weight_decay is None:
            object.__setattr__(self, "weight_decay", 0.1 if self.optimizer == "adamw" else 0.0)
        check_range(0, weight_decay=self.weight_decay)
        check_range(0, 1, average=self.average)
        check_choice([kind.value for kind in optim.OptimizerType], optimizer=self.optimizer)
        check_choice(("float32", "bfloat16"), compute_dtype=self.compute_dtype)
        check_backend(self.backend)
        if self.clip_norm is not None:
            check_range(0, open_low=True, clip_norm=self.clip_norm)
        if self.decay_steps is not None:
            check_int(1, decay_steps=self.decay_steps)
            check_range(1, 2**31, decay_steps=self.decay_steps)
        if self.batch_size % self.micro_batches:
            raise ValueError(f"micro_batches must divide batch_size={self.batch_size}, got {self.micro_batches}")
        if self.model.vocab_size != 256:
            raise ValueError(f"model.vocab_size must be 256 to model bytes, got {self.model.vocab_size}")

    def model_config(self) -> SneppxConfig:
        """The model, with attention that never looks further back than it did in training."""
        window = min(self.model.attention.window or self.context, self.context)
        return dataclasses.replace(self.model, attention=dataclasses.replace(self.model.attention, window=window))

    def learning_rate(self, step: Array) -> Array:
        """It does not depend on `steps`, so a run that is continued equals one that was longer from the start."""
        rate = self.lr if self.decay_steps is None else optim.cosine(self.lr / 10, self.lr, self.decay_steps)(step)
        return rate * jnp.minimum((step + 1) / max(self.warmup_steps, 1), 1).astype(jnp.float32)

    def build_optimizer(self) -> optax.GradientTransformation:
        config = optim.OptimizerConfig(
            optim.OptimizerType(self.optimizer), weight_decay=self.weight_decay or 0, beta2=0.99
        )
        return config.build(lr=self.learning_rate, **({"mask": _matrices} if self.optimizer == "adamw" else {}))

    def identity(self) -> dict[str, Any]:
        """The settings that decide the weights at each step, as JSON data."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _MAY_CHANGE}

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        return _build(cls, identity)


def _build(kind: Any, values: dict[str, Any]) -> Any:
    kinds = {item.name: item.type for item in dataclasses.fields(kind)}
    return kind(**{name: _build(kinds[name], x) if isinstance(x, dict) else x for name, x in values.items()})


def _matrices(model: Sneppx) -> Sneppx:
    def is_matrix(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
        return leaf.ndim > 1 and not jax.tree_util.keystr(path).endswith((".log_rate.value", ".dt_bias.value"))

    return jax.tree.map_with_path(is_matrix, model)
