"""Several HSS layers in a row.

>>> import jax.numpy as jnp
>>> model = HSS(HSSConfig(width=8, state_dim=4), rngs=nnx.Rngs(0))
>>> x = jnp.ones((1, 10, 8)).cumsum(-1)
>>> whole, _ = model(x)
>>> _, state = model(x[:, :7])
>>> bool(jnp.allclose(model(x[:, 7:], state)[0], whole[:, 7:], atol=1e-5))
True
"""

from __future__ import annotations

from flax import nnx

from sneppx_jax._core.checks import check_array, check_state
from sneppx_jax._core.history import SegmentIds
from sneppx_jax._core.module import Module
from sneppx_jax.hss.config import HSSConfig
from sneppx_jax.hss.diagonal import HSSLayer, HSSState, Sequences
from sneppx_jax.hss.matrix import MatrixHSSLayer, MatrixHSSState
from sneppx_kernels.runtime.dispatch import BackendName

Layer = HSSLayer | MatrixHSSLayer
LayerState = HSSState | MatrixHSSState


def make_layer(config: HSSConfig, *, rngs: nnx.Rngs) -> Layer:
    return MatrixHSSLayer(config, rngs=rngs) if config.matrix else HSSLayer(config, rngs=rngs)


class HSS(Module):
    """A stack of `HSSLayer`s or `MatrixHSSLayer`s. Its state is a tuple of theirs.

    Args:
        config: The settings of the stack and its layers.
    """

    def __init__(self, config: HSSConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([make_layer(config, rngs=rngs) for _ in range(config.num_layers)])

    def init_state(self, batch: int) -> tuple[LayerState, ...]:
        """The state before the first token.

        Args:
            batch: The number of sequences.
        """
        return tuple(layer.init_state(batch) for layer in self.layers)

    def __call__(
        self,
        x: Sequences,
        state: tuple[LayerState, ...] | None = None,
        *,
        segment_ids: SegmentIds | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Sequences, tuple[LayerState, ...]]:
        """The output, and the state after the last token.

        Args:
            x: Sequences, as `[batch, time, width]`.
            state: From `init_state` or an earlier call. None starts afresh.
            segment_ids: Each token's document, for packed rows.
        """
        batch, _, _ = check_array("x", x, "batch time width")
        state = check_state(state, self.init_state(batch))
        next_states: list[LayerState] = []
        for layer, layer_state in zip(self.layers, state, strict=True):
            x, next_state = layer(x, layer_state, segment_ids=segment_ids, backend=backend)  # type: ignore[arg-type]
            next_states.append(next_state)
        return x, tuple(next_states)
