"""The ARC layer: a guard, a two-layer network, and a verifier of its output.

Args:
    config: The layer's sizes and the guard's settings.
    x: Rows, with their features last.
    clean: Rows of data that nobody has attacked.
    guard: From `calibrate`.
    key: Draws the noise behind the verify score. By default that noise is fixed.

>>> layer = ARC(ARCConfig(input_dim=8, output_dim=3), rngs=nnx.Rngs(0))
>>> clean = jax.random.normal(jax.random.key(0), (400, 8))
>>> y, metrics = layer.forward(100 * clean[:5], layer.calibrate(clean))
>>> y.shape, float(metrics.flagged)
((5, 3), 1.0)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_jax._core.checks import check_array, check_choice, check_int, check_range, known
from sneppx_jax._core.module import Module
from sneppx_jax._core.norms import scaled_norm
from sneppx_jax._core.numerics import widen
from sneppx_jax._core.sharding import automatically_sharded
from sneppx_jax._settings.stages import ARCOptions
from sneppx_jax.arc._geometry import MAX_RADII, Bounds, check_examples, polar, project_l2
from sneppx_jax.arc.attacks import fgsm, margin_loss, pgd
from sneppx_jax.arc.carlini_wagner import cw
from sneppx_jax.arc.guard import Guard
from sneppx_jax.arc.training import with_gradient_of
from sneppx_jax.layers import Linear
from sneppx_kernels.runtime.dispatch import BackendName

AttackType = Literal["fgsm", "pgd", "cw"]
Inputs = Float[Array, "*batch input_dim"]
Outputs = Float[Array, "*batch output_dim"]

AttackOption = Any
"""A keyword argument for `fgsm`, `pgd` or `cw`, which checks it."""


@dataclass(frozen=True, kw_only=True)
class ARCConfig(ARCOptions):
    """The sizes of an `ARC` layer, and the noise behind its verify score.

    Attributes:
        input_dim: The features of a row.
        verify_samples: The noisy copies behind the verify score.
    """

    input_dim: int = 512
    output_dim: int | None = None  # None means `input_dim`.
    verify_samples: int = 8
    verify_noise: float = 0.05  # In standard deviations of each clean feature.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(1, input_dim=self.input_dim, verify_samples=self.verify_samples)
        if self.output_dim is not None:
            check_int(1, output_dim=self.output_dim)
        check_range(0, open_low=True, verify_noise=self.verify_noise)


class Metrics(NamedTuple):
    """What the guard and the network did in one call."""

    flagged: Float[Array, ""]  # Share of the rows.
    verify_score: Float[Array, ""]  # Mean over the rows.
    changed: Float[Array, ""]  # Share of the input's values that the guard changed.
    output_rms: Float[Array, ""]


class ARC(Module):
    """`gelu(guarded @ w1) @ w2`, row by row. The guard is state: get it from `calibrate` and pass it to each call."""

    def __init__(self, config: ARCConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.hidden = Linear(config.input_dim, config.hidden_dim or config.input_dim, rngs=rngs)
        self.out = Linear(self.hidden.out_features, config.output_dim or config.input_dim, rngs=rngs)

    def calibrate(self, clean: Inputs) -> Guard:
        """A guard that flags data like `clean` at the configured rate."""
        check_array("clean", clean, "*batch input_dim", input_dim=self.config.input_dim)
        return Guard.calibrate(clean, self.config.false_positive_rate)

    @automatically_sharded
    def __call__(self, x: Inputs, guard: Guard | None = None, *, backend: BackendName | None = None) -> Outputs:
        """The network's output for the guarded rows."""
        guarded, _ = _check_guard(guard).project(x, backend)
        return self.unguarded(guarded, backend)

    def unguarded(self, x: Inputs, backend: BackendName | None = None) -> Outputs:
        """The network alone."""
        check_array("x", x, "*batch input_dim", input_dim=self.config.input_dim)
        return self.out(jax.nn.gelu(self.hidden(x, backend)), backend)

    @automatically_sharded
    def forward(
        self,
        x: Inputs,
        guard: Guard | None = None,
        *,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> tuple[Outputs, Metrics]:
        """The output and the four metrics."""
        guarded, flagged = _check_guard(guard).project(x, backend)
        y = self.unguarded(guarded, backend)
        verify_scores = self.verify_score(x, guard, key=key, backend=backend)
        norm, scale = scaled_norm([y])
        metrics = Metrics(
            flagged=flagged.mean(),
            verify_score=verify_scores.mean(),
            changed=(guarded != x).mean(),
            output_rms=norm / math.sqrt(y.size) / scale,
        )
        return y, metrics

    @automatically_sharded
    def guard_score(self, x: Inputs, guard: Guard | None = None) -> Float[Array, " *batch"]:
        """Each row's Mahalanobis distance from the clean data."""
        return _check_guard(guard).score(x)

    @automatically_sharded
    def verify_score(
        self,
        x: Inputs,
        guard: Guard | None = None,
        *,
        key: PRNGKeyArray | None = None,
        backend: BackendName | None = None,
    ) -> Float[Array, " *batch"]:
        """(1 + cosine) / 2 between each row's output and its mean output under small input noise.

        All rows get the same draws, which without a `key` are fixed, so no row's score depends on the batch.
        """
        config = self.config
        y = self(x, guard, backend=backend)

        key = jax.random.key(0) if key is None else key
        noise_std = config.verify_noise * jnp.sqrt(jnp.diag(_check_guard(guard).covariance))
        noise = noise_std[None] * jax.random.normal(key, (config.verify_samples, config.input_dim))
        batch_axes = range(x.ndim - 1)
        noisy = x[..., None, :] + jnp.expand_dims(noise, batch_axes).astype(x.dtype)
        mean_output = widen(self(noisy, guard, backend=backend)).mean(-2)

        cosines = _row_cosines(y, mean_output)
        return jnp.clip((1 + cosines) / 2, 0, 1).reshape(x.shape[:-1])

    def simulate_attack(
        self,
        x: Inputs,
        guard: Guard | None = None,
        *,
        attack_type: AttackType = "pgd",
        eps: float,
        loss_fn: Callable[[Float[Array, "rows output_dim"]], Float[Array, " rows"]] | None = None,
        bounds: Bounds | None = None,
        **options: AttackOption,
    ) -> Inputs:
        """Attack each row through the guard.

        Args:
            attack_type: "fgsm", "pgd" or "cw".
            eps: The radius. For "cw" it is an L2 radius, and a success beyond it is cut back to it.
            loss_fn: What to raise, from the outputs as rows. By default they are logits and the attack tries to change
                the largest, or the sign if there is only one.
            bounds: The lowest and highest valid values.
            options: For the attack, such as `norm`, `steps` (20 for "pgd") and `key`.
        """
        check_choice(get_args(AttackType), attack_type=attack_type)
        check_range(0, open_low=True, **known(eps=eps))
        check_array("x", x, "*batch input_dim", input_dim=self.config.input_dim)
        rows = x.reshape(-1, x.shape[-1])
        loss_of_outputs = loss_fn or _prediction_change_loss(self(rows, guard))

        def loss(rows: Array) -> Array:
            return loss_of_outputs(self(rows, guard))

        if attack_type == "cw":
            nearest = cw(loss, rows, bounds=bounds, **options)
            distance, direction = polar(widen(nearest) - rows)
            delta = jnp.minimum(distance, MAX_RADII * eps) * direction
            attacked = project_l2(rows, delta, widen(eps), check_examples(rows, bounds))
        elif attack_type == "pgd":
            options.setdefault("steps", 20)
            attacked = pgd(loss, rows, eps=eps, bounds=bounds, **options)
        else:
            attacked = fgsm(loss, rows, eps=eps, bounds=bounds, **options)
        return jax.lax.stop_gradient(attacked).reshape(x.shape)

    def adversarial_outputs(
        self, x: Inputs, guard: Guard | None = None, **attack: AttackOption
    ) -> tuple[Outputs, Outputs]:
        """The outputs for `x` and for `simulate_attack(x, guard, **attack)`. Both train the same weights.

        Args:
            **attack: The keywords of `simulate_attack`.
        """
        attacked = self.simulate_attack(x, guard, **attack)
        return self(x, guard), self(with_gradient_of(x, attacked), guard)


def _check_guard(guard: Guard | None) -> Guard:
    if guard is None:
        raise ValueError("the guard is not calibrated: pass guard=layer.calibrate(clean_rows)")
    if not isinstance(guard, Guard):
        raise TypeError(f"guard must be a Guard from layer.calibrate(clean_rows), got a {type(guard).__name__}")
    return guard


def _row_cosines(a: Outputs, b: Outputs) -> Float[Array, " rows"]:
    chex.assert_equal_shape([a, b])
    width = a.shape[-1]
    a_directions = polar(a.reshape(-1, width)).direction
    b_directions = polar(b.reshape(-1, width)).direction
    return (a_directions * b_directions).sum(1)


def _prediction_change_loss(clean_logits: Float[Array, "rows output_dim"]) -> Callable[[Array], Array]:
    """A loss that is positive where logits predict something else than the clean ones."""

    def sign_changed(logits: Array) -> Array:
        return jnp.where(clean_logits > 0, -logits, logits)[:, 0]

    def largest_changed(logits: Array) -> Array:
        return margin_loss(logits, clean_logits.argmax(1))

    return sign_changed if clean_logits.shape[1] == 1 else largest_changed
