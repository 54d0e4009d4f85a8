"""`sneppx sweep`"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

import sneppx_jax as sx
from sneppx_jax._core.options import settings
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.cli._options import Job, check_usage, folder_option, read

_PROG = "sneppx sweep"
_DEFAULT_OUT = Path("runs/sweep")


@dataclass(frozen=True)
class Options:
    """Train every combination of some values, side by side, and rank them.

    The same command resumes. An option that is not given then takes the folder's value.
    Give an option several values, as in --lr 1e-3 3e-3; repeat one that takes a list, such as --model.stages.
    For random search, give --samples and ranges such as --lr log:1e-4:1e-2 or --average uniform:0:0.5.
    """

    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
    seeds: int | None = None
    """Seeds for each setting, counted from --seed. By default one."""
    samples: int | None = None
    """Draw this many settings at random, and not the whole grid."""
    search_seed: int = 0
    """Decides those settings."""
    halving: int | None = None
    """Stop poor settings early: at each cut, one in so many goes on. 3 is usual, and 1 turns it off."""
    cuts: tuple[int, ...] | None = None
    """After how many steps that happens, over a setting's seeds in turn. By default from a tenth of them on."""
    memory: int | None = None
    """Bytes that the trials which train together may take on each device."""


Words = list[str]
"""One value of an option, as it was typed. A list, such as --model.stages, has several words."""


def _separate(arguments: Sequence[str]) -> tuple[dict[str, list[Words]], list[str]]:
    """The values of each of a config's options that was given, and all other words."""
    groups: list[list[str]] = [[]]
    for word in arguments:
        if word.startswith("--") or word == "-h":
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)

    defaults = settings(TrainConfig())
    values: dict[str, list[Words]] = {}
    rest: list[str] = []
    for flag, *words in filter(None, groups):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in defaults or isinstance(defaults[name], bool) or name == "held_out":
            rest += [flag, *words]
        elif isinstance(defaults[name], tuple):
            values.setdefault(name, []).append(words)
        elif not words:
            raise ValueError(f"the grid is empty: {flag} has no values")
        else:
            values.setdefault(name, []).extend([word] for word in words)
    return values, rest


def _ranges(values: dict[str, list[Words]]) -> dict[str, re.Match[str]]:
    """The kind and the two ends of each option that was given as a range."""
    only_values = {name: " ".join(given[0]) for name, given in values.items() if len(given) == 1}
    matches = {name: re.fullmatch(r"(log|uniform):([^:]+):([^:]+)", value) for name, value in only_values.items()}
    return {name: match for name, match in matches.items() if match}


def _distribution(name: str, kind: str, low: str, high: str) -> "sx.train.Uniform | sx.train.LogUniform":
    distribution = sx.train.LogUniform if kind == "log" else sx.train.Uniform
    try:
        return distribution(float(low), float(high))
    except ValueError as error:
        raise ValueError(f"bad range for {name}: {error}") from None


def _command_lines(values: dict[str, list[Words]], rest: list[str]) -> Iterator[list[str]]:
    """The arguments with every first value, then with every second, and so on. One that runs out repeats its last."""
    for index in range(max(map(len, values.values()), default=1)):
        arguments = list(rest)
        for name, given in values.items():
            arguments += [f"--{name.replace('_', '-')}", *given[min(index, len(given) - 1)]]
        yield arguments


def parse(arguments: Sequence[str]) -> Job:
    values, rest = _separate(arguments)
    ranges = _ranges(values)
    listed = {name: given for name, given in values.items() if name not in ranges}
    for line in _command_lines(listed, rest):
        check_usage(Options, line, _PROG, default=Options(TrainConfig(out=_DEFAULT_OUT)))
    return functools.partial(_sweep, arguments)


def _sweep(arguments: Sequence[str]) -> None:
    from sneppx_jax._core.freed_memory import keep_if_on_cpu
    from sneppx_jax.cli import _first_use
    from sneppx_jax.train.sweeps.folder import SweepFolder
    from sneppx_jax.train.sweeps.space import distinct

    folder = SweepFolder(folder_option(arguments, _DEFAULT_OUT))
    values, rest = _separate(arguments)
    ranges = {name: _distribution(name, *match.groups()) for name, match in _ranges(values).items()}
    values |= {name: [[str(found.low)], [str(found.high)]] for name, found in ranges.items()}
    default = Options(folder.stored_config() or TrainConfig(out=_DEFAULT_OUT))
    parsed = [read(Options, line, _PROG, default) for line in _command_lines(values, rest)]
    options = parsed[0]

    space: dict[str, Any] = dict(ranges)
    for name, given in values.items():
        # A new sweep counts even a single rate as swept, so that a later call can add more.
        is_swept = len(given) > 1 or name in folder.swept or (name == "lr" and not folder.trials)
        if is_swept and name not in ranges:
            space[name] = [settings(each.config)[name] for each in parsed[: len(given)]]
    if "seed" in space and options.seeds not in (None, 1):
        raise ValueError("give either several values for --seed, or --seeds")
    seeds = space.pop("seed", options.seeds)
    if seeds is None and "seed" in values:
        seeds = 1
    if space:  # The rest of the folder's grid stays.
        for name in folder.swept:
            space.setdefault(name, distinct(trial.settings[name] for trial in folder.trials))

    _first_use.tune_sweep(options.config, space, options.samples, options.search_seed)
    keep_if_on_cpu()
    result = sx.train.sweep(
        options.config,
        space or None,
        seeds=seeds,
        samples=options.samples,
        search_seed=options.search_seed,
        halving=options.halving,
        cuts=options.cuts,
        memory=options.memory,
    )
    print(result)
    if result.halved:
        num_settings = len(distinct(row.settings for row in result.rows))
        in_full = num_settings * max(len(row.trials) * (row.steps or 0) for row in result.rows)
        print(f"\nHalving took {result.total_steps:,} of the whole grid's {in_full:,} steps.")
    print(f"\nresults.csv, curves.png and a folder for each trial are in {options.config.out}.")
    if not any(row.scores for row in result.rows):
        raise FloatingPointError("every trial diverged; try a lower --lr")
