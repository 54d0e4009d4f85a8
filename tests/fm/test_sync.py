import dataclasses
import math

import chex
import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from flax import nnx
from jax.sharding import AxisType

from sneppx_jax import fm
from sneppx_jax.fm import Controller, FMConfig, MemoryBank, Node

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
CONFIG = FMConfig(dim=8, capacity=64, clip=2.0, epsilon=20.0, rounds=3, sync_every=2)
ANCHORS = np.float32(5 * np.eye(8)[:4])
EMPTY = Controller.create(CONFIG, ANCHORS)
query = jax.jit(Controller.query)


def holding(keys, values, filled=True, controller=EMPTY):
    age = np.broadcast_to(np.int32(filled), keys.shape[:2])
    return dataclasses.replace(controller, banks=MemoryBank(np.float32(keys), np.float32(values), 0 * age, age))


def clusters():
    """Node n holds keys around anchor n, and values around the n-th unit vector."""
    keys = ANCHORS[:, None] + 0.5 * RNG.normal(size=(4, 64, 8))
    return keys, np.eye(8)[:4, None] + 0.1 * RNG.normal(size=(4, 64, 8))


def true_delta(epsilon, sigma):
    """The hockey-stick divergence between N(1, sigma) and N(0, sigma), by quadrature."""
    start, shifted = epsilon * sigma**2 + 0.5, scipy.stats.norm(1, sigma)

    def excess(x):
        return shifted.pdf(x) * -math.expm1((start - x) / sigma**2)

    return scipy.integrate.quad(excess, start, start + 1 + 12 * sigma, epsabs=0)[0]


@pytest.mark.parametrize(
    ("epsilon", "delta", "rounds"), [(1, 1e-5, 1), (0.001, 1e-12, 1), (8, 0.3, 100), (900, 1e-30, 7)]
)
def test_the_multiplier_lies_on_the_exact_curve(epsilon, delta, rounds):
    sigma = fm.noise_multiplier(epsilon, delta, rounds) / math.sqrt(rounds)
    assert true_delta(epsilon, sigma) == pytest.approx(delta, rel=1e-6, abs=0)


@pytest.mark.parametrize("key", [KEY, None])
def test_the_mean_of_four_contributions_has_a_quarter_of_the_noise(key):
    mean = fm.gaussian_mechanism(np.zeros(40000, np.float32), 1.0, 1.0, key) / 4
    assert (
        scipy.stats.kstest(mean, scipy.stats.norm(0, 0.25).cdf).statistic < 0.018
    )  # Fails by chance once in 10 ** 11 runs.


def test_a_sweep_over_multipliers_never_shares_noise_that_would_cancel():
    sweep = jax.vmap(lambda multiplier: fm.gaussian_mechanism(np.zeros(4000, np.float32), 1.0, multiplier))
    assert abs(np.corrcoef(jax.jit(sweep)(np.float32([1, 2])))[0, 1]) < 0.12


def test_the_noise_in_a_sync_matches_the_multiplier():
    config = FMConfig(dim=1, value_dim=4000, capacity=512, clip=3.0, epsilon=30.0, rounds=4)
    zeros = np.zeros((4, 512, 4000), np.float32)
    controller = holding(zeros[..., :1], zeros, controller=Controller.create(config, zeros[0, :1, :1]))
    noise = 2048 * fm.sync_all_reduce(controller, key=KEY).shared.values[0]
    assert noise.std() == pytest.approx(fm.noise_multiplier(30, 1e-5, 4) * fm.sensitivity(config), rel=0.03)


def test_one_entry_moves_the_sums_by_at_most_the_clip():
    sums = jax.jit(lambda c: fm.anchor_sums(c.banks, c.anchors, CONFIG))
    (keys, values), without, moves = clusters(), np.arange(256).reshape(4, 64) != 70, []
    for scale in (0.1, 1, 300, 1e30, np.inf, np.nan):
        keys[1, 6], values[1, 6] = RNG.normal(size=8), scale * RNG.normal(size=8)
        change = np.asarray(sums(holding(keys, values)) - sums(holding(keys, values, without)))
        moves.append([np.linalg.norm(change[:, :-1]), np.linalg.norm(change)])
    assert np.max(moves, 0) == pytest.approx([2, fm.sensitivity(CONFIG)], abs=1e-4)


def test_a_sync_is_private_by_default_and_shares_only_means_under_anchors():
    before = holding(*clusters())
    after = fm.sync_all_reduce(before, key=KEY)
    np.testing.assert_array_equal(after.shared.keys[after.shared.filled], ANCHORS)
    np.testing.assert_allclose(query(after, 0, ANCHORS).value[1:], np.eye(8)[1:4], atol=0.1)
    assert query(before, 0, ANCHORS).hit.tolist() == [True, False, False, False]
    chex.assert_trees_all_equal(after.banks, before.banks)


