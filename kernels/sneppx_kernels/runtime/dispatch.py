"""Choose the backend of a kernel call, once the platform is known."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

BackendName = Literal["xla", "cpu", "triton", "pallas"]
PLATFORMS = {"cpu": "cpu", "triton": "cuda", "pallas": "tpu"}


@dataclass(frozen=True)
class Implementation:
    """A tuned function, named rather than imported so that its compiler loads only when it is needed.

    The function takes the kernel's operands and parameters, and `batch`, the shape of the batch. Its module
    has a function `unsupported(dtype)` that says why it cannot run a call, or returns None.
    """

    module: str
    function: str

    def unsupported(self, operands: Sequence[Any]) -> str | None:
        return importlib.import_module(self.module).unsupported(operands[0].dtype)

    def load(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), self.function)


class Choice(NamedTuple):
    """The backend that one kernel call gets, and why."""

    kernel: str
    backend: str
    reason: str


def check_backend(backend: object) -> None:
    if backend is not None and backend not in get_args(BackendName):
        raise ValueError(f"backend must be None or one of {get_args(BackendName)}, got {backend!r}")


def choose(
    kernel: str, tuned: Mapping[str, Implementation], operands: Sequence[Any], platform: str, backend: str | None
) -> Choice:
    """Take the platform's tuned backend if it can run the call, else XLA. A forced backend runs or raises."""
    if backend == "xla":
        return Choice(kernel, "xla", "requested")
    name = backend or next((name for name in tuned if PLATFORMS[name] == platform), None)
    if name is None:
        return Choice(kernel, "xla", f"no tuned backend for {platform}")
    if name not in tuned:
        obstacle: str | None = f"the kernel has only {', '.join(['xla', *tuned])}"
    elif PLATFORMS[name] != platform:
        obstacle = f"it runs on {PLATFORMS[name]}, and the call is compiled for {platform}"
    else:
        obstacle = tuned[name].unsupported(operands)
    if obstacle is None:
        return Choice(kernel, name, "requested" if backend else f"tuned for {platform}")
    reason = f"backend={name!r} cannot run {kernel}: {obstacle}"
    if backend:
        raise ValueError(f"{reason}. Pass backend=None to let the library choose.")
    return Choice(kernel, "xla", reason)
