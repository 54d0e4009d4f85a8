"""The shape of a SNEPPX model."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Literal, get_args, get_type_hints

from sneppx_jax._core.options import Options
from sneppx_jax._core.value_checks import check_choice, check_int, check_range
from sneppx_jax._settings.stages import (
    ARCOptions,
    AttentionOptions,
    FMOptions,
    HSSOptions,
    NgramOptions,
    NPEOptions,
    SEROptions,
)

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
    stages: tuple[Stage, ...] = ("attention", "ser")
    """The stages in each block. They always run in the order attention, hss, ser, arc, npe, fm."""
    dropout: float = 0.0
    """Share of each block's update that is dropped, when a key is given."""
    conv_size: int | None = None
    """Start each block with a causal convolution over this many tokens."""
    init_scale: float = 0.1
    """How large the n-gram tables, the convolutions and the last matrices of attention and SER start out."""
    embedding_gain: float = 8.0
    """Embeddings are stored divided by this, so Adam moves them this many times as fast as other weights."""
    ngrams: NgramOptions = field(default_factory=NgramOptions)
    """The hashed n-gram embeddings."""
    attention: AttentionOptions = field(default_factory=AttentionOptions)
    """The attention stage."""
    hss: HSSOptions = field(default_factory=HSSOptions)
    """The state-space stage."""
    ser: SEROptions = field(default_factory=SEROptions)
    """The mixture of experts."""
    arc: ARCOptions = field(default_factory=ARCOptions)
    """The robustness stage."""
    npe: NPEOptions = field(default_factory=NPEOptions)
    """The neural program executor."""
    fm: FMOptions = field(default_factory=FMOptions)
    """The federated memory."""

    def __post_init__(self) -> None:
        check_int(1, vocab_size=self.vocab_size, width=self.width, num_layers=self.num_layers)
        check_range(0, 1, dropout=self.dropout)
        check_range(0, init_scale=self.init_scale)
        check_range(0, open_low=True, embedding_gain=self.embedding_gain)
        if self.conv_size is not None:
            check_int(2, conv_size=self.conv_size)
        if isinstance(self.stages, str):
            raise TypeError(f"stages must be a tuple of names, such as ({self.stages!r},)")
        for stage in self.stages:
            check_choice(STAGES, stages=stage)
        object.__setattr__(self, "stages", tuple(stage for stage in STAGES if stage in self.stages))
        types = get_type_hints(SneppxConfig)
        for part in ("ngrams", *STAGES):
            options = getattr(self, part)
            if type(options) is not types[part]:
                raise TypeError(f"{part} must be of type {types[part].__name__}, got {options!r}")
        if self.hss != HSSOptions() and self.stages == SneppxConfig.stages:
            warnings.warn("the hss options have no effect, since the default stages have no hss; add it", stacklevel=3)
        if self.npe.scope != "token":
            raise ValueError(f"npe.scope must be 'token', which keeps the model causal; got {self.npe.scope!r}")
        if "attention" in self.stages:
            self.attention.head_dim(self.width)
