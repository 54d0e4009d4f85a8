"""Training: a pure step for your own loop, a resumable loop over a text, fine-tuning and sweeps."""

from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus, python_reference, read_text
from sneppx_jax.train.hosts import Hosts
from sneppx_jax.train.layout import shardings
from sneppx_jax.train.recipe import Recipe
from sneppx_jax.train.runs import Result, fit, load_model
from sneppx_jax.train.step import Batch, Metrics, TrainState, join_memory, language_model_loss, split_memory, train_step
from sneppx_jax.train.sweeps import LogUniform, Row, SweepResult, Trial, Uniform, sweep

__all__ = [
    "Batch",
    "Corpus",
    "Hosts",
    "LogUniform",
    "Metrics",
    "Recipe",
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
    "python_reference",
    "read_text",
    "shardings",
    "split_memory",
    "sweep",
    "train_step",
]
