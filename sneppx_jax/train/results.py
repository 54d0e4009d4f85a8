"""What `fit` returns. Each prints as a line, whatever the size of its model and its data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxtyping import PyTree

from sneppx_jax._core.display import brief
from sneppx_jax.data import Dataset
from sneppx_jax.model import Sneppx
from sneppx_jax.train import report
from sneppx_jax.train.folder import Record
from sneppx_jax.zoo import Decoder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result(NamedTuple):
    """Where the `fit` of a `TrainConfig` ended."""

    model: Sneppx | Decoder  # As `load_model` gives it, but where the run left it on the devices.
    step: int
    val_bits_per_byte: float  # NaN for token ids without a tokenizer.
    corpus: Dataset

    def __repr__(self) -> str:
        return f"Result(model={brief(self.model)}, step={self.step}, val_bits_per_byte={self.val_bits_per_byte:.3f})"


@dataclass(frozen=True, eq=False)
class RecipeResult:
    """Where the `fit` of a `Recipe` ended.

    Attributes:
        model: As `load_model` gives it, in evaluation mode, but where the run left it on the devices.
        step: The updates so far.
        metrics: The last step's, and the model's on the held-out batches, whose names start with `val_`.
        records: The metrics of each step, as in metrics.jsonl.
        folder: The run's folder, or None if it was trained in memory.
    """

    model: PyTree
    step: int
    metrics: dict[str, float]
    records: list[Record]
    folder: Path | None

    def plot(self) -> "Figure":
        """The loss and each metric over the steps, as in loss.png."""
        return report.metrics_figure(self.records)

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name!r}: {value:.4g}" for name, value in self.metrics.items())
        folder = "" if self.folder is None else f", folder={str(self.folder)!r}"
        return f"RecipeResult(model={brief(self.model)}, step={self.step}, metrics={{{metrics}}}{folder})"
