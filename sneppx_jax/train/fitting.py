"""Train what a `TrainConfig` describes, and open the result."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from sneppx_jax.model import Sneppx
from sneppx_jax.train import hosts, report, signals, verdicts
from sneppx_jax.train.compiled import first_state
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.language import Inputs, LanguageRecipe, plan_run, traced_hyperparameters
from sneppx_jax.train.layout import OneRun
from sneppx_jax.train.loop import Loop
from sneppx_jax.train.pretrained import Base
from sneppx_jax.zoo import Decoder

SCORE = "val_bits_per_byte"


class Result(NamedTuple):
    """Where `fit` ended."""

    model: Sneppx | Decoder  # As `load_model` gives it, but where the run left it on the devices.
    step: int
    val_bits_per_byte: float
    corpus: Corpus


def fit(config: TrainConfig, *, progress: bool = True, stop: Callable[[], bool] = lambda: False) -> Result:
    """Train until `config.steps`, from the last checkpoint in `config.out` if there is one.

    A setting that `config` was not given takes the value of the run in that folder. When `stop()` turns true, the run
    saves and returns early. On Ctrl-C, SIGTERM or SIGHUP it saves, then raises KeyboardInterrupt or SystemExit.

    Raises:
        ValueError: The data or the pretrained model is unusable, or the folder holds something else.
        FloatingPointError: The loss is no longer finite. The last good checkpoint is kept.
    """
    inputs = Inputs()
    with hosts.together():
        folder = RunFolder(config.out)
        config = config.continuing(folder.stored_config())
        run = plan_run(config, inputs)
    loop = Loop([run], OneRun.create(config.sharding))

    with (
        folder.claim(run.describe()),
        verdicts.kept(folder.path, is_new=not folder.holds_work()),
        signals.deferred() as signal,
    ):
        loop.resume(prepare_step=run.active)
        with hosts.together():
            if hosts.is_first():
                folder.describe(run.describe())
        opening = f"Resuming from step {run.step}." if run.step else "Starting a new run."
        with report.progress_bar(run.step, run.steps, opening, enabled=progress) as show:
            for _ in loop.train(stop, signal):
                if run.failure is None:
                    show(run.step, _status(run.records[-1]), SCORE in run.records[-1])
        report.plot_losses(run)
        if run.failure:
            kept = f"the checkpoint of step {run.saved_step} is kept" if run.saved_step else "nothing was saved"
            raise FloatingPointError(f"{run.failure}; {kept}. Try a lower --lr in a new --out")
        if loop.signal:
            report.say(f"Saved step {run.step} in {config.out}; the same command resumes.")
            signals.end_with(loop.signal)

    last = run.records[-1] if run.records else {}
    is_scored = last.get("step") == run.step and SCORE in last
    bits = last[SCORE] if is_scored else float(loop.evaluate()[0])
    model = loop.frozen.with_lora(loop.state.model) if config.lora_rank else loop.state.model
    return Result(model, run.step, bits, inputs.corpus(config))


def _status(record: Record) -> str:
    status = f"step {record['step']}: loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
    if SCORE in record:
        status += f", held-out {record[SCORE]:.3f} bits/byte"
    return status


def load_model(path: Path | str, *, pretrained: str | Path | None = None, step: int | None = None) -> Sneppx | Decoder:
    """The model of a run's latest readable checkpoint, on the default device.

    That is a `Sneppx` with its averaged weights and its memory or, after fine-tuning, a `zoo.Decoder`.

    Args:
        pretrained: Where the base model is now, if it has moved.
        step: Take this checkpoint, and no other.
    """
    folder = RunFolder(path)
    description = folder.manifest.read()
    if "config" not in description:
        raise ValueError(f"{path} was trained by a recipe; run its sweep again, and take the model from the result")
    config = TrainConfig.from_identity(description["config"])
    make_recipe = LanguageRecipe.create(config)
    frozen = None
    if config.pretrained is not None:
        base = Base(pretrained) if pretrained else Base(config.pretrained, description.get("base_revision"))
        base.check_is_base_of(folder.path, description.get("base_sha256", {}), with_weights=bool(config.lora_rank))
        architecture = dataclasses.replace(base.config, tie_word_embeddings=description.get("base_tied", False))
        make_recipe = LanguageRecipe.create(config, architecture, str(base.folder))
        if config.lora_rank:
            frozen = base.frozen(config.quantize, False)
    hyperparameters = traced_hyperparameters(config)
    shapes = jax.eval_shape(lambda frozen: first_state(make_recipe(frozen, hyperparameters), 0), frozen)
    model = folder.model(shapes, step)
    return model if frozen is None else frozen.with_lora(model)
