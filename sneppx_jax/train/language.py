"""From a `TrainConfig` to a job: a new SNEPPX model, a pretrained one, or adapters over a pretrained one."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from sneppx_jax import ops, optim, tensor, zoo
from sneppx_jax._trees import dotted
from sneppx_jax.model import Sneppx
from sneppx_jax.train import report, trainer
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus, python_reference, read_text
from sneppx_jax.train.layout import Alone
from sneppx_jax.train.pretrained import Base
from sneppx_jax.train.recipe import Job, Recipe
from sneppx_jax.train.step import Batch, Loss, language_model_loss

TRACED = {"lr": 1.0, "weight_decay": 0.0, "warmup_steps": 0, "decay_steps": 1, "clip_norm": 1.0, "average": 0.5}
"""Settings that compiled code takes as arguments, each with the value that stands for it in a program."""


def traced_numbers(config: TrainConfig) -> dict[str, Any]:
    values = {name: getattr(config.resolved(), name) for name in TRACED}
    values["average"] = values["average"] or None  # Then there is no second copy of the weights.
    return {name: np.asarray(value, np.float32) for name, value in values.items() if value is not None}


def learning_rate(numbers: dict[str, Any], step: Array) -> Array:
    """It does not depend on `steps`, so a run that is continued equals one that was longer from the start."""
    rate = numbers["lr"]
    if "decay_steps" in numbers:
        rate = optim.cosine(rate / 10, rate, 1)(step / numbers["decay_steps"])
    return (rate * jnp.minimum((step + 1) / jnp.maximum(numbers["warmup_steps"], 1), 1)).astype(jnp.float32)


def _matrices(model: PyTree) -> PyTree:
    def is_matrix(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
        return leaf.ndim > 1 and not dotted(path).endswith((".log_rate", "_bias", "_norm"))

    return jax.tree.map_with_path(is_matrix, model)


@dataclass(frozen=True)
class LanguageProgram:
    """The `Program` of all the runs that differ only in seed, length, data and `TRACED` settings."""

    config: TrainConfig
    architecture: zoo.LLMConfig | None = None
    source: str | None = None

    @classmethod
    def create(cls, config: TrainConfig, *base: Any) -> "LanguageProgram":
        stand_ins = {name: TRACED[name] for name in traced_numbers(config)}
        return cls(TrainConfig.from_identity(config.identity() | stand_ins | {"seed": 0}), *base)

    def __call__(self, frozen: zoo.Decoder | None, numbers: dict[str, Array]) -> Recipe:
        config = self.config

        def init(key: PRNGKeyArray) -> PyTree:
            if frozen is not None:
                return zoo.init_lora(frozen, config.lora_rank or 0, key)
            if self.architecture is not None:
                return zoo.Decoder(self.architecture, rngs=nnx.Rngs(key), source=self.source)
            return Sneppx(config.model_config(), rngs=nnx.Rngs(key))

        def cross_entropy(trained: PyTree, batch: Batch, key: PRNGKeyArray | None = None) -> Loss:
            model = trained if frozen is None else frozen.with_lora(trained)
            padding = {"mask": batch.mask} if isinstance(model, Sneppx) else {}
            logits = model(batch.inputs, backend=config.backend, **padding)
            count = batch.targets.size if batch.mask is None else batch.mask.sum()
            return tensor.cross_entropy(logits, batch.targets, batch.mask, backend=config.backend), count

        new, seed = self.architecture is None, config.privacy_seed
        return Recipe(
            init=init,
            loss_fn=functools.partial(language_model_loss, backend=config.backend) if new else cross_entropy,
            score=cross_entropy,
            optimizer=self._optimizer(numbers),
            average=numbers.get("average"),
            clip_norm=numbers.get("clip_norm"),
            micro_batches=config.micro_batches,
            compute_dtype=config.compute_dtype,
            privacy_key=None if seed is None else jax.random.key(seed, impl="threefry2x32"),
        )

    def _optimizer(self, numbers: dict[str, Array]) -> optax.GradientTransformation:
        return optim.OptimizerConfig(optim.OptimizerType(self.config.optimizer), beta2=0.99).build(
            lr=functools.partial(learning_rate, numbers),
            weight_decay=numbers["weight_decay"],
            **({"mask": _matrices} if self.config.optimizer == "adamw" else {}),
        )


class Jobs:
    """Makes jobs that share whatever they have in common: a text, its tokens, a base model."""

    def __init__(self) -> None:
        self._base, self._corpus = functools.cache(Base), functools.cache(self._read)
        self._digest, self._held_out = functools.cache(Corpus.digest), functools.cache(self._cut)

    def corpus(self, config: TrainConfig) -> Corpus:
        return self._corpus(config.data, config.context, config.pretrained)

    def _read(self, path: Path | None, context: int, pretrained: str | None) -> Corpus:
        data = python_reference() if path is None else read_text(Path(path))
        return Corpus(data, context) if pretrained is None else self._base(pretrained).corpus(data, context)

    def _cut(self, corpus: Corpus, batch_size: int) -> list[Batch]:
        return list(corpus.held_out_batches(batch_size, _own_rows(batch_size)))

    def create(self, config: TrainConfig) -> Job:
        """Whatever is wrong with the settings or the files raises here, before anything is written."""
        layout, part = Alone.create(config.sharding), config.batch_size // config.micro_batches
        if part % (devices := layout.mesh.size):
            raise ValueError(
                f"batch_size must be a multiple of {devices * config.micro_batches} to divide over {devices} devices"
                f"{f' in {config.micro_batches} micro-batches' * (config.micro_batches > 1)}, got {config.batch_size}"
            )
        if config.tensorboard:
            report.check_tensorboard()
        corpus, rows = self.corpus(config), _own_rows(config.batch_size)
        manifest: dict[str, Any] = {"data_sha256": self._digest(corpus)}
        program, weights = LanguageProgram.create(config), dict[str, Any]()
        if config.pretrained is not None:
            base = self._base(config.pretrained)
            config = dataclasses.replace(config, pretrained=base.name)
            program = LanguageProgram.create(config, base.architecture, str(base.folder))
            tied = base.architecture.tie_word_embeddings
            manifest |= {"base_sha256": base.digests, "base_revision": base.revision, "base_tied": tied}
            if config.lora_rank:
                weights["frozen"] = functools.partial(base.frozen, config.quantize, devices > 1)
            else:
                weights["initial"] = functools.partial(base.master, devices > 1)
        job = Job(
            program=program,
            numbers=traced_numbers(config),
            seed=config.seed,
            batch=lambda step: corpus.training_batch(config.seed, step, config.batch_size, rows),
            held_out=functools.partial(self._held_out, corpus, part),
            steps=config.steps,
            eval_every=config.eval_every,
            checkpoint_every=config.checkpoint_every,
            score_name="val_bits_per_byte",
            score_scale=corpus.tokens_per_byte / math.log(2),
            speed_name="tokens_per_second",
            speed_scale=config.batch_size * config.context,
            tensorboard=config.tensorboard,
            manifest=lambda: manifest | {"config": config.identity()},
            **weights,
        )
        if config.backend not in (None, "xla"):
            _check_backend(job, layout)
        return job


def _own_rows(batch_size: int) -> slice:
    each = batch_size // jax.process_count()
    return slice(each * jax.process_index(), each * (jax.process_index() + 1))


def _check_backend(job: Job, layout: Alone) -> None:
    def score(frozen: PyTree, model: PyTree) -> Any:
        return trainer.score(job.program(frozen, job.numbers), model, job.batch(0))

    ops.which_backend(score, job.frozen(), jax.eval_shape(lambda x: x, trainer.state_shapes(job, layout).model))
