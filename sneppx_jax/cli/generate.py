"""`sneppx generate`"""

from collections.abc import Sequence
from pathlib import Path

import tyro

from sneppx_jax.model import continue_text
from sneppx_jax.train import load_model


def generate(run_dir: Path, prompt: str, /, length: int = 400, temperature: float = 0.7, seed: int = 0) -> None:
    """Continue a prompt with the model of a training run.

    Args:
        run_dir: The run's folder.
        prompt: The text to continue. Put -- before one that starts with a dash.
        length: Bytes to add.
        temperature: 0 always takes the likeliest byte; 1 samples the model's own distribution.
        seed: Decides the sample.
    """
    print(continue_text(load_model(run_dir), prompt, length=length, temperature=temperature, seed=seed))


def run(arguments: Sequence[str]) -> None:
    tyro.cli(generate, args=arguments, prog="sneppx generate")
