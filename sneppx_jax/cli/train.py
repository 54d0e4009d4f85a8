"""`sneppx train`"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from sneppx_jax._settings.hosts import HostOptions
from sneppx_jax._settings.training import TrainConfig
from sneppx_jax.cli._options import Job, check_usage, folder_option, read

_PROG = "sneppx train"


@dataclass(frozen=True)
class Options:
    """Train a SNEPPX model on texts or conversations, or fine-tune a pretrained one.

    The same command resumes. An option that is not given then takes the folder's value.
    """

    config: Annotated[TrainConfig, tyro.conf.arg(name="")]
    hosts: Annotated[HostOptions, tyro.conf.arg(name="")]


def parse(arguments: Sequence[str]) -> Job:
    check_usage(Options, arguments, _PROG, default=Options(TrainConfig(), HostOptions()))
    return functools.partial(_train, arguments)


def _train(arguments: Sequence[str]) -> None:
    from sneppx_jax._core.freed_memory import keep_if_on_cpu
    from sneppx_jax.cli import _first_use, _programs, _run_summary
    from sneppx_jax.train import Hosts, fit, hosts
    from sneppx_jax.train.folder import RunFolder

    stored = RunFolder(folder_option(arguments, TrainConfig.out)).stored_config()
    options = read(Options, arguments, _PROG, default=Options(stored or TrainConfig(), HostOptions()))
    if options.hosts.coordinator:
        _programs.stop_keeping()
    _first_use.tune_training([options.config])
    _first_use.patient(Hosts(**vars(options.hosts))).connect()
    keep_if_on_cpu()
    result = fit(options.config)
    if hosts.is_first():
        _run_summary.show(options.config, result)
