"""The settings of a run on many processes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """The fields of `train.Hosts`."""

    coordinator: str | None = None
    """HOST:PORT of process 0, or auto under Slurm and on TPU pods. Start the same command on every host."""
    num_processes: int | None = None
    """How many processes share the run."""
    process_id: int | None = None
    """This one's number, from 0."""
    connect_timeout: int = 60
    """Seconds to wait for the others."""