def test_the_default_anchors_share_what_other_nodes_can_find_and_nothing_from_empty_nodes():
    empty, keys = Controller.create(dataclasses.replace(CONFIG, dim=64)), np.float32(RNG.choice([-1, 1], (4, 1, 64)))
    before = holding(keys.repeat(64, 1), keys.repeat(64, 1) / 8, np.arange(4)[:, None] == 1, empty)
    assert query(fm.sync_all_reduce(before, key=KEY), 0, keys[1]).value[0] @ keys[1, 0] / 8 > 0.9
    assert not fm.sync_all_reduce(empty, key=KEY).shared.filled.any()


def test_the_budget_composes_and_then_stops_the_sync():
    states = [holding(*clusters())]
    for _ in range(4):
        states.append(fm.sync_all_reduce(states[-1], key=KEY))
    spent, sigma = [state.budget.epsilon_spent() for state in states], fm.noise_multiplier(20, 1e-5, 3)
    assert spent[0] == 0
    assert [true_delta(spent[n], sigma / n**0.5) for n in (1, 2)] == pytest.approx([1e-5, 1e-5], rel=1e-2)
    assert 19.99 < spent[3] <= 20
    assert [int(state.budget.rounds_left) for state in states] == [3, 2, 1, 0, 0]
    assert (states[1].shared.values[:4] != states[2].shared.values[:4]).all()  # The same key gave new noise.
    chex.assert_trees_all_equal(states[3], states[4])

    dearer = fm.sync_all_reduce(states[0], privacy_epsilon=15.0, key=KEY)
    assert 14.99 < dearer.budget.epsilon_spent() <= 15
    chex.assert_trees_all_equal(fm.sync_all_reduce(dearer, privacy_epsilon=15.0, key=KEY), dearer)


def test_without_a_key_no_two_syncs_share_noise():
    def twice(controller):
        def step(controller, _):
            controller = fm.tick(controller)
            return controller, controller.shared.values[0, 0]

        return jax.lax.scan(step, controller, length=4)[1]

    trials, run = jax.tree.map(lambda x: np.stack([x, x]), holding(*clusters())), jax.jit(jax.vmap(twice))
    values = np.concatenate([run(trials), run(trials)])
    assert not values[:, 0].any()
    np.testing.assert_array_equal(values[:, 1], values[:, 2])
    assert len(np.unique(values[:, [1, 3]])) >= 7  # Two of them may round alike.


def test_a_plain_sync_merges_by_key_and_never_by_slot():
    keys, values, filled = np.zeros((4, 64, 8)), np.zeros((4, 64, 8)), np.zeros((4, 64), bool)
    for node, slot, anchor, value in ((0, 0, 0, 1), (1, 0, 1, 20), (1, 9, 0, 2), (2, 5, 0, 6)):
        keys[node, slot], values[node, slot], filled[node, slot] = ANCHORS[anchor], value, True
    after = fm.sync_all_reduce(EMPTY, holding(keys, values, filled).nodes, private=False)
    assert query(after, 3, ANCHORS).value[:, 0].tolist() == pytest.approx([3, 20, 0, 0])
    assert query(after, 0, ANCHORS).value[:, 0].tolist() == [1, 20, 0, 0]
    assert (after.shared.filled.sum(), after.budget.epsilon_spent()) == (2, math.inf)


def test_when_entries_do_not_fit_every_node_gives_its_most_used():
    numbers = np.arange(256.0).reshape(4, 64, 1).repeat(8, 2)
    controller = holding(numbers, numbers)
    hits = np.int32([[10**9] * 48 + [10**9 + 999] * 16] + [[1] * 16 + [0] * 48] * 3)
    shared = fm.sync_all_reduce(
        dataclasses.replace(controller, banks=controller.banks._replace(hits=hits)), private=False
    ).shared
    assert sorted(shared.values[:, 0].tolist()) == [*range(48, 80), *range(128, 144), *range(192, 208)]


@pytest.mark.parametrize("private", [True, False])
def test_a_broken_node_changes_nothing_for_the_others(private):
    keys, values = clusters()
    silent = fm.sync_all_reduce(holding(keys, values, np.arange(4)[:, None] < 3), private=private, key=KEY)
    for bad_key, bad_value in ((keys[0], np.nan), (keys[0], 1e6), (keys[1], -np.inf), (np.nan, 1), (3e38, 1)):
        keys[3], values[3] = bad_key, bad_value
        chex.assert_trees_all_equal(
            fm.sync_all_reduce(holding(keys, values), private=private, key=KEY).shared, silent.shared
        )


@pytest.mark.parametrize(("private", "mode"), [(True, AxisType.Explicit), (False, AxisType.Auto)])
def test_the_collective_equals_the_sync_on_one_device(private, mode):
    controller, mesh = holding(*clusters()), jax.make_mesh((2,), ("nodes",), (mode,))
    together = fm.sync_nccl(controller, "nodes", mesh=mesh, private=private, key=KEY)
    assert together.banks.keys.addressable_shards[0].data.shape == (2, 64, 8)
    alone = fm.sync_all_reduce(controller, private=private, key=KEY)
    chex.assert_trees_all_close(jax.device_get(together), jax.device_get(alone), atol=1e-6)


