"""Run one part's races, and print their tables and how they stand to the part's target."""

import gc
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Literal

import jax
import torch
import tyro

from experiments.gpu import attention, decoding, spmv, timing, training
from experiments.gpu.timing import OURS, Race
from sneppx_jax._tuning import first_use
from sneppx_kernels.runtime import dispatch

MODULES = {"attention": attention, "spmv": spmv, "training": training, "decoding": decoding}
"""Each has `races(small)` and `TARGET`. It has `survey()` if the typical calls of `sneppx tune` do not cover it."""

RESERVE = 45
"""No race starts with fewer seconds left."""

_SCALES = {"GB/s": 1e9, "TFLOP/s": 1e12, "tokens/s": 1}

Outcomes = Mapping[str, float | str]


def table(race: Race, outcomes: Outcomes, bandwidth: float) -> Iterator[str]:
    ours = outcomes[OURS]
    yield f"\n### {race.title}\n\n| | ms | {race.unit} | Time over {OURS} |\n|---|--:|--:|--:|"
    for name, taken in outcomes.items():
        if isinstance(taken, str):
            yield f"| {name} | | | `{taken.replace('|', '/').replace('`', '')}` |"
            continue
        rate = race.amount / taken
        share = f" ({rate / bandwidth:.0%} of copy)" if race.unit == "GB/s" else ""
        ratio = "" if isinstance(ours, str) else f"{taken / ours:.2f}"
        yield f"| {name} | {taken * 1e3:.3f} | {rate / _SCALES[race.unit]:,.1f}{share} | {ratio} |"


def gain(outcomes: Outcomes, target: timing.Target) -> float | None:
    """Our speed over that of the fastest of the target's peers, if both ran."""
    times = {name: x for name, x in outcomes.items() if isinstance(x, float)}
    peers = [seconds for name, seconds in times.items() if name in target.peers]
    return min(peers) / times[OURS] if peers and OURS in times else None


def main(
    part: Literal["attention", "spmv", "training", "decoding"], /, seconds: float = 600, rehearse: bool = False
) -> int:
    """The exit status is 1 if a result was wrong, or if ours did not run."""
    deadline = time.monotonic() + seconds
    module = MODULES[part]
    if hasattr(module, "survey") and not rehearse:
        first_use.tune_once(module.__name__, module.survey, seconds / 4)
    if dispatch.default_platform() == "cuda" and not torch.cuda.is_available():
        print("PyTorch does not see the GPU, so it has no times here; install its CUDA build.\n")
    budget = 0.0 if rehearse else 0.5
    bandwidth = timing.copy_bandwidth(1 << (16 if rehearse else 30), budget)
    print(f"{jax.devices()[0].device_kind}, with PyTorch {torch.__version__}.")
    print(f"Copy bandwidth, read plus write: {bandwidth / 1e9:.0f} GB/s.")

    failed = False
    gains = []
    waiting = module.races(rehearse)
    while waiting and time.monotonic() + RESERVE < deadline:
        race = waiting.pop(0)()
        outcomes = timing.run(race, budget)
        print(*table(race, outcomes, bandwidth), sep="\n")
        failed |= isinstance(outcomes[OURS], str) or any(str(x).startswith("WRONG") for x in outcomes.values())
        if (ratio := gain(outcomes, module.TARGET)) is not None:
            gains.append(ratio)
        del race
        gc.collect()
        torch.cuda.empty_cache()

    print(f"\n**Target on an H100: {module.TARGET.text}.**", end=" ")
    if gains:
        each = ", ".join(f"{ratio:.2f}" for ratio in gains)
        print(f"Measured: {statistics.geometric_mean(gains):.2f}x, the geometric mean of {each}.")
    else:
        print("Not measured: no race had both sides.")
    if waiting:
        print(f"\n{len(waiting)} benchmarks did not start in time; raise --minutes.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
