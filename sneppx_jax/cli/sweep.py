"""`sneppx sweep`"""

import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from sneppx_jax.cli._options import parse, patient_interrupt
from sneppx_jax.train import LogUniform, TrainConfig, Uniform, sweep
from sneppx_jax.train.sweeps.plans import option_names

_RANGES = {"log": LogUniform, "uniform": Uniform}


@dataclass(frozen=True)
class Options:
    """Train every combination of some values, side by side, and rank them. The same command resumes.

    Give an option several values, as in --lr 1e-3 3e-3; repeat one that takes a list, such as --model.stages.
    For random search, give --samples and ranges such as --lr log:1e-4:1e-2 or --average uniform:0:0.5.
    """

    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
    seeds: int = 1
    """Seeds for each setting, counted from --seed."""
    samples: int | None = None
    """Draw this many settings at random, and not the whole grid."""
    search_seed: int = 0
    """Decides those settings."""
    memory: int | None = None
    """Bytes that the trials which train together may take on each device."""


def _split(arguments: Sequence[str]) -> tuple[dict[str, list[list[str]]], list[str]]:
    """The words of each value of each option of a config, and all other words."""
    default, values, rest = TrainConfig(), dict[str, list[list[str]]](), list[str]()
    current = {name: operator.attrgetter(name)(default) for name in option_names(default)}
    groups: list[list[str]] = [[]]
    for word in arguments:
        if word.startswith("--") or word == "-h":
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    for flag, *words in filter(None, groups):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in current or isinstance(current[name], bool):
            rest += [flag, *words]
        elif isinstance(current[name], tuple):
            values.setdefault(name, []).append(words)
        elif not words:
            raise ValueError(f"the grid is empty: {flag} has no values")
        else:
            values.setdefault(name, []).extend([word] for word in words)
    return values, rest


def _range(name: str, values: list[list[str]]) -> Any:
    if len(values) == 1 and (found := re.fullmatch(r"(log|uniform):([^:]+):([^:]+)", " ".join(values[0]))):
        try:
            return _RANGES[found[1]](float(found[2]), float(found[3]))
        except ValueError as error:
            raise ValueError(f"bad range for {name}: {error}") from None
    return None


def run(arguments: Sequence[str]) -> None:
    values, rest = _split(arguments)
    space = {name: found for name in values if (found := _range(name, values[name]))}
    values = {"out": [["runs/sweep"]]} | values | {name: [[str(x.low)], [str(x.high)]] for name, x in space.items()}

    def parsed(index: int) -> Options:
        """With each option's value of this number, or its last."""
        chosen = ((f"--{name.replace('_', '-')}", *x[min(index, len(x) - 1)]) for name, x in values.items())
        return parse(Options, [*rest, *(word for words in chosen for word in words)], "sneppx sweep")

    options, *others = map(parsed, range(max(map(len, values.values()))))
    for name, given in values.items():
        if name not in space and (len(given) > 1 or name == "lr"):
            space[name] = [operator.attrgetter(name)(x.config) for x in [options, *others][: len(given)]]
    if "seed" in space and options.seeds != 1:
        raise ValueError("give either several values for --seed, or --seeds")
    seeds, config = space.pop("seed", options.seeds), options.config
    search = {name: getattr(options, name) for name in ("samples", "search_seed", "memory")}
    with patient_interrupt() as interrupted:
        result = sweep(config, space or None, seeds=seeds, stop=interrupted, **search)
    if interrupted():
        print(f"Saved the trials in {config.out}; the same command resumes.", file=sys.stderr)
        raise KeyboardInterrupt
    print(result, f"\nresults.csv, curves.png and a folder for each trial are in {config.out}.", sep="\n")
    if not any(row.scores for row in result.rows):
        raise FloatingPointError("every trial diverged; try a lower --lr")
