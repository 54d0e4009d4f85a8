"""Sweeps: many trials of one recipe or config, side by side under `vmap`."""

from sneppx_jax.train.sweeps.results import Row, SweepResult, Trial
from sneppx_jax.train.sweeps.search import sweep
from sneppx_jax.train.sweeps.space import LogUniform, Uniform

__all__ = ["LogUniform", "Row", "SweepResult", "Trial", "Uniform", "sweep"]
