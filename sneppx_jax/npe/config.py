"""The machine's limits, and the shape of the layer built on it."""

from __future__ import annotations

from dataclasses import dataclass

from sneppx_jax._core.checks import check_int
from sneppx_jax._settings.stages import NPEOptions


@dataclass(frozen=True, kw_only=True)
class NPEConfig(NPEOptions):
    """`NPEOptions` with a width and a depth.

    Attributes:
        width: The channels of the input and the output.
        num_layers: The layers in the stack.
    """

    width: int = 512
    num_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, width=self.width, num_layers=self.num_layers)


def config_default() -> NPEConfig:
    """256 instructions, 16 registers and 1024 steps."""
    return NPEConfig()


def check_options(config: NPEOptions | None) -> NPEOptions:
    if not isinstance(config, NPEOptions | None):
        raise TypeError(f"config must be an NPEConfig or None, got {config!r}")
    return config or NPEOptions()
