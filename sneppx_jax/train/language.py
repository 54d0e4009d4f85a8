"""From a `TrainConfig` to a run: of a new SNEPPX model, a pretrained one, or adapters over a pretrained one."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from sneppx_jax import ops, optim, zoo
from sneppx_jax._core.trees import dotted
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.model import Sneppx
from sneppx_jax.train import evaluation, losses, report
from sneppx_jax.train.folder import RunFolder
from sneppx_jax.train.inputs import Inputs, with_vocabulary
from sneppx_jax.train.layout import OneRun
from sneppx_jax.train.losses import Batch, Loss, language_model_loss
from sneppx_jax.train.manifest import Description
from sneppx_jax.train.pretrained import with_adapters
from sneppx_jax.train.recipe import Hyperparameters, Recipe
from sneppx_jax.train.run import VAL_LOSS, Run, Unit
from sneppx_jax.zoo import lora

BITS_PER_BYTE = "val_bits_per_byte"

TRACED = {"lr": 1.0, "weight_decay": 0.0, "warmup_steps": 0, "decay_steps": 1, "clip_norm": 1.0, "average": 0.5}
"""Settings that compiled code takes as arguments, each with a value to stand for it when configs are compared."""

_NOT_HIDDEN = {"embedding", "layer_embedding", "positions", "ngrams", "head", "router", "rates", "taps", "filters"}
"""Matrices with a row or a column for each token, position, expert, level or distance. Muon leaves them to AdamW."""


def traced_hyperparameters(config: TrainConfig) -> dict[str, np.ndarray]:
    resolved = config.resolved()
    values = {name: getattr(resolved, name) for name in TRACED}
    values["average"] = values["average"] or None  # Then there is no second copy of the weights.
    return {name: np.asarray(value, np.float32) for name, value in values.items() if value is not None}


def learning_rate(hyperparameters: Hyperparameters, step: Array) -> Array:
    """It does not depend on `steps`, so a run that is continued equals one that was longer from the start."""
    rate = hyperparameters["lr"]
    if "decay_steps" in hyperparameters:
        progress = step / hyperparameters["decay_steps"]
        rate = optim.cosine(rate / 10, rate, 1)(progress)
    warm_up = jnp.minimum((step + 1) / jnp.maximum(hyperparameters["warmup_steps"], 1), 1)
    return (rate * warm_up).astype(jnp.float32)


def _matrices(model: PyTree) -> PyTree:
    def is_matrix(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
        return leaf.ndim > 1 and not dotted(path).endswith((".log_rate", "_bias", "_norm", "_scales"))

    return jax.tree.map_with_path(is_matrix, model)


def _hidden_matrices(model: PyTree) -> PyTree:
    """Those for Muon, which map one hidden vector to another."""

    def is_hidden(path: jax.tree_util.KeyPath, is_matrix: bool) -> bool:
        return is_matrix and not _NOT_HIDDEN.intersection(dotted(path).split("."))

    return jax.tree.map_with_path(is_hidden, _matrices(model))


@dataclass(frozen=True)
class LanguageRecipe:
    """The `MakeRecipe` of all the runs that differ only in seed, length, data and `TRACED` settings."""

    config: TrainConfig
    architecture: zoo.LLMConfig | None = None  # Of the pretrained model.
    source: str | None = None  # Its folder.

    @classmethod
    def create(
        cls, config: TrainConfig, architecture: zoo.LLMConfig | None = None, source: str | None = None
    ) -> "LanguageRecipe":
        stand_ins = {name: TRACED[name] for name in traced_hyperparameters(config)}
        compiled_in = {"gradient_checkpointing": config.gradient_checkpointing}
        shared = TrainConfig.from_identity(config.identity() | stand_ins | compiled_in | {"seed": 0})
        return cls(shared, architecture, source)

    def __call__(self, frozen: zoo.Decoder | None, hyperparameters: Hyperparameters) -> Recipe:
        config = self.config

        def init(key: PRNGKeyArray) -> PyTree:
            if frozen is not None:
                return zoo.init_lora(frozen, config.lora_rank or 0, key, targets=config.lora_modules)
            if self.architecture is not None:
                return zoo.Decoder(self.architecture, rngs=nnx.Rngs(key), source=self.source)
            return Sneppx(config.model_config(), rngs=nnx.Rngs(key))

        def cross_entropy(trained: PyTree, batch: Batch, key: PRNGKeyArray | None = None) -> Loss:
            model = trained if frozen is None else with_adapters(frozen, trained, config)
            if self.architecture is not None:
                model = model.with_gradient_checkpointing(config.gradient_checkpointing)
            return losses.cross_entropy(model, batch, key, backend=config.backend)

        is_new = self.architecture is None
        privacy_key = None if config.privacy_seed is None else jax.random.key(config.privacy_seed, impl="threefry2x32")
        return Recipe(
            init=init,
            loss_fn=functools.partial(language_model_loss, backend=config.backend) if is_new else cross_entropy,
            score=cross_entropy,
            optimizer=self._optimizer(hyperparameters),
            average=hyperparameters.get("average"),
            clip_norm=hyperparameters.get("clip_norm"),
            micro_batches=config.micro_batches,
            compute_dtype=config.compute_dtype,
            privacy_key=privacy_key,
        )

    def _optimizer(self, hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        name = str(self.config.optimizer)
        options: dict[str, dict[str, object]] = {
            "adamw": {"mask": _matrices},
            "muon": {"mask": _matrices, "matrices": _hidden_matrices, "backend": self.config.backend},
        }
        return optim.OptimizerConfig(optim.OptimizerType(name), beta2=0.99).build(
            lr=functools.partial(learning_rate, hyperparameters),
            weight_decay=hyperparameters["weight_decay"],
            **options.get(name, {}),
        )


def plan_run(config: TrainConfig, inputs: Inputs) -> Run:
    """Whatever is wrong with the settings or the files raises here, before anything is written."""
    folder = RunFolder(config.out)
    layout = OneRun.create(config.sharding)
    _check_batch_divides(config, layout.mesh.size)
    if config.tensorboard:
        report.check_tensorboard()
    corpus, data_description, attachments = inputs.run_data(config)
    rows = _own_rows(config.batch_size)
    held_out_size = config.batch_size // config.micro_batches
    tokens_per_byte = corpus.tokens_per_byte

    description: Description = {"format_version": 1} | data_description
    run = Run(
        make_recipe=LanguageRecipe.create(with_vocabulary(config, description)),
        hyperparameters=traced_hyperparameters(config),
        seed=config.seed,
        batch=functools.partial(corpus.training_batch, config.seed, batch_size=config.batch_size, rows=rows),
        held_out=inputs.held_out(corpus, held_out_size, _own_rows(held_out_size)),
        steps=config.steps,
        eval_every=config.eval_every,
        checkpoint_every=config.checkpoint_every,
        folder=folder,
        describe=lambda: description,
        attachments=attachments,
        tensorboard=config.tensorboard,
        score_unit=Unit(BITS_PER_BYTE, tokens_per_byte / math.log(2)) if tokens_per_byte else VAL_LOSS,
        speed_unit=Unit("tokens_per_second", config.batch_size * config.context),
    )
    if base := inputs.base(config):
        config = dataclasses.replace(config, pretrained=base.name)
        description |= base.describe()
        run.make_recipe = LanguageRecipe.create(config, base.architecture, str(base.folder))
        on_host = layout.mesh.size > 1  # Weights to divide among devices may not fit the first one.
        if config.lora_rank:
            lora.targeted(base.architecture, config.lora_modules)  # It refuses a name that the model lacks.
            run.frozen = functools.partial(base.frozen, config.quantize, on_host)
        else:
            run.pretrained = functools.partial(base.master, on_host)
    description |= {"config": config.identity(), "options": config.options()}
    if config.backend not in (None, "xla"):
        _check_backend(run, layout)
    return run


def _check_batch_divides(config: TrainConfig, devices: int) -> None:
    multiple = devices * config.micro_batches
    if config.batch_size % multiple:
        parts = f" in {config.micro_batches} micro-batches" if config.micro_batches > 1 else ""
        raise ValueError(
            f"batch_size must be a multiple of {multiple} to divide over {devices} devices{parts}, "
            f"got {config.batch_size}"
        )


def _own_rows(batch_size: int) -> slice:
    rows_a_process = batch_size // jax.process_count()
    first = rows_a_process * jax.process_index()
    return slice(first, first + rows_a_process)


def _check_backend(run: Run, layout: OneRun) -> None:
    def score(frozen: PyTree, model: PyTree) -> PyTree:
        return evaluation.score(run.make_recipe(frozen, run.hyperparameters), model, run.batch(0))

    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), run.state_shapes(layout).model)
    ops.which_backend(score, run.frozen(), model)
