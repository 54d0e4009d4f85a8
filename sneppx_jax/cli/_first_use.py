"""Tune the kernels that a command needs, before it takes the device. Each survey runs in the child process."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import PyTree

import sneppx_jax as sx
from sneppx_jax._core.options import with_settings
from sneppx_jax._tuning import first_use
from sneppx_jax._tuning.calls import Call, calls_in

if TYPE_CHECKING:
    from sneppx_jax.train import Hosts, TrainConfig
    from sneppx_jax.train.sweeps.space import Space

Load = Callable[[], "sx.lm.LanguageModel"]

_CAPACITY = 1024
_PROMPT = 128
_SECONDS_BESIDE_TRIALS = 240
"""For opening the device, the survey and a last trial that hangs."""


def tune_training(configs: Iterable["TrainConfig"]) -> None:
    if seconds := first_use.allowed_seconds():
        automatic = [_shapes_only(config) for config in configs if config.backend is None]
        programs = {repr(config.identity()): config for config in automatic}
        survey = functools.partial(training_calls, list(programs.values()))
        if programs:
            first_use.tune_once(f"train {sorted(programs)}", survey, seconds)


def tune_sweep(config: "TrainConfig", space: "Space", samples: int | None, search_seed: int) -> None:
    from sneppx_jax.train.sweeps import plans
    from sneppx_jax.train.sweeps.space import expand

    if first_use.allowed_seconds():
        plans.config_planner(config, list(space))  # It refuses a name that cannot be swept.
        grid = expand(space, samples, search_seed) if space else [{}]
        tune_training(with_settings(config, settings) for settings in grid)


def patient(hosts: "Hosts") -> "Hosts":
    """Hosts that wait for one another even if only some of them had tuning to do."""
    seconds = first_use.allowed_seconds()
    if not seconds or hosts.connect_timeout < 1:
        return hosts
    longer = hosts.connect_timeout + math.ceil(seconds) + _SECONDS_BESIDE_TRIALS
    return dataclasses.replace(hosts, connect_timeout=longer)


def _shapes_only(config: "TrainConfig") -> "TrainConfig":
    """Without what changes no kernel call. The text is among that, and may be a pipe that can be read only once."""
    from sneppx_jax._settings.training import BYTE_VALUES
    from sneppx_jax.train.language import LanguageRecipe

    shared = LanguageRecipe.create(config).config
    # The default text stands in for the data, and as bytes it would be refused for a larger vocabulary.
    holds_ids = shared.tokenizer == "bytes" and shared.model.vocab_size > BYTE_VALUES
    return dataclasses.replace(shared, data=None, tokenizer="bpe" if holds_ids else shared.tokenizer, out=config.out)


def training_calls(configs: list["TrainConfig"]) -> list[Call]:
    from sneppx_jax.train import compiled, language
    from sneppx_jax.train.inputs import Inputs
    from sneppx_jax.train.run import Run

    def one_step(run: Run, frozen: PyTree) -> PyTree:
        recipe = run.make_recipe(frozen, run.hyperparameters)
        return compiled.next_state(recipe, compiled.first_state(recipe, 0), run.batch(0))

    inputs = Inputs()
    calls = []
    for config in configs:
        run = language.plan_run(config, inputs)
        calls += calls_in(functools.partial(one_step, run), run.frozen())
    return calls


def tune_generation(load: functools.partial["sx.lm.LanguageModel"]) -> None:
    """`load` takes the model's name first."""
    if seconds := first_use.allowed_seconds():
        program = f"generate {load.args} {_description(load.args[0])}"
        first_use.tune_once(program, functools.partial(generation_calls, load), seconds)


def _description(name: str) -> list[bytes]:
    """What tells apart the models that have been at one path."""
    code, _, _ = name.rpartition(":")
    files = Path(code), Path(name, "config.json"), Path(name, "adapter_config.json"), Path(name, "run.json")
    return [file.read_bytes() for file in files if file.is_file()]


def generation_calls(load: Load) -> list[Call]:
    """Those of one new token, and then those of a prompt."""
    from sneppx_jax.lm import decoding, protocol

    model = load()
    capacity = min(_CAPACITY, protocol.context_of(model))

    def extend(length: int, model: "sx.lm.LanguageModel") -> PyTree:
        tokens = jnp.zeros((1, length), jnp.int32)
        counts = jnp.full(1, length, jnp.int32)
        return decoding.prefill(model, tokens, model.init_cache(1, capacity), counts, None)

    lengths = 1, min(_PROMPT, capacity)
    return [call for length in lengths for call in calls_in(functools.partial(extend, length), model)]