def test_the_collective_gives_every_device_the_same_secret_noise_and_gathers_no_entries():
    controller, mesh = holding(*clusters()), jax.make_mesh((2,), ("nodes",), (AxisType.Auto,))
    specs = fm.partition_specs(controller, "nodes")
    sync = jax.jit(jax.shard_map(lambda c: fm.sync_nccl(c, "nodes"), mesh=mesh, in_specs=(specs,), out_specs=specs))
    first, second = (shard.data for shard in sync(controller).shared.values.addressable_shards)
    np.testing.assert_array_equal(first, second)
    assert (np.asarray(sync(controller).shared.values) != np.asarray(first)).any()
    assert "all_gather" not in sync.lower(controller).as_text()


def test_forward_blends_hits_and_passes_gradients():
    controller = holding(np.zeros((4, 64, 8)), np.full((4, 64, 8), 10))
    x = np.float32([[0.5] * 8, [3] * 8])
    y, slope = jax.jit(lambda x: jax.jvp(lambda x: controller.forward(1, x), (x,), (x * 0 + 1,)))(x)
    np.testing.assert_allclose([y[:, 0], slope[:, 0]], [[0.9 * 0.5 + 1, 3], [0.9, 1]], rtol=1e-6)
    assert not query(controller, 4, 0 * ANCHORS).hit.any()


def test_the_layer_remembers_what_followed_within_a_document():
    layer, x = fm.FM(CONFIG, rngs=nnx.Rngs(0)), np.float32(np.eye(8)[None, :6])

    @jax.jit
    def run(x):
        _, reads = layer(x, EMPTY, 2)
        after = layer.remember(EMPTY, reads, 2, mask=np.arange(6)[None] < 5, segment_ids=np.array([[0, 0, 0, 1, 1, 1]]))
        return layer(x, after, 2)[1].match, after.banks.filled.sum(1)

    match, sizes = run(x)
    assert np.where(match.hit, match.value.argmax(-1), -1).tolist() == [[1, 2, -1, 4, -1, -1]]
    assert sizes.tolist() == [0, 0, 3, 0]


def nodes(*sizes, ids=range(4)):
    return [Node.create(number, *(sizes if number == 1 else (64, 8))) for number in ids]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fm.noise_multiplier(0, 1e-5), ValueError, "epsilon"),
        (lambda: fm.noise_multiplier(math.inf, 1e-5), ValueError, "epsilon"),
        (lambda: fm.noise_multiplier(1, 0), ValueError, "delta"),
        (lambda: fm.noise_multiplier(1, 1e-5, 0), ValueError, "rounds"),
        (lambda: fm.gaussian_mechanism(ANCHORS, 1.0, 0.0), ValueError, "multiplier"),
        (lambda: fm.gaussian_mechanism(ANCHORS, -1.0, 1.0), ValueError, "sensitivity"),
        (lambda: FMConfig(delta=1), ValueError, "delta"),
        (lambda: FMConfig(epsilon=-1), ValueError, "epsilon"),
        (lambda: FMConfig(private=None), TypeError, "private"),
        (lambda: FMConfig(blend=1.5), ValueError, "blend"),
        (lambda: fm.sync_all_reduce(EMPTY, private=0), TypeError, "private"),
        (lambda: fm.sync_all_reduce(EMPTY, privacy_epsilon=0), ValueError, "privacy_epsilon"),
        (lambda: fm.sync_all_reduce(EMPTY, privacy_epsilon=21), ValueError, "privacy_epsilon"),
        (lambda: fm.sync_all_reduce(EMPTY, privacy_epsilon=1, private=False), ValueError, "private is False"),
        (lambda: fm.sync_all_reduce(EMPTY, nodes(64, 7)), ValueError, "node 1 has"),
        (lambda: fm.sync_all_reduce(EMPTY, nodes(32, 8)), ValueError, "node 1 has"),
        (lambda: fm.sync_all_reduce(EMPTY, nodes(64, 8, ids=[0, 1, 1, 3])), ValueError, "ids 0 to 3"),
        (lambda: fm.sync_all_reduce(holding(*np.zeros((2, 3, 64, 8)))), ValueError, "num_nodes=4"),
        (lambda: fm.sync_nccl(EMPTY, "x", mesh=jax.make_mesh((2,), ("y",), (AxisType.Auto,))), ValueError, "axis_name"),
        (lambda: EMPTY.query(4, ANCHORS), ValueError, "node_id"),
        (lambda: Controller.create(CONFIG, ANCHORS * np.nan), ValueError, "anchors"),
    ],
)
def test_mistakes_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
