"""Run the conformance suite on the GPU, then the benchmarks, and write both to a Markdown page."""

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import torch
import tyro

import sneppx_jax as sx
from experiments.gpu import attention, spmv, timing
from experiments.gpu.timing import Race

SUITE = [f"tests/accelerators/test_{name}.py" for name in ("decode", "choice", "cudnn", "conformance")]
RESERVE = 45
"""No race starts with fewer seconds left."""


def races(small: bool) -> list[Callable[[], Race]]:
    """Those with a target come first, in case time runs out."""
    length, heads, keys, entries = (16, 1, 64, 250) if small else (4096, 16, 32768, 55_000_000)
    cache = (1, keys, 1) if small else (8, keys, 8)
    self_attention = functools.partial(attention.self_attention, heads=heads)
    first = [
        functools.partial(self_attention, 1 if small else 4, length, causal=True, backward=True),
        functools.partial(attention.decoding, *cache),
        functools.partial(attention.int8_decoding, *cache),
        *(functools.partial(spmv.product, name, entries) for name in spmv.STRUCTURES),
    ]
    forward = [(4, length, True), (4, length, False), (16, length // 4, True), (1, 2 * length, True)]
    rest = [functools.partial(self_attention, *size, causal=causal, backward=False) for *size, causal in forward]
    return [*first] if small else [*first, *rest]


def conformance(limit: float, selection: str) -> tuple[bool, str]:
    """Whether the suite passed, and its summary. One that takes over `limit` seconds has not."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "accelerators", "-k", selection, *SUITE]
    if sx.devices.cuda_available():
        command += ["--numprocesses", "auto", "--maxprocesses", "8"]
    # Second derivatives take the XLA path, whose float32 products would otherwise be rounded to TF32.
    environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=limit
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode(errors='replace')}\nStopped after {limit:.0f} s; raise --minutes."
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def table(race: Race, outcomes: Mapping[str, float | str], bandwidth: float) -> Iterator[str]:
    ours = outcomes["ours, triton"]
    yield f"\n## {race.title}\n\n| | ms | {race.unit} | Time over ours, triton |\n|---|--:|--:|--:|"
    for name, taken in outcomes.items():
        if isinstance(taken, str):
            yield f"| {name} | | | `{taken.replace('|', '/').replace('`', '')}` |"
            continue
        rate = race.amount / taken
        shown = f"{rate / 1e9:.0f} ({rate / bandwidth:.0%} of copy)" if race.unit == "GB/s" else f"{rate / 1e12:.1f}"
        ratio = "" if isinstance(ours, str) else f"{taken / ours:.2f}"
        yield f"| {name} | {taken * 1e3:.3f} | {shown} | {ratio} |"


def main(out: Path = Path("runs/gpu.md"), minutes: float = 8, rehearse: bool = False) -> int:
    """Check and time the GPU kernels. The exit status is 1 if a test failed or a result was wrong.

    Args:
        out: The page, which is written as the results come.
        minutes: The time allowed. Conformance gets up to half.
        rehearse: Go through every step with tiny sizes and one test, also without a GPU. The times mean nothing.
    """
    if not (rehearse or (sx.devices.cuda_available() and torch.cuda.is_available())):
        sys.exit("JAX and PyTorch must both see an NVIDIA GPU; `sneppx doctor` shows what JAX has. Or pass --rehearse.")
    deadline, budget = time.monotonic() + 60 * minutes, 0.0 if rehearse else 0.5
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as page:

        def write(*lines: str) -> None:
            for file in (sys.stdout, page):
                print(*lines, sep="\n", file=file, flush=True)

        write(f"# {jax.devices()[0].device_kind}{', a rehearsal: the times mean nothing' * rehearse}\n")
        write(f"JAX {jax.__version__}, PyTorch {torch.__version__}.")
        passed, summary = conformance(30 * minutes, "not_the_default" if rehearse else "not pallas")
        write(f"\n## Conformance {'passed' if passed else 'FAILED'}\n\n```\n{summary}\n```")
        bandwidth = timing.copy_bandwidth(1 << (16 if rehearse else 30), budget)
        write(f"\nCopy bandwidth, read plus write: {bandwidth / 1e9:.0f} GB/s.")

        gains, waiting = [], races(rehearse)
        while waiting and time.monotonic() + RESERVE < deadline:
            race = waiting.pop(0)()
            outcomes = timing.run(race, budget)
            write(*table(race, outcomes, bandwidth))
            passed &= not any(str(x).startswith("WRONG") for x in outcomes.values())
            times = {name: x for name, x in outcomes.items() if isinstance(x, float)}
            if "ours, triton" in times and (peers := [times[name] for name in times if "cuSPARSE" in name]):
                gains.append(min(peers) / times["ours, triton"])
            del race
            torch.cuda.empty_cache()
        if gains:
            write(f"\nSpMV over the faster cuSPARSE: {statistics.geometric_mean(gains):.2f}x, mean of {len(gains)}.")
        if waiting:
            write(f"\n{len(waiting)} benchmarks did not start in time; raise --minutes.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
