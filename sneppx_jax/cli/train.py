"""`sneppx train`"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import jax
import tyro

from sneppx_jax import zoo
from sneppx_jax._core.freed_memory import keep_if_on_cpu
from sneppx_jax._core.text import harmless
from sneppx_jax.cli import _first_use, _programs
from sneppx_jax.cli._options import folder_option, parse
from sneppx_jax.model import Sneppx, continue_text
from sneppx_jax.train import Hosts, Result, TrainConfig, fit
from sneppx_jax.train.folder import RunFolder


@dataclass(frozen=True)
class Options:
    """Train a SNEPPX model on the bytes of a text, or fine-tune a pretrained one.

    The same command resumes. An option that is not given then takes the folder's value.
    """

    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
    hosts: Annotated[Hosts, tyro.conf.arg(name="")]


def run(arguments: Sequence[str]) -> None:
    stored = RunFolder(folder_option(arguments, TrainConfig.out)).stored_config()
    options = parse(Options, arguments, "sneppx train", default=Options(stored or TrainConfig(), Hosts()))
    if options.hosts.coordinator:
        _programs.stop_keeping()
    _first_use.tune_training([options.config])
    _first_use.patient(options.hosts).connect()
    keep_if_on_cpu()
    result = fit(options.config)
    if jax.process_index() == 0:
        _summarise(options.config, result)


def _summarise(config: TrainConfig, result: Result) -> None:
    model = result.model
    if result.step > config.steps:
        print(f"The run is already past --steps {config.steps}, so nothing was trained.", file=sys.stderr)
    print(
        f"After {result.step} steps: {result.val_bits_per_byte:.3f} bits per byte on held-out text; "
        f"xz -9 needs {result.corpus.xz_bits_per_byte():.3f}."
    )
    if isinstance(model, Sneppx) and model.memory and "fm" in config.model.stages:
        spent = model.epsilon_spent()
        print(f"The memory syncs of all blocks have spent epsilon {spent:.3g}.", end=" ")
        print("The weights and checkpoints are not private.")
    if config.sharding or jax.process_count() > 1:  # The model may not fit one device.
        print(f"Metrics, a loss plot and checkpoints are in {config.out}.")
        return
    print(f"Metrics, a loss plot and checkpoints are in {config.out}. A sample:\n")
    if isinstance(model, Sneppx):
        print(continue_text(model, "The ", seed=config.seed))
    else:
        print(harmless("".join(["The", *zoo.reply(model, "The", 64, chat=False, generation_config=False)])))
