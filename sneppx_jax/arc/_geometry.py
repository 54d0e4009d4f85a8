"""Where an attack may go: a ball around each example, within bounds. The first axis is the batch."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sneppx_jax._checks import check_array, check_broadcast, known
from sneppx_jax._numerics import widen
from sneppx_kernels.draws import rules as draws

Norm = Literal["linf", "l2"]
Bounds = tuple[ArrayLike, ArrayLike]

NEWTON_STEPS = 4
FARTHEST = 1e9
"""The longest `delta` for `project_l2`, in radii. Its square must stay in range."""

_ROUNDING = 1 - 2**-20


def check_examples(x: Any, bounds: Bounds | None) -> tuple[Array, Array] | None:
    """Require a batch that lies within `bounds`. Returns them with the rank of `x`."""
    check_array("x", x, "*batch features")
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (low, high), got {bounds!r}")
    low, high = (check_broadcast("bounds", widen(limit), x.shape, jnp.floating) for limit in bounds)
    if known(outside=_outside(x, low, high)).get("outside"):
        raise ValueError(f"x must lie within bounds=({low.min()}, {high.max()}), but spans [{x.min()}, {x.max()}]")
    return low, high


@jax.jit
def _outside(x: Array, low: Array, high: Array) -> Array:
    return ((x < low) | (x > high)).any()


def per_example(values: Array, like: Array) -> Array:
    """One number for each example, shaped to broadcast against `like`."""
    return values.reshape(len(like), *[1] * (like.ndim - 1))


def _total(x: Array) -> Array:
    return x.sum(tuple(range(1, x.ndim)), keepdims=True)


def polar(x: Array) -> tuple[Array, Array]:
    """Each example's L2 norm and direction, even where its squares would underflow. NaN counts as 0."""
    x = jnp.nan_to_num(widen(x))
    largest = jnp.abs(x).max(tuple(range(1, x.ndim)), keepdims=True, initial=0)
    # XLA multiplies by the reciprocal, which must not underflow.
    unit = jnp.where(largest > 0, jnp.minimum(largest, jnp.finfo(x.dtype).max / 2**20), 1)
    scaled = x / unit
    length = jnp.sqrt(_total(scaled**2))
    return unit * length, scaled / jnp.maximum(length, 1)


def displace(x: Array, delta: Array, bounds: tuple[Array, Array] | None) -> Array:
    """`x + delta` within the bounds, in the dtype of `x` and rounded towards it."""
    wanted = widen(x) + delta
    if bounds is not None:
        wanted = jnp.clip(wanted, *bounds)
    point = wanted.astype(x.dtype)
    info = jnp.finfo(x.dtype)
    stored = jax.lax.reduce_precision(wanted, info.nexp, info.nmant)  # XLA would drop a conversion there and back.
    too_far = jnp.abs(stored - x) > jnp.minimum(jnp.abs(delta), jnp.abs(wanted - x))
    return jnp.where(too_far, jnp.nextafter(point, x), point)


class Ball(NamedTuple):
    start: Callable[[Array], Array]  # A key to a uniformly random point.
    ascend: Callable[[Array, Array, Array], Array]  # A point, its gradient and a step size to the next point.


def linf_ball(x: Array, eps: Array, bounds: tuple[Array, Array] | None) -> Ball:
    low, high = (displace(x, sign * eps, bounds) for sign in (-1, 1))

    def move(point: Array, delta: Array) -> Array:
        return jnp.clip((point + delta).astype(x.dtype), low, high)

    return Ball(
        lambda key: move(x, eps * (2 * draws.uniform(key, x.shape, backend=None) - 1).astype(eps.dtype)),
        lambda point, gradient, size: move(point, jnp.where(gradient > 0, size, jnp.where(gradient < 0, -size, 0))),
    )


def l2_ball(x: Array, eps: Array, bounds: tuple[Array, Array] | None) -> Ball:
    def start(key: Array) -> Array:
        # Dropping two coordinates of a point on a sphere leaves a uniform point of the ball.
        size = math.prod(x.shape[1:])
        _, point = polar(draws.normal(key, (len(x), size + 2), backend=None).astype(eps.dtype))
        return project_l2(x, eps * point[:, :size].reshape(x.shape), eps, bounds)

    def ascend(point: Array, gradient: Array, size: Array) -> Array:
        step = jnp.minimum(size, FARTHEST * eps) * polar(gradient)[1]
        return project_l2(x, widen(point) - x + step, eps, bounds)

    return Ball(start, ascend)


def project_l2(x: Array, delta: Array, eps: Array, bounds: tuple[Array, Array] | None) -> Array:
    """The point of both ball and bounds nearest to `x + delta`: `delta` times some t <= 1, then clipped.

    Its squared length is concave in t ** 2, so Newton's method approaches `eps` from inside.
    """
    squares = (delta / eps) ** 2
    t2 = 1 / jnp.maximum(_total(squares), 1)
    if bounds is not None:
        room = ((jnp.where(delta > 0, bounds[1], bounds[0]) - x) / eps) ** 2
        for _ in range(NEWTON_STEPS):
            slack = 1 - _total(jnp.minimum(t2 * squares, room))
            slope = _total(jnp.where(t2 * squares < room, squares, 0))
            t2 = jnp.minimum(t2 + jnp.maximum(slack, 0) / jnp.maximum(slope, 1e-30), 1)
    return displace(x, _ROUNDING * jnp.sqrt(t2) * delta, bounds)


BALLS = {"linf": linf_ball, "l2": l2_ball}
