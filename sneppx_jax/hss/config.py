"""The settings of HSS."""

from dataclasses import dataclass

from sneppx_jax._core.checks import check_int
from sneppx_jax._settings.stages import HSSOptions


@dataclass(frozen=True, kw_only=True)
class HSSConfig(HSSOptions):
    """`HSSOptions` with a width and a depth.

    Attributes:
        width: The channels of the input and the output.
        num_layers: The layers in the stack.
    """

    width: int = 512
    num_layers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, width=self.width, num_layers=self.num_layers)
