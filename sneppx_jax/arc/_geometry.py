"""Where an attack may go: a ball around each example, within bounds. The first axis is the batch."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from sneppx_jax._core.checks import check_array, check_broadcast, known
from sneppx_jax._core.numerics import widen
from sneppx_kernels.random_numbers import rules as random_numbers

Norm = Literal["linf", "l2"]
Bounds = tuple[ArrayLike, ArrayLike]

MAX_RADII = 1e9
"""The longest `delta` for `project_l2`, in radii. Its square must stay in range."""

ROUNDING_MARGIN = 1 - 2**-20
"""Shrinks a projected step, so that rounding errors leave it inside the ball."""


class Box(NamedTuple):
    """Checked bounds, with the rank of the examples."""

    low: Array
    high: Array


def check_examples(x: Array, bounds: Bounds | None) -> Box | None:
    """Require a batch that lies within `bounds`."""
    check_array("x", x, "*batch features")
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (low, high), got {bounds!r}")
    low = check_broadcast("bounds", widen(bounds[0]), x.shape, jnp.floating)
    high = check_broadcast("bounds", widen(bounds[1]), x.shape, jnp.floating)
    faults = known(**_faults(x, low, high))
    if faults.get("nan_bound"):
        raise ValueError("bounds must not hold NaN; use infinity for a side that has no bound")
    if faults.get("outside"):
        raise ValueError(f"x must lie within bounds=({low.min()}, {high.max()}), but spans [{x.min()}, {x.max()}]")
    return Box(low, high)


@jax.jit
def _faults(x: Array, low: Array, high: Array) -> dict[str, Array]:
    return {"nan_bound": jnp.isnan(low).any() | jnp.isnan(high).any(), "outside": ((x < low) | (x > high)).any()}


def per_example(values: Array, like: Array) -> Array:
    """One number for each example, shaped to broadcast against `like`."""
    chex.assert_shape(values, (len(like),))
    feature_axes = (1,) * (like.ndim - 1)
    return values.reshape(len(like), *feature_axes)


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """For each example, its rows of one tree of arrays or of the other."""
    return jax.tree.map(lambda a, b: jnp.where(per_example(condition, a), a, b), if_true, if_false)


def sum_features(x: Array) -> Array:
    """Each example's sum, shaped to broadcast against the examples."""
    return x.sum(tuple(range(1, x.ndim)), keepdims=True)


class Polar(NamedTuple):
    length: Array  # Each example's L2 norm, shaped to broadcast against the examples.
    direction: Array  # A unit vector for each example, or zeros.


def polar(x: Array) -> Polar:
    """Each example's L2 norm and direction, even where its squares would underflow. NaN counts as 0."""
    x = jnp.nan_to_num(widen(x))
    largest = jnp.abs(x).max(tuple(range(1, x.ndim)), keepdims=True, initial=0)
    largest_divisor = jnp.finfo(x.dtype).max / 2**20  # XLA multiplies by the reciprocal, which must not underflow.
    unit = jnp.where(largest > 0, jnp.minimum(largest, largest_divisor), 1)
    scaled = x / unit
    scaled_length = jnp.sqrt(sum_features(scaled**2))
    return Polar(length=unit * scaled_length, direction=scaled / jnp.maximum(scaled_length, 1))


def displace(x: Array, delta: Array, box: Box | None) -> Array:
    """`x + delta` within the box, in the dtype of `x` and rounded towards it."""
    wanted = widen(x) + delta
    if box is not None:
        wanted = jnp.clip(wanted, box.low, box.high)
    point = wanted.astype(x.dtype)

    # This is `point` in the wider dtype. XLA would drop a conversion there and back.
    precision = jnp.finfo(x.dtype)
    stored = jax.lax.reduce_precision(wanted, precision.nexp, precision.nmant)
    allowed = jnp.minimum(jnp.abs(delta), jnp.abs(wanted - x))
    too_far = jnp.abs(stored - x) > allowed
    return jnp.where(too_far, jnp.nextafter(point, x), point)


class Ball(NamedTuple):
    """The moves of an attack within a ball around each example."""

    sample: Callable[[Array], Array]  # From a key to a uniformly random point.
    move: Callable[[Array, Array], Array]  # From a point and a step to an allowed point near their sum.
    ascend: Callable[[Array, Array, Array], Array]  # From a point, its gradient and a step size to the next point.


def linf_ball(x: Array, eps: Array, box: Box | None) -> Ball:
    low = displace(x, -eps, box)
    high = displace(x, eps, box)

    def move(point: Array, delta: Array) -> Array:
        return jnp.clip((point + delta).astype(x.dtype), low, high)

    def sample(key: Array) -> Array:
        in_unit_ball = 2 * random_numbers.uniform(key, x.shape, backend=None) - 1
        return move(x, eps * in_unit_ball.astype(eps.dtype))

    def ascend(point: Array, gradient: Array, step_size: Array) -> Array:
        # Unlike `step_size * sign(gradient)`, this is 0 where the gradient is NaN.
        step = jnp.where(gradient > 0, step_size, jnp.where(gradient < 0, -step_size, 0))
        return move(point, step)

    return Ball(sample, move, ascend)


def l2_ball(x: Array, eps: Array, box: Box | None) -> Ball:
    def sample(key: Array) -> Array:
        # Dropping two coordinates of a point on a sphere leaves a uniform point of the ball.
        features = math.prod(x.shape[1:])
        normal = random_numbers.normal(key, (len(x), features + 2), backend=None).astype(eps.dtype)
        on_sphere = polar(normal).direction
        in_unit_ball = on_sphere[:, :features].reshape(x.shape)
        return project_l2(x, eps * in_unit_ball, eps, box)

    def move(point: Array, delta: Array) -> Array:
        """For steps that end near the ball, where scaling and clipping is nearly the projection, and far cheaper."""
        return project_l2(x, widen(point) - x + delta, eps, box, newton_steps=0)

    def ascend(point: Array, gradient: Array, step_size: Array) -> Array:
        step = jnp.minimum(step_size, MAX_RADII * eps) * polar(gradient).direction
        return project_l2(x, widen(point) - x + step, eps, box)

    return Ball(sample, move, ascend)


def project_l2(x: Array, delta: Array, eps: Array, box: Box | None, newton_steps: int = 4) -> Array:
    """The point of both ball and box nearest to `x + delta`: `delta` times some t <= 1, then clipped.

    Its squared length is concave in t ** 2, so Newton's method approaches `eps` from inside. Lengths are in radii.
    """
    chex.assert_equal_shape([x, delta])
    squares = (delta / eps) ** 2
    t_squared = 1 / jnp.maximum(sum_features(squares), 1)
    if box is not None:
        wall = jnp.where(delta > 0, box.high, box.low)
        squared_room = ((wall - x) / eps) ** 2
        for _ in range(newton_steps):
            slack = 1 - sum_features(jnp.minimum(t_squared * squares, squared_room))
            unclipped = t_squared * squares < squared_room
            slope = sum_features(jnp.where(unclipped, squares, 0))
            newton_step = jnp.maximum(slack, 0) / jnp.maximum(slope, 1e-30)
            t_squared = jnp.minimum(t_squared + newton_step, 1)
    return displace(x, ROUNDING_MARGIN * jnp.sqrt(t_squared) * delta, box)


BALLS = {"linf": linf_ball, "l2": l2_ball}
