import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist

from sneppx_jax import fm
from sneppx_jax.fm import MemoryBank
from sneppx_kernels.nearest import xla
from sneppx_kernels.nearest.rules import nearest
from tests.kernels.test_bounds import EXTREMES, fenced

RNG = np.random.default_rng(0)
write, query, record = jax.jit(MemoryBank.write), jax.jit(MemoryBank.query), jax.jit(MemoryBank.record)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize(("rows", "slots", "dim"), [(131, 203, 19), (1, 5, 1), (0, 5, 3)])
def test_the_kernel_finds_the_nearest_allowed_key(rows, slots, dim, backend, monkeypatch):
    monkeypatch.setattr(xla, "MAX_SCORES", 10000)
    queries, keys, present = normal(rows, dim), normal(slots, dim), RNG.random(slots) < 0.8
    first = np.where(RNG.random(rows) < 0.2, RNG.choice(EXTREMES, rows), RNG.integers(slots, size=rows)).astype("i4")
    keys[2], keys[4], present[48:144], queries[7:8] = np.nan, keys[3], False, np.nan
    distances = np.nan_to_num(cdist(queries, keys), nan=np.inf)
    distances[~present[None] | (np.arange(slots) < first[:, None])] = np.inf
    operands = [fenced(x) if x.size else x for x in (queries, keys, present, first)]
    found = jax.jit(functools.partial(nearest, backend=backend))(*operands)
    np.testing.assert_array_equal(found, np.where(np.isinf(distances).all(1), -1, distances.argmin(1)))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_large_keys_that_lie_close_together_are_told_apart(backend):
    search, present = jax.jit(functools.partial(nearest, backend=backend)), np.arange(200) != 7
    for offset in (9, 1e4):
        keys = np.float32(offset + np.arange(200)[:, None] / 30 * np.ones(5))
        np.testing.assert_array_equal(search(keys, keys, present) == np.arange(200), present)


def test_queries_follow_the_definition_under_vmap():
    keys, values, queries = normal(2, 30, 8), normal(2, 30, 3), 1.3 * normal(5, 10, 8)
    matches = jax.jit(jax.vmap(lambda k, v: MemoryBank.create(40, 8, 3).write(k, v).query(queries)))(keys, values)
    similarity = 1 / (1 + cdist(queries.reshape(-1, 8), keys[1], "sqeuclidean").reshape(5, 10, 30) / 8)
    hit = similarity.max(-1) >= 0.5
    assert 0.2 < hit.mean() < 0.8
    np.testing.assert_array_equal(matches.hit[1], hit)
    np.testing.assert_allclose(matches.similarity[1], similarity.max(-1), rtol=1e-6)
    np.testing.assert_array_equal(matches.value[1], values[1][similarity.argmax(-1)] * hit[..., None])


def stored(bank):
    return sorted(np.asarray(bank.values)[np.asarray(bank.age) > 0, 0].tolist())


def put(bank, keys, values):
    """Six rows at a time, so that everything compiles once."""
    keys, values = (np.float32([*x, *[np.nan] * (6 - len(x))])[:, None] for x in (keys, values))
    return write(bank, keys, values)


def test_a_write_replaces_then_fills_then_evicts_the_fewest_hits_per_age():
    empty = MemoryBank.create(4, 1)
    assert query(empty, np.zeros((4, 1), np.float32)).similarity.tolist() == [0] * 4
    bank = put(put(empty, [0, 10], [1, 2]), [0.22, 10.24, 20], [3, 4, 5])  # The similarities are 0.954 and 0.946.
    assert stored(bank) == [2, 3, 4, 5]
    assert stored(put(bank, [30], [6])) == [2, 4, 5, 6]  # Without hits the oldest goes.
    bank = record(bank, query(bank, np.float32([[0], [10], [10.3], [20]])))
    bank = record(bank, query(bank, np.float32([[0], [0], [99], [99]])))
    assert stored(put(bank, [30], [6])) == [3, 4, 5, 6]  # One hit in two writes is the fewest.
    assert stored(put(bank, [30, 10], [6, 7])) == [3, 5, 6, 7]  # What this batch replaces is safe from it.


def test_later_rows_win_and_bad_rows_are_skipped():
    empty = MemoryBank.create(4, 1)
    assert stored(put(empty, [0, 5, 0.1, 5, np.inf, 1e30], [1, 2, 3, np.nan, 5, 6])) == [2, 3, 6]
    assert stored(put(empty, range(6), range(6))) == [2, 3, 4, 5]
    assert stored(put(put(empty, [0], [1]), [-0.2, 0.2], [2, 3])) == [2, 3]


def test_a_batch_equals_its_rows_in_turn_and_has_no_loop():
    keys = 3 * normal(12, 8)[RNG.integers(12, size=40)] + 0.02 * normal(40, 8)
    values, bank = np.arange(40, dtype=np.float32)[:, None], MemoryBank.create(16, 8, 1)
    in_turn, _ = jax.lax.scan(lambda bank, row: (bank.write(*row), None), bank, (keys, values))
    assert stored(write(bank, keys, values)) == stored(in_turn)
    assert "while" not in write.lower(bank, keys, values).as_text()


@pytest.mark.parametrize("ratio", [0.07, 1e-7, 1])
@pytest.mark.parametrize("hundreds", [1, 50])
def test_compression_keeps_exactly_the_largest(ratio, hundreds):
    grad = np.round(3 * normal(10, 10 * hundreds)) + 0.5
    grad[9, 9] = -np.nan
    expected = np.zeros(grad.size, np.float32)
    kept = np.argsort(-np.nan_to_num(abs(grad), nan=99).ravel(), kind="stable")[
        : math.ceil(round(ratio * grad.size, 6))
    ]
    expected[kept] = grad.ravel()[kept]
    np.testing.assert_array_equal(jax.jit(fm.compress_gradients, static_argnums=1)(grad, ratio).ravel(), expected)


def test_error_feedback_loses_nothing_and_recovers_from_nan():
    optimizer, grads = optax.chain(fm.FMConfig().compressor(), optax.sgd(1.0)), normal(50, 20)

    @jax.jit
    def run(grads):
        return jax.lax.scan(lambda state, g: optimizer.update(g, state)[::-1], optimizer.init(grads[0]), grads)

    state, updates = run(grads)
    assert (np.count_nonzero(updates, axis=1) == 2).all()
    np.testing.assert_allclose(state[0].residual - updates.sum(0), grads.sum(0), atol=1e-4)
    grads[3, 0] = np.nan
    assert np.isnan(run(grads)[1]).any(1).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MemoryBank.create(0, 2), ValueError, "capacity"),
        (lambda: MemoryBank.create(2**30, 2), ValueError, "capacity"),
        (lambda: MemoryBank.create(4, 1).query(normal(3, 2)), ValueError, "keys must have shape"),
        (lambda: MemoryBank.create(4, 1).write(normal(3, 1), normal(2, 1)), ValueError, "a row for each"),
        (lambda: MemoryBank.create(4, 1).write(normal(3, 1), normal(3, 1), normal(3)), TypeError, "mask"),
        (lambda: fm.compress_gradients(normal(3), 0), ValueError, r"compression_ratio must be in \(0, 1\]"),
        (lambda: fm.compress_gradients(jnp.arange(3), 0.5), TypeError, "grad"),
        (lambda: fm.top_k_compression(1.01), ValueError, "compression_ratio"),
        (lambda: fm.FMConfig(compression_ratio=float("nan")), ValueError, "compression_ratio"),
    ],
)
def test_mistakes_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
