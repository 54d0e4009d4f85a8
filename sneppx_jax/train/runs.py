"""Train what a `TrainConfig` describes, and open the result."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sneppx_jax.model import Sneppx
from sneppx_jax.train import hosts, report
from sneppx_jax.train.config import TrainConfig
from sneppx_jax.train.data import Corpus
from sneppx_jax.train.folder import Record, RunFolder
from sneppx_jax.train.language import Jobs, LanguageProgram, traced_numbers
from sneppx_jax.train.layout import Alone
from sneppx_jax.train.loop import Loop, Run
from sneppx_jax.train.pretrained import TEXT_FILES, Base
from sneppx_jax.train.trainer import Trainer, create_state
from sneppx_jax.zoo import Decoder


class Result(NamedTuple):
    """Where `fit` ended."""

    model: Sneppx | Decoder  # As `load_model` gives it, but where the run left it on the devices.
    step: int
    val_bits_per_byte: float
    corpus: Corpus


def fit(config: TrainConfig, *, progress: bool = True, stop: Callable[[], bool] = lambda: False) -> Result:
    """Train until `config.steps`, from the last checkpoint in `config.out` if there is one.

    When `stop()` turns true, the run saves and returns early.

    Raises:
        ValueError: The data or the pretrained model is unusable, or the folder holds something else.
        FloatingPointError: The loss is no longer finite. The last good checkpoint is kept.
    """
    jobs = Jobs()
    with hosts.together():
        job = jobs.create(config)
    run, trainer = Run(job, RunFolder(config.out)), Trainer([job], Alone.create(config.sharding))
    loop = Loop([run], trainer)
    with loop.resumed():
        opening = f"Resuming from step {run.step}." if run.step else "Starting a new run."
        with report.progress_bar(run.step, job.steps, opening, enabled=progress) as show:
            for _ in loop.calls(stop):
                if run.failure is None:
                    show(run.step, _status(run.records[-1]), job.score_name in run.records[-1])
    if run.failure:
        kept = f"the checkpoint of step {run.saved_step} is kept" if run.saved_step else "nothing was saved"
        raise FloatingPointError(f"{run.failure}; {kept}. Try a lower --lr in a new --out")
    logged = {record["step"]: record.get(job.score_name) for record in run.records[-1:]}.get(run.step)
    bits = float(trainer.evaluate()[0]) if logged is None else logged
    model = trainer.state.model
    return Result(trainer.frozen.with_lora(model) if config.lora_rank else model, run.step, bits, jobs.corpus(config))


def _status(record: Record) -> str:
    status = f"step {record['step']}: loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s"
    return status + (f", held-out {record['val_bits_per_byte']:.3f} bits/byte" if "val_bits_per_byte" in record else "")


def load_model(path: Path | str, *, pretrained: str | Path | None = None) -> Sneppx | Decoder:
    """The model of a run's latest readable checkpoint, on the default device.

    That is a `Sneppx` with its averaged weights and its memory or, after fine-tuning, a `zoo.Decoder`.

    Args:
        pretrained: Where the base model is now, if it has moved.
    """
    folder = RunFolder(path)
    manifest = folder.manifest.read()
    if "config" not in manifest:
        raise ValueError(f"{path} was trained by a recipe; run its sweep again, and take the model from the result")
    config = TrainConfig.from_identity(manifest["config"])
    program, frozen = LanguageProgram.create(config), None
    if config.pretrained is not None:
        base = Base(pretrained) if pretrained else Base(config.pretrained, manifest.get("base_revision"))
        _check_base(base, manifest.get("base_sha256", {}), bool(config.lora_rank), path)
        architecture = dataclasses.replace(base.config, tie_word_embeddings=manifest.get("base_tied", False))
        program = LanguageProgram.create(config, architecture, str(base.folder))
        frozen = base.frozen(config.quantize, False) if config.lora_rank else None
    shapes = jax.eval_shape(lambda frozen: create_state(program(frozen, traced_numbers(config)), 0), frozen)
    model = folder.model(shapes)
    return model if frozen is None else frozen.with_lora(model)


def _check_base(base: Base, stored: dict[str, Any], weights: bool, path: Path | str) -> None:
    """A full fine-tune has all its own weights, and needs only the base's architecture and tokenizer."""
    for name in stored | base.digests if weights else TEXT_FILES:
        if stored.get(name) != (base.digests.get(name) if weights else base.digest(name)):
            raise ValueError(f"{name} in {base.folder} is not the one that {path} was fine-tuned from")
