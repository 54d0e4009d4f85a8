"""The ARC layer: a guard, a two-layer network, and a verifier of its output.

>>> layer = ARC(ARCConfig(input_dim=8, output_dim=3), rngs=nnx.Rngs(0))
>>> clean = jax.random.normal(jax.random.key(0), (400, 8))
>>> y, metrics = layer.forward(100 * clean[:5], layer.calibrate(clean))
>>> y.shape, float(metrics.flagged)
((5, 3), 1.0)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from sneppx_jax._checks import check_array, check_choice, check_int, check_range, known
from sneppx_jax._norms import scaled_norm
from sneppx_jax._numerics import widen
from sneppx_jax._sharding import automatically_sharded
from sneppx_jax.arc._geometry import FARTHEST, Bounds, check_examples, polar, project_l2
from sneppx_jax.arc.attacks import fgsm, margin_loss, pgd
from sneppx_jax.arc.carlini_wagner import cw
from sneppx_jax.arc.guard import Guard
from sneppx_jax.arc.training import follow
from sneppx_jax.layers import Linear
from sneppx_kernels.runtime.dispatch import BackendName

AttackType = Literal["fgsm", "pgd", "cw"]
Inputs = Float[Array, "*batch input_dim"]
Outputs = Float[Array, "*batch output_dim"]


@dataclass(frozen=True, kw_only=True)
class ARCOptions:
    """How an ARC layer works, apart from its sizes and its verifier."""

    hidden_dim: int | None = None
    """Hidden units; None means as many as there are inputs."""
    false_positive_rate: float = 0.01
    """Share of clean rows that the guard flags."""

    def __post_init__(self) -> None:
        if self.hidden_dim is not None:
            check_int(1, hidden_dim=self.hidden_dim)
        check_range(0, 1, open_low=True, false_positive_rate=self.false_positive_rate)


@dataclass(frozen=True, kw_only=True)
class ARCConfig(ARCOptions):
    """The sizes of an `ARC` layer, and the noise behind its verify score."""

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


class ARC(nnx.Module):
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
        return self.unguarded(_calibrated(guard).project(x, backend)[0], backend)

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
        guarded, flagged = _calibrated(guard).project(x, backend)
        y, scores = self.unguarded(guarded, backend), self.verify_score(x, guard, key=key, backend=backend)
        norm, scale = scaled_norm([y])
        rms = norm / math.sqrt(y.size) / scale
        return y, Metrics(flagged.mean(), scores.mean(), (guarded != x).mean(), rms)

    @automatically_sharded
    def guard_score(self, x: Inputs, guard: Guard | None = None) -> Float[Array, " *batch"]:
        """Each row's Mahalanobis distance from the clean data."""
        return _calibrated(guard).score(x)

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
        y, config = self(x, guard, backend=backend), self.config
        spread = config.verify_noise * jnp.sqrt(jnp.diag(_calibrated(guard).covariance))
        key = jax.random.key(0) if key is None else key
        noise = spread[None] * jax.random.normal(key, (config.verify_samples, config.input_dim))
        noisy = x[..., None, :] + jnp.expand_dims(noise, range(x.ndim - 1)).astype(x.dtype)
        mean = widen(self(noisy, guard, backend=backend)).mean(-2)
        a, b = (polar(rows.reshape(-1, y.shape[-1]))[1] for rows in (y, mean))
        return jnp.clip((1 + (a * b).sum(1)) / 2, 0, 1).reshape(x.shape[:-1])

    def simulate_attack(
        self,
        x: Inputs,
        guard: Guard | None = None,
        *,
        attack_type: AttackType = "pgd",
        eps: float,
        loss_fn: Callable[[Float[Array, "rows output_dim"]], Float[Array, " rows"]] | None = None,
        bounds: Bounds | None = None,
        **options: Any,
    ) -> Inputs:
        """Attack each row through the guard.

        Args:
            eps: The radius. For "cw" it is an L2 radius, and a success beyond it is cut back to it.
            loss_fn: What to raise, from the outputs as rows. By default they are logits and the attack tries to change
                the largest, or the sign if there is only one.
            options: For the attack, such as `norm`, `steps` (20 for "pgd") and `key`.
        """
        check_choice(get_args(AttackType), attack_type=attack_type)
        check_range(0, open_low=True, **known(eps=eps))
        check_array("x", x, "*batch input_dim", input_dim=self.config.input_dim)
        rows = x.reshape(-1, x.shape[-1])
        of_outputs = loss_fn or _change_prediction(self(rows, guard))

        def loss(rows: Array) -> Array:
            return of_outputs(self(rows, guard))

        if attack_type == "cw":
            distance, direction = polar(widen(cw(loss, rows, bounds=bounds, **options)) - rows)
            delta = jnp.minimum(distance, FARTHEST * eps) * direction
            attacked = project_l2(rows, delta, widen(eps), check_examples(rows, bounds))
        elif attack_type == "pgd":
            attacked = pgd(loss, rows, eps=eps, steps=options.pop("steps", 20), bounds=bounds, **options)
        else:
            attacked = fgsm(loss, rows, eps=eps, bounds=bounds, **options)
        return jax.lax.stop_gradient(attacked).reshape(x.shape)

    def adversarial_outputs(self, x: Inputs, guard: Guard | None = None, **attack: Any) -> tuple[Outputs, Outputs]:
        """The outputs for `x` and for `simulate_attack(x, guard, **attack)`. Both train the same weights."""
        return self(x, guard), self(follow(self.simulate_attack(x, guard, **attack), x), guard)


def _calibrated(guard: Guard | None) -> Guard:
    if guard is None:
        raise ValueError("the guard is not calibrated: pass guard=layer.calibrate(clean_rows)")
    if not isinstance(guard, Guard):
        raise TypeError(f"guard must be a Guard from layer.calibrate(clean_rows), got a {type(guard).__name__}")
    return guard


def _change_prediction(clean: Float[Array, "rows output_dim"]) -> Callable[[Array], Array]:
    if clean.shape[1] == 1:
        return lambda y: jnp.where(clean > 0, -y, y)[:, 0]
    return lambda y: margin_loss(y, clean.argmax(1))
