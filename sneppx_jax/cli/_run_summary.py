"""What `sneppx train` prints at the end: the score, and a sample."""

import sys

import jax

from sneppx_jax import zoo
from sneppx_jax._core.text import harmless
from sneppx_jax.model import Sneppx, continue_text
from sneppx_jax.train import Result, TrainConfig
from sneppx_jax.train.folder import RunFolder


def show(config: TrainConfig, result: Result) -> None:
    model = result.model
    if result.step > config.steps:
        print(f"The run is already past --steps {config.steps}, so nothing was trained.", file=sys.stderr)
    print(f"After {result.step} steps: {_score(config, result)}.")
    epochs = result.step * config.batch_size / result.corpus.num_rows
    print(f"An epoch is {result.corpus.num_rows / config.batch_size:,.1f} steps, so that was {epochs:.3g} epochs.")
    if result.corpus.too_long:
        print(f"{result.corpus.too_long:,} conversations did not fit --context {config.context}, and were left out.")
    if isinstance(model, Sneppx) and model.memory and "fm" in config.model.stages:
        spent = model.epsilon_spent()
        print(f"The memory syncs of all blocks have spent epsilon {spent:.3g}.", end=" ")
        print("The weights and checkpoints are not private.")
    print(f"Metrics, a loss plot and checkpoints are in {config.out}.", end="")
    may_not_fit_one_device = config.sharding or jax.process_count() > 1
    has_no_text = result.corpus.kind == "ids" and result.corpus.tokenizer is None
    print("" if may_not_fit_one_device or has_no_text else f" A sample:\n\n{_sample(config, result)}")


def _score(config: TrainConfig, result: Result) -> str:
    if result.corpus.tokens_per_byte is None:
        losses = [record["val_loss"] for record in RunFolder(config.out).records() if "val_loss" in record]
        return f"{losses[-1]:.3f} nats per held-out token" if losses else "no score yet"
    scored = "answers" if result.corpus.kind == "conversations" else "text"
    score = f"{result.val_bits_per_byte:.3f} bits per byte on held-out {scored}"
    xz = result.corpus.xz_bits_per_byte()
    return score if xz is None else f"{score}; xz -9 needs {xz:.3f}"


def _sample(config: TrainConfig, result: Result) -> str:
    if result.corpus.tokenizer is None:
        return continue_text(result.model, "The ", seed=config.seed)
    is_chat = result.corpus.kind == "conversations"
    prompt = "Who are you?" if is_chat else "The"
    sampling = {"temperature": 0.7, "key": jax.random.key(config.seed)} if isinstance(result.model, Sneppx) else {}
    reply = zoo.reply(result.model, prompt, 64, chat=is_chat, generation_config=False, **sampling)
    return harmless("".join([f"{prompt}\n" if is_chat else prompt, *reply]))
