"""Tune for a program once. Without an accelerator this does nothing, and imports nothing more."""

import contextlib
import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sneppx_jax._core.text import printable
from sneppx_kernels.runtime import machine, store

if TYPE_CHECKING:
    from sneppx_jax._tuning.calls import Survey

DEFAULT_SECONDS = 60


def allowed_seconds() -> float:
    """`SNEPPX_TUNE_SECONDS`, or 0 where there is nothing to tune."""
    if machine.accelerator() is None:
        return 0
    text = os.environ.get("SNEPPX_TUNE_SECONDS") or str(DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"SNEPPX_TUNE_SECONDS must be a number of seconds, or 0 for no tuning; got {text!r}")


def tune_once(
    program: str, survey: "Survey", seconds: float, *, again: bool = False, progress: bool = True
) -> store.Trials:
    """Tune the survey's calls, unless that has been done for `program`, a text that stands for them.

    It does not open the device in this process, and a failure to tune is only reported. Returns the device's trials.
    """
    platform = machine.accelerator()
    if platform is None or not seconds:
        return frozenset()
    key = program, seconds, machine.installation(), os.environ.get("CUDA_VISIBLE_DEVICES")
    receipt = store.root() / "programs" / f"{store.digest(json.dumps(key).encode())}.json"
    if not again and (trials := _receipted_trials(receipt)) is not None:
        return trials

    from sneppx_jax._tuning import child, session

    try:
        folder = session.run(platform, survey, seconds, again=again, progress=progress)
        trials = store.read(folder)
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(json.dumps([folder.name, _file_names(folder, trials)]))
        return trials
    except child.Failure as failure:
        if not failure.is_bad_input:  # The program is about to meet bad input itself, and to say so.
            _report(failure.detail)
    except (session.NotTuned, OSError) as error:
        _report(error)
    finally:
        store.reload()
    return frozenset()


def _report(cause: object) -> None:
    print(f"Kernels keep their present backends, because tuning stopped: {printable(cause)}", file=sys.stderr)


def _file_names(folder: Path, trials: store.Trials) -> list[str]:
    return sorted(store.path(folder, trial).name for trial in trials)


def _receipted_trials(receipt: Path) -> store.Trials | None:
    """The trials in the folder that a receipt names. None if the receipt or any trial that it lists is lost."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        name, listed = json.loads(receipt.read_bytes())
        folder = store.root() / name
        trials = store.read(folder)
        if set(listed) <= set(_file_names(folder, trials)):
            return trials
    return None
