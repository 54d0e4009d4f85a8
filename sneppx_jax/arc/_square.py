"""The Square attack (Andriushchenko et al. 2020): change a random window, and keep the change if the margin rises.

It uses no gradient. All examples of a batch try the same windows, which are drawn before the loop starts.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from sneppx_jax._core.numerics import widen
from sneppx_jax.arc._geometry import ROUNDING_MARGIN, Norm, displace, select, sum_features
from sneppx_jax.arc._scores import Batch, Classifier, Worst, draw_logits, score_logits
from sneppx_jax.arc.attacks import Examples

FIRST_AREA = 0.8
"""The share of the image that the first windows cover."""

HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000
"""The area halves after each of these shares of the queries."""

SIGNS = np.array([-1, 1], np.float32)

START_TILES = 5
"""An L2 attack starts from this many tiles along each side."""

SMALL_SIDE = 8
"""In an image with a side below this, L2 windows too shrink to one pixel."""

BUMP_WIDTH = 3
"""The paper's bumps are close to a width of 0.6. These wider ones break more MNIST digits in as many queries."""


class Grid(NamedTuple):
    """Where each feature lies in the image. Each array has the shape of a batch of one example."""

    row: Int[np.ndarray, "1 *features"]
    column: Int[np.ndarray, "1 *features"]
    channel: Int[np.ndarray, "1 *features"]

    def image_shape(self) -> tuple[int, ...]:
        """The height, width and channels."""
        return tuple(int(place.max()) + 1 for place in self)


def grid_for(features: tuple[int, ...]) -> Grid:
    """The image is the two neighbouring axes of largest area. A single axis is folded as near a square as it goes."""
    size = math.prod(features)
    axes = features
    if len(features) < 2:
        height = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
        axes = height, size // height
    row_axis = max(range(len(axes) - 1), key=lambda axis: axes[axis] * axes[axis + 1])
    image_first = np.moveaxis(np.arange(size, dtype=np.int32).reshape(axes), (row_axis, row_axis + 1), (0, 1))
    index = image_first.reshape(axes[row_axis], axes[row_axis + 1], -1)
    places = np.unravel_index(np.argsort(index, axis=None), index.shape)
    row, column, channel = (place.astype(np.int32).reshape(1, *features) for place in places)
    return Grid(row, column, channel)


class Window(NamedTuple):
    top: Int[Array, " *queries"]
    left: Int[Array, " *queries"]
    height: Int[Array, " *queries"]
    width: Int[Array, " *queries"]

    def covers(self, grid: Grid) -> Bool[Array, "1 *features"]:
        in_rows = (grid.row >= self.top) & (grid.row < self.top + self.height)
        in_columns = (grid.column >= self.left) & (grid.column < self.left + self.width)
        return jnp.logical_and(in_rows, in_columns)


class Query(NamedTuple):
    """The random choices of one query, or of many along the first axis."""

    window: Window
    positive: Bool[Array, "*queries channels"]  # The sign of the change.
    donor: Window  # L2 only: the window that gives up its share of the radius.
    upright: Bool[Array, " *queries"]  # L2 only: whether the two bumps lie one above the other, or side by side.


class Plan(NamedTuple):
    """The random choices of a run. They are as many as for the longest run, so that a shorter is not compiled again."""

    grid: Grid
    start: Float[Array, "1 *features"]  # The first change, in radii.
    length: int  # The queries to make.
    queries: Query


