"""The machine's limits, and the shape of the layer built on it."""

from dataclasses import dataclass
from typing import Literal

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax._core.options import Options

MAX_INSTRUCTIONS = 256
MAX_STEPS = 2**30
"""The highest step limit, which keeps the step counter within 32 bits."""


@dataclass(frozen=True, kw_only=True)
class NPEOptions(Options):
    """How the machine and an NPE layer work, apart from the layer's width."""

    max_instructions: int = MAX_INSTRUCTIONS
    """The longest program."""
    num_registers: int = 16
    """Tensor registers."""
    max_steps: int = 1024
    """The most instructions that one run may execute."""
    hidden_width: int | None = None
    """Hidden units of the default program, an MLP; None means twice the width."""
    scope: Literal["token", "sequence"] = "token"
    """What a layer's program sees in one run: a [width] vector, or a [time, width] matrix."""

    def __post_init__(self) -> None:
        check_int(1, max_instructions=self.max_instructions, num_registers=self.num_registers, max_steps=self.max_steps)
        check_range(1, MAX_STEPS + 1, max_steps=self.max_steps)
        if self.hidden_width is not None:
            check_int(1, hidden_width=self.hidden_width)
        check_choice(("token", "sequence"), scope=self.scope)


@dataclass(frozen=True, kw_only=True)
class NPEConfig(NPEOptions):
    """`NPEOptions` with a width and a depth."""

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
