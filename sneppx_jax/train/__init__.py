"""Training: a pure step for your own loop, a resumable loop over a text, fine-tuning and sweeps."""

from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.data.corpus import Corpus, python_reference, read_text
from sneppx_jax.train.batches import ordered_batches, shuffled_batches
from sneppx_jax.train.fitting import fit
from sneppx_jax.train.hosts import Hosts
from sneppx_jax.train.layout import shardings
from sneppx_jax.train.loading import load_model
from sneppx_jax.train.losses import Batch, language_model_loss
from sneppx_jax.train.memory import join_memory, split_memory
from sneppx_jax.train.recipe import Recipe
from sneppx_jax.train.results import RecipeResult, Result
from sneppx_jax.train.step import Metrics, MetricsWithAux, TrainState, train_step
from sneppx_jax.train.sweeps import LogUniform, Row, SweepResult, Trial, Uniform, sweep

__all__ = [
    "Batch",
    "Corpus",
    "Hosts",
    "LogUniform",
    "Metrics",
    "MetricsWithAux",
    "Recipe",
    "RecipeResult",
    "Result",
    "Row",
    "SweepResult",
    "TrainConfig",
    "TrainState",
    "Trial",
    "Uniform",
    "fit",
    "join_memory",
    "language_model_loss",
    "load_model",
    "ordered_batches",
    "python_reference",
    "read_text",
    "shardings",
    "shuffled_batches",
    "split_memory",
    "sweep",
    "train_step",
]