def plan(features: tuple[int, ...], norm: Norm, length: int, most_queries: int, rng: np.random.Generator) -> Plan:
    grid = grid_for(features)
    image_height, image_width, channels = grid.image_shape()
    halvings = np.searchsorted(HALVINGS * length, np.arange(most_queries))
    area = FIRST_AREA * image_height * image_width / 2**halvings
    least_side = 3 if norm == "l2" and min(image_height, image_width) >= SMALL_SIDE else 1

    # A window that a narrow image cuts short grows along the other side.
    side = np.maximum(np.sqrt(area).round(), least_side)
    if norm == "l2":
        side += side % 2 == 0  # A bump has a centre.
    height = np.minimum(np.maximum(side, area // image_width), image_height).astype(np.int32)
    width = np.minimum(np.maximum(side, area // image_height), image_width).astype(np.int32)

    def random_windows() -> Window:
        top = rng.integers(image_height - height + 1, dtype=np.int32)
        left = rng.integers(image_width - width + 1, dtype=np.int32)
        return Window(*jax.device_put((top, left, height, width)))

    def coin_flips(*shape: int) -> Array:
        return jax.device_put(rng.integers(2, size=shape, dtype=bool))

    queries = Query(random_windows(), coin_flips(most_queries, channels), random_windows(), coin_flips(most_queries))
    start = _stripes(grid, rng) if norm == "linf" else _tiles(grid, rng)
    return jax.device_put(Plan(grid, start, length, queries))


def _stripes(grid: Grid, rng: np.random.Generator) -> Array:
    """A random sign for each column and channel."""
    signs = rng.choice(SIGNS, grid.image_shape()[1:])
    return jnp.asarray(signs[grid.column, grid.channel])


def _tiles(grid: Grid, rng: np.random.Generator) -> Array:
    """Tiles of two bumps, with a random sign for each tile and channel. Their length is 1 in all."""
    height, width, channels = grid.image_shape()
    tile_height = math.ceil(height / START_TILES)
    tile_width = math.ceil(width / START_TILES)
    tile_row = grid.row // tile_height
    tile_column = grid.column // tile_width
    signs = rng.choice(SIGNS, (START_TILES, START_TILES, channels))[tile_row, tile_column, grid.channel]
    bumps = jax.jit(_two_bumps)(grid.row % tile_height, grid.column % tile_width, tile_height, tile_width)
    tiles = signs * np.asarray(bumps, np.float64)
    return jnp.asarray(ROUNDING_MARGIN * tiles / np.linalg.norm(tiles))


def _two_bumps(along: Array, across: Array, length: Array, breadth: Array) -> Array:
    """At these places in a window: a bump in the first half of its length, and a dip in the second.

    A bump falls as 1 / (ring + BUMP_WIDTH) with each ring around its centre.
    """
    half = length // 2
    in_first_half = along < half
    centre = jnp.where(in_first_half, half // 2, half + (length - half) // 2)
    ring = jnp.maximum(jnp.abs(along - centre), jnp.abs(across - breadth // 2))
    rings = jnp.maximum(half, breadth) // 2 + 1
    bump = 1 / (ring + BUMP_WIDTH) - 1 / (rings + BUMP_WIDTH)
    return jnp.where(in_first_half, bump, -bump)


Proposal = Callable[[Examples, Query], Examples]


def _linf_proposal(batch: Batch, grid: Grid) -> Proposal:
    """Move the window to a corner of the ball."""
    low = displace(batch.x, -batch.eps, batch.box)
    high = displace(batch.x, batch.eps, batch.box)

    def propose(point: Examples, query: Query) -> Examples:
        inside = query.window.covers(grid)
        positive = query.positive[grid.channel]
        drawn = jnp.where(inside, jnp.where(positive, high, low), point)
        opposite = jnp.where(inside, jnp.where(positive, low, high), point)
        changes_nothing = (drawn == point).reshape(len(point), -1).all(1)
        return select(changes_nothing, opposite, drawn)

    return propose


def _l2_proposal(batch: Batch, grid: Grid) -> Proposal:
    """Empty the donor, add two bumps to the window, and scale the window to the length that both had.

    Unlike in the paper, the channels share that length, and the whole change grows by what the bounds have cut off.
    """

    def unit(x: Array) -> Array:
        return x * jax.lax.rsqrt(sum_features(x**2) + 1e-30)

    def propose(point: Examples, query: Query) -> Examples:
        window = query.window
        inside = window.covers(grid)
        down = grid.row - window.top
        right = grid.column - window.left
        upright = _two_bumps(down, right, window.height, window.width)
        sideways = _two_bumps(right, down, window.width, window.height)
        signs = jnp.where(query.positive[grid.channel], 1, -1)
        bumps = jnp.where(inside, signs * jnp.where(query.upright, upright, sideways), 0)

        delta = (widen(point) - batch.x) / batch.eps  # In radii.
        rest = jnp.where(inside | query.donor.covers(grid), 0, delta)
        available = jnp.sqrt(sum_features((delta - rest) ** 2) + 1e-6)  # Never 0, so that a change can start afresh.
        # The bumps weigh a little more, so that they turn a window of one feature round and do not cancel it.
        direction = unit(1.001 * unit(bumps) + unit(jnp.where(inside, delta, 0)))
        return displace(batch.x, ROUNDING_MARGIN * batch.eps * unit(rest + available * direction), batch.box)

    return propose


@functools.partial(jax.jit, static_argnames="norm")
def square(classifier: Classifier, batch: Batch, plan: Plan, keys: Key[Array, " draws"], *, norm: Norm) -> Examples:
    """The points of highest margin. Every query has the same draws of noise, so that luck decides no comparison."""
    first_change = jnp.broadcast_to(batch.eps * plan.start.astype(batch.eps.dtype), batch.x.shape)
    start = displace(batch.x, first_change, batch.box)
    propose = (_linf_proposal if norm == "linf" else _l2_proposal)(batch, plan.grid)

    def advance(state: tuple[Array, Examples, Worst]) -> tuple[Array, Examples, Worst]:
        number, candidate, worst = state
        score = score_logits(draw_logits(classifier, candidate, keys), batch.labels)
        worst = worst.visit(candidate, score)
        query = jax.tree.map(lambda choices: choices[number], plan.queries)
        return number + 1, propose(worst.point, query), worst

    def goes_on(state: tuple[Array, Examples, Worst]) -> Array:
        number, _, worst = state
        return (number < plan.length) & ~worst.done.all()

    _, _, worst = jax.lax.while_loop(goes_on, advance, (jnp.int32(0), start, Worst.before_any_visit(batch)))
    return worst.point
