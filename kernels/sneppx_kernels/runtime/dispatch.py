"""Choose the backend of a kernel call, once the platform is known."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sneppx_kernels.runtime import machine
from sneppx_kernels.runtime.backend_names import BackendName, check_backend  # noqa: F401
from sneppx_kernels.runtime.operands import Abstract, Operand, Static
from sneppx_kernels.runtime.trials import Contender, Verdict

PLATFORMS = {"cpu": "cpu", "triton": "cuda", "cudnn": "cuda", "pallas": "tpu", "splash": "tpu", "ragged": "tpu"}
ADVICE = ". Pass backend=None to let the library choose."

_GPU_EXTRA = ("triton", "jax_triton")


@dataclass(frozen=True)
class Implementation:
    """A tuned function, named rather than imported so that its compiler loads only when it is needed.

    The function takes the kernel's operands and parameters, and `batch`, the shape of the batch. Its module
    has a function `unsupported(dtype)`, and may have `uncovered(*operands, **params)` for shapes and options.
    Each says why it cannot run a call, or returns None.

    The module may also have `block_sizes(*operands, **params)`: the few settings that are worth timing for a call
    on this card, the likeliest first. Its functions then get the chosen one as `blocks`.

    Attributes:
        function: Empty where the backend leaves this kernel to the XLA definition.
        default: JAX ships the kernel, so it is the automatic choice until tuning finds otherwise. Any other GPU or
            TPU backend must first win on the user's device. CPU backends are not tuned, and always automatic.
        ignores: Parameters of the kernel that the function does not take.
        has_tangent: False leaves forward-mode derivatives to the XLA definition.
        least: It is the automatic choice only if the first array has this many elements.
    """

    module: str
    function: str
    default: bool = False
    ignores: tuple[str, ...] = ()
    has_tangent: bool = True
    least: int = 0

    def unsupported(self, operands: Sequence[Operand], **params: Static) -> str | None:
        try:
            module = importlib.import_module(self.module)
        except ImportError as error:
            if error.name not in _GPU_EXTRA and "jax-triton" not in str(error):
                raise
            return f"it needs the `gpu` extra ({str(error).splitlines()[0]})"
        reason = module.unsupported(jax.tree.leaves(operands)[0].dtype)
        if reason is None and hasattr(module, "uncovered"):
            reason = module.uncovered(*operands, **params)
        return reason

    def block_sizes(self, operands: Sequence[Operand], **params: Static) -> Sequence[Static]:
        """`[None]` for a backend that has no such settings."""
        module = importlib.import_module(self.module)
        return module.block_sizes(*operands, **params) if hasattr(module, "block_sizes") else [None]

    def load(self, blocks: Static = None) -> Callable[..., Any]:
        function = getattr(importlib.import_module(self.module), self.function)
        if blocks is not None:
            function = functools.partial(function, blocks=blocks)

        def call(*operands: Operand, **params: Static) -> object:
            taken = {name: value for name, value in params.items() if name not in self.ignores}
            return function(*operands, **taken)

        return call


class Choice(NamedTuple):
    """The backend that one kernel call gets, and why."""

    kernel: str
    backend: str
    reason: str


def preferred() -> list[str]:
    """The backends in `SNEPPX_PREFER`, which the automatic choice tries first, tuned or not."""
    names = os.environ.get("SNEPPX_PREFER", "").replace(",", " ").split()
    if not set(names) <= set(PLATFORMS):
        raise ValueError(f"SNEPPX_PREFER must list some of {', '.join(PLATFORMS)}; got {names}")
    return names


def default_platform() -> str:
    """The platform of JAX's default device, under the name that lowering uses."""
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


def is_on_cpu() -> bool:
    """Whether JAX's default device is a CPU. Asking opens no GPU or TPU, which tuning may still need free."""
    return machine.accelerator() is None and default_platform() == "cpu"


def compute_capability() -> int:
    """That of the first GPU, as 90 for sm_90, or 0 without one. JAX compiles one program for all of them."""
    version = getattr(jax.local_devices()[0], "compute_capability", "").replace(".", "")
    return int(version) if version.isdigit() else 0


def wrong_dtype(dtype: np.dtype, dtypes: Sequence[str]) -> str | None:
    return None if dtype.name in dtypes else f"it takes {', '.join(dtypes)}, not {dtype.name}"


def candidates(tuned: Mapping[str, Implementation], platform: str) -> list[str]:
    """The backends that tuning compares with XLA on a platform, the defaults first."""
    names = [name for name in tuned if name != "cpu" and PLATFORMS[name] == platform]
    return sorted(names, key=lambda name: not tuned[name].default)


def contenders(name: str, sizes: Sequence[Static]) -> list[Contender]:
    return [Contender(name, repr(blocks)) for blocks in sizes]


def choose(
    kernel: str,
    tuned: Mapping[str, Implementation],
    operands: Sequence[Operand],
    platform: str,
    backend: str | None,
    verdict: Verdict,
    /,
    **params: Static,
) -> Choice:
    """Take the first backend that can run the call: a preferred one, a winner of tuning, a default, or else XLA.

    A forced one runs or raises.
    """
    wanted = [backend] if backend else preferred()
    winners = [contender.backend for contender in verdict.winners()]
    arrays = jax.tree.leaves(operands)

    def not_won(name: str) -> str:
        return f"backend={name!r} has not won on this device; `sneppx tune` tries it"

    def refusal(name: str) -> str | None:
        if name not in tuned:
            obstacle: str | None = f"the kernel has only {', '.join(['xla', *tuned])}"
        elif PLATFORMS[name] != platform:
            obstacle = f"it runs on {PLATFORMS[name]}, and the call is compiled for {platform}"
        elif has_symbolic_shape(arrays):
            obstacle = "it takes no symbolic shapes"
        elif not (name in wanted or name in winners or name == "cpu" or tuned[name].default):
            return not_won(name)
        elif name not in wanted and arrays[0].size < tuned[name].least:
            return f"backend={name!r} pays only from {tuned[name].least} elements"
        else:
            obstacle = tuned[name].unsupported(operands, **params)
        return obstacle and f"backend={name!r} cannot run {kernel}: {obstacle}"

    def objection(name: str) -> str | None:
        """What tuning has against a backend that can run the call."""
        if name in (backend, "cpu"):
            return None
        best = verdict.best(contenders(name, tuned[name].block_sizes(operands, **params)))
        if best in verdict.barred:
            return f"tuning recorded backend={name!r} as {verdict.barred[best]}"
        is_untried_default = tuned[name].default and best not in verdict.seconds
        return None if name in wanted or verdict.wins(best) or is_untried_default else not_won(name)

    def merit(name: str) -> str:
        if name in wanted:
            return "requested"
        if name in winners:
            return "the fastest on this device"
        return f"tuned for {platform}" if name == "cpu" else f"the default on {platform}"

    if backend == "xla":
        return Choice(kernel, "xla", "requested")
    in_order = dict.fromkeys([*wanted, *winners, *tuned])
    on_platform = [name for name in in_order if name in tuned and PLATFORMS[name] == platform]
    refusals = []
    for name in [backend] if backend else on_platform:
        reason = refusal(name) or objection(name)
        if reason:
            refusals.append(reason)
        elif tuned[name].function:
            return Choice(kernel, name, merit(name))
        else:
            return Choice(kernel, "xla", f"backend={name!r} leaves {kernel} to XLA")
    if backend:
        raise ValueError(refusals[0] + ADVICE)
    return Choice(kernel, "xla", "; ".join(refusals) or f"no tuned backend for {platform}")


def has_symbolic_shape(arrays: Sequence[Abstract]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
