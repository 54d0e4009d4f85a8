"""The names of the backends, apart from `dispatch` so that a command can list them without importing JAX."""

from typing import Literal, get_args

BackendName = Literal["xla", "cpu", "triton", "cudnn", "pallas", "splash", "ragged"]


def check_backend(backend: object) -> None:
    if backend is not None and backend not in get_args(BackendName):
        raise ValueError(f"backend must be None or one of {get_args(BackendName)}, got {backend!r}")
