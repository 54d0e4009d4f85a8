"""`sneppx tune`"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from sneppx_jax._core.text import printable
from sneppx_jax._core.value_checks import check_int
from sneppx_jax.cli._options import Job, bind

if TYPE_CHECKING:
    from sneppx_kernels.runtime.trials import Trial


def tune(seconds: int = 600, again: bool = False) -> None:
    """Check and time the GPU or TPU kernels on this device, and keep the winners for later programs.

    Args:
        seconds: No trial starts later than this. The same command goes on with the rest.
        again: Forget the earlier results for these kinds of call, failures included.
    """
    from sneppx_jax._tuning import catalogue, child, session
    from sneppx_kernels.runtime import machine, store

    check_int(1, seconds=seconds)
    platform = machine.accelerator()
    if platform is None:
        print("JAX has no NVIDIA GPU or TPU here, and the CPU's kernels need no tuning.")
        return
    try:
        folder = session.run(platform, catalogue.survey, seconds, again=again, progress=True)
    except child.Failure as failure:
        raise ValueError(f"the kernels could not be listed ({failure.detail}); see sneppx doctor") from None
    print_verdicts(store.read(folder))


def print_verdicts(trials: Iterable["Trial"]) -> None:
    """For each call that was tuned, the winner, and then how every contender fared."""
    from sneppx_kernels.runtime.trials import XLA, Verdict

    trials = sorted(trials, key=lambda trial: (trial.case, trial.gradient, not trial.is_usable, trial.seconds))
    for (case, gradient), group in itertools.groupby(trials, lambda trial: (trial.case, trial.gradient)):
        winner, *_ = *Verdict.on(case, trials).winners(), XLA
        shapes = ", ".join("x".join(map(str, shape)) for shape in case.shapes if shape)
        print(f"  {case.kernel}{' with its gradient' if gradient else ''}, {shapes}: {winner.backend}")
        print(f"    {case.kind}")
        for trial in group:
            time = f"{trial.seconds * 1e3:.3f} ms" if trial.is_usable else ""
            print(f"    {trial.outcome:<8}{time:>12}  {trial.contender}: {printable(trial.detail)}")


def parse(arguments: Sequence[str]) -> Job:
    return bind(tune, arguments)
