"""The shape of a SNEPPX model."""

from dataclasses import dataclass, field
from typing import Literal, get_args, get_type_hints

from sneppx_jax._core.checks import check_choice, check_int, check_range
from sneppx_jax._core.options import Options
from sneppx_jax.arc import ARCOptions
from sneppx_jax.fm import FMOptions
from sneppx_jax.hss import HSSOptions
from sneppx_jax.model.attention import AttentionOptions
from sneppx_jax.npe import NPEOptions
from sneppx_jax.ser import SEROptions

Stage = Literal["attention", "hss", "ser", "arc", "npe", "fm"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True, kw_only=True)
class SneppxConfig(Options):
    """The shape of a SNEPPX model."""

    vocab_size: int = 256
    """Number of different tokens."""
    width: int = 128
    """Size of the residual stream."""
    num_layers: int = 2
    """Number of blocks."""
    stages: tuple[Stage, ...] = ("attention", "hss", "ser")
    """The stages in each block. They always run in the order attention, hss, ser, arc, npe, fm."""
    dropout: float = 0.0
    """Share of each block's update that is dropped, when a key is given."""
    attention: AttentionOptions = field(default_factory=AttentionOptions)
    hss: HSSOptions = field(default_factory=HSSOptions)
    ser: SEROptions = field(default_factory=SEROptions)
    arc: ARCOptions = field(default_factory=ARCOptions)
    npe: NPEOptions = field(default_factory=NPEOptions)
    fm: FMOptions = field(default_factory=FMOptions)

    def __post_init__(self) -> None:
        check_int(1, vocab_size=self.vocab_size, width=self.width, num_layers=self.num_layers)
        check_range(0, 1, dropout=self.dropout)
        if isinstance(self.stages, str):
            raise TypeError(f"stages must be a tuple of names, such as ({self.stages!r},)")
        for stage in self.stages:
            check_choice(STAGES, stages=stage)
        object.__setattr__(self, "stages", tuple(stage for stage in STAGES if stage in self.stages))
        types = get_type_hints(SneppxConfig)
        for stage in STAGES:
            options = getattr(self, stage)
            if type(options) is not types[stage]:
                raise TypeError(f"{stage} must be an {types[stage].__name__}, got {options!r}")
        if self.npe.scope != "token":
            raise ValueError(f"npe.scope must be 'token', which keeps the model causal; got {self.npe.scope!r}")
        if "attention" in self.stages:
            self.attention.head_dim(self.width)
