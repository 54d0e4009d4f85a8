"""Training: a pure step for your own loop, and a resumable loop over a text."""

from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus, python_reference, read_text
from sneppx_jax.train.loop import Result, fit, load_model
from sneppx_jax.train.step import Batch, Metrics, TrainState, join_memory, language_model_loss, split_memory, train_step

__all__ = [
    "Batch",
    "Corpus",
    "Metrics",
    "Result",
    "TrainConfig",
    "TrainState",
    "fit",
    "join_memory",
    "language_model_loss",
    "load_model",
    "python_reference",
    "read_text",
    "split_memory",
    "train_step",
]
