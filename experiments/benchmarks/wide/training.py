"""Gradients of other people's models, training loops, sweeps and data."""

import functools
import itertools
import json
import os
import statistics
from collections.abc import Callable, Sequence
from unittest import mock

import jax
import numpy as np
import optax
import transformers
from jax import Array

import sneppx_jax as sx
from experiments.benchmarks import fit
from experiments.benchmarks.accelerate import cases
from experiments.benchmarks.accelerate.__main__ import check_equal, contenders
from experiments.benchmarks.fine_tuning.data import conversations
from experiments.benchmarks.fine_tuning.work import SMALL
from experiments.benchmarks.wide.task import Setting, Timings, timed

Weights = tuple[Array, Array]


def accelerate(s: Setting) -> Timings:
    """The loss and the gradient. Stock JAX only checks them; the benchmark `accelerate` times it."""
    rows, length = s.choose((1, 13), (41, 251))
    images = s.size(1, 33)
    models = {
        f"GPT, {rows} x {length} tokens": cases.gpt(width=128, layers=2, vocabulary=1001, batch=rows, length=length),
        f"ResNet, {images} images": cases.resnet((16, 32, 64), batch=images, side=28),
    }
    for name, case in models.items():
        found = contenders(case)
        check_equal(found)
        del found["JAX"]
        yield name, timed(found, tolerance=None)


def fit_recipe(s: Setting) -> Timings:
    rows = s.size(3, 33)
    random = np.random.default_rng(0)
    batch = sx.train.shuffled_batches((random.random((4096, 784), np.float32), random.integers(10, size=4096)), rows)
    loops: dict[str, Callable[..., tuple[float, Sequence[float | Array]]]] = {
        "ours": fit.by_fit,
        "Flax under jax.jit": functools.partial(fit.by_flax, functional=True),
    }
    rounds = [{name: loop(fit.mlp, batch, s.choose(256, 64)) for name, loop in loops.items()} for _ in range(3)]
    ours, theirs = (np.array(losses[: fit.WARM_UP]) for _, losses in rounds[0].values())
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    yield f"a step of an MLP, {rows} rows", {name: statistics.median(x[name][0] for x in rounds) for name in loops}


def sweep(s: Setting) -> Timings:
    """With compiling, on both sides. The peer takes the rates in turn with one step, and keeps the losses."""
    steps = 100
    rates = np.geomspace(1e-3, 1e-2, s.size(2, 12)).tolist()
    random = np.random.default_rng(0)
    inputs = random.standard_normal((steps, 32, 20), np.float32)
    start = random.standard_normal((20, 64), np.float32) / 4, random.standard_normal(64, np.float32) / 8

    def loss_fn(weights: Weights, x: Array, key: Array | None = None) -> Array:
        return optax.squared_error(jax.nn.tanh(x @ weights[0]) @ weights[1], x[:, 0] * x[:, 1]).mean()

    def recipe(lr: float) -> sx.train.Recipe:
        return sx.train.Recipe(init=init, loss_fn=loss_fn, optimizer=optax.adam(lr), batch=batch)

    def init(key: Array) -> Weights:
        return jax.device_put(start)

    def batch(seed: int, step: int) -> np.ndarray:
        return inputs[step]

    def ours() -> np.ndarray:
        trials = sx.train.sweep(recipe, {"lr": rates}, steps=steps, progress=False).trials
        return np.array([trial.losses for trial in sorted(trials, key=lambda trial: trial.settings["lr"])])

    def step(weights: Weights, state: optax.OptState, x: Array, lr: float) -> tuple[Weights, optax.OptState, Array]:
        loss, gradients = jax.value_and_grad(loss_fn)(weights, x)
        updates, state = optax.adam(lr).update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    first = jax.device_put((start, optax.adam(1.0).init(start)))

    def trial(compiled_step: Callable[..., tuple], lr: float) -> list[Array]:
        weights, state = first
        losses = []
        for x in inputs:
            weights, state, loss = compiled_step(weights, state, x, lr)
            losses.append(loss)
        return losses

    def theirs() -> np.ndarray:
        compiled_step = jax.jit(lambda *arguments: step(*arguments))  # A new function, which compiles anew.
        return np.array([trial(compiled_step, lr) for lr in rates])

    calls = {"ours": ours, "a loop of Optax steps": theirs}
    yield f"{len(rates)} trials of {steps} steps", timed(calls)


def tokenize(s: Setting) -> Timings:
    """From a file of JSON Lines and the model's name to each conversation's ids. Ours also finds the answers."""
    records = conversations(s.choose(5, 500)) * s.choose(1, 10)
    path = s.folder / "chat.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    model = sx.zoo.hub.locate(SMALL)

    def ours() -> np.ndarray:
        with mock.patch.dict(os.environ, SNEPPX_CACHE_DIR=str(s.fresh("cache"))):
            documents = sx.data.tokenize(path, model, progress=False)
            return np.concatenate([documents[number].tokens for number in range(len(documents))])

    def theirs() -> np.ndarray:
        messages = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
        rows = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(messages, return_dict=False)
        return np.fromiter(itertools.chain.from_iterable(rows), int)

    yield f"{len(records):,} conversations", timed({"ours": ours, "Transformers": theirs}, tolerance=0)


TASKS = accelerate, fit_recipe, sweep, tokenize
