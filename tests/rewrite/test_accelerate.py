"""`accelerate` keeps a function's meaning through control flow, custom derivatives, state, sharding and caching."""

import dataclasses
import functools

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify

import sneppx_jax as sx
from sneppx_jax.rewrite.planning import Speedup
from tests.rewrite.comparing import assert_close, check, normal, reasons, replaced, with_gradients

X = normal(2, 12, 2, 8)
MESH = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))


def causal():
    return jnp.tril(jnp.ones((1, 1, 12, 12), bool))


def attend(x, mask=None):
    return jax.nn.dot_product_attention(x, jnp.sin(x), jnp.cos(x), mask=causal() if mask is None else mask)


def kernels(function, *args):
    return {choice.kernel for choice in sx.ops.which_backend(function, *args)}


CONSTRUCTS = {
    "jit": lambda x: jax.jit(attend)(x, causal()),
    "remat": lambda x: jax.checkpoint(attend)(x, causal()),
    "scan": lambda x: (lambda mask: lax.scan(lambda x, _: (attend(x, mask), None), x, length=2)[0])(causal()),
    "cond": lambda x: lax.cond(x.sum() != 0, attend, lambda x, mask: x, x, causal()),
    "vmap": lambda x: jax.vmap(attend)(x[:, None]),
    "shard_map": jax.shard_map(attend, mesh=MESH, in_specs=jax.P("devices"), out_specs=jax.P("devices")),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_constructs(name):
    check(CONSTRUCTS[name], X, expected=["attention causal"], gradient_inside=name in ("jit", "remat", "vmap"))


def test_the_inputs_of_a_recurrent_layer_are_multiplied_before_its_loop():
    def function(xs, w, u):
        return lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u),) * 2, jnp.zeros((9, 180)), xs, reverse=True)

    args = normal(3, 9, 170), normal(170, 180) / 13, normal(180, 180) / 13
    check(function, *args, expected=["dense"])
    assert "f32[27,180]" in str(jax.make_jaxpr(sx.accelerate(function))(*args))


def test_a_while_loop():
    def function(x):
        return lax.while_loop(lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, attend(carry[1])), (0, x))

    assert replaced(function, X) == ["attention causal"]
    assert_close(jax.jit(sx.accelerate(function))(X), function(X))


def test_a_loops_condition_runs_once_for_each_step():
    seen = []

    def is_running(carry):
        jax.debug.callback(lambda step: seen.append(int(step)), carry[0], ordered=True)
        return carry[0] < 2

    jax.jit(sx.accelerate(lambda x: lax.while_loop(is_running, lambda c: (c[0] + 1, attend(c[1])), (0, x))))(X)
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_a_mask_that_a_loop_changes_is_not_taken_for_its_first_value():
    def function(x):
        return lax.scan(lambda mask, _: (~mask, attend(x, mask)), causal(), length=2)[1]

    assert replaced(function, X) == ["attention mask"]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    """Random chains of layers, each inside a random construct, whose intermediates are used again."""
    rng = np.random.default_rng(seed)
    w = normal(48, 48) / 7
    layers = [
        lambda x: jnp.tanh(x @ w),
        lambda x: jax.nn.standardize(x),
        lambda x: 9 * jax.nn.softmax(x),
        lambda x: jax.nn.softmax(x @ x.mT / 48) @ jnp.sin(x),
        lambda x: jnp.where(jax.random.bernoulli(jax.random.key(seed), 0.9, x.shape), x, 0),
    ]
    constructs = [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
        lambda f: lambda x: lax.cond(x.sum() != 0, f, jnp.negative, x),
    ]
    steps = [(rng.choice(constructs)(layer), rng.integers(i + 1)) for i, layer in enumerate(rng.permutation(layers))]

    def function(x):
        values = [x]
        for layer, earlier in steps:
            values.append(layer(values[-1]) + values[earlier] / 2)
        return values[-1], values[2]

    x = normal(3, 40, 48)
    check(function, x, expected=["attention", "dense", "softmax", "norm layer"], tolerance=1e-4, gradient_inside=False)
    both = with_gradients(function)
    assert_close(jax.jit(sx.accelerate(both))(x), jax.jit(both)(x), 1e-4)


def with_custom_jvp(factor):
    function = jax.custom_jvp(lambda x: jnp.tanh(x @ x))
    function.defjvps(lambda tangent, result, x: factor * tangent @ jnp.sin(x))
    return function


def with_custom_vjp(factor):
    function = jax.custom_vjp(lambda x: jnp.tanh(x @ x))
    function.defvjp(lambda x: (jnp.tanh(x @ x), x), lambda x, cotangent: (factor * cotangent @ jnp.sin(x),))
    return function


@pytest.mark.parametrize("make", [with_custom_jvp, with_custom_vjp])
def test_a_custom_rule_is_kept_and_is_accelerated_too(make):
    x = normal(70, 70) / 8
    function = make(3.0)
    check(function, x, expected=["dense"], gradient_inside=False)
    assert "dot_general" not in str(jax.make_jaxpr(with_gradients(sx.accelerate(function)))(x))

    def second(function):
        return jax.jit(jax.grad(lambda x: jax.grad(lambda x: (function(x) ** 2).sum())(x).var()))(x)

    assert_close(second(sx.accelerate(function)), second(function))


def test_functions_that_differ_only_in_their_rules_share_no_compiled_code():
    x = normal(70, 70) / 8
    first, second = (jax.grad(lambda x, f=f: sx.accelerate(with_custom_vjp(f))(x).sum())(x) for f in (1.0, -2.0))
    assert_close(second, -2 * first)


def test_a_backward_pass_from_a_custom_rule_is_not_taken_for_attention():
    softmax = jax.custom_jvp(jax.nn.softmax)
    softmax.defjvp(lambda x, dx: (jax.nn.softmax(*x), jax.nn.softmax(*x) * dx[0]))
    gradient = with_gradients(lambda q, k, v: softmax(q @ k.T) @ v)
    args = [normal(12, 8, seed=seed) for seed in range(3)]
    assert replaced(gradient, *args) == []


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 48, decode=False, dropout_rate=0.1, deterministic=False, rngs=rngs)
        self.norm = nnx.BatchNorm(48, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, **options):
        return self.dropout(self.norm(self.attention(x, **options)))


def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.sin(model(x)).mean())(model)
    optimizer.update(model, gradients)
    return loss


def numbers(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]


@functools.cache
def trained(step):
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, normal(3, 40, 48, seed=seed)) for seed in range(2)]
    return losses, numbers(model, optimizer)


JITTED_STEP = nnx.jit(train_step)


@pytest.mark.parametrize(
    "step", [sx.accelerate(train_step), sx.accelerate(JITTED_STEP), nnx.jit(sx.accelerate(train_step))]
)
def test_a_training_step_updates_weights_statistics_and_random_streams(step):
    assert_close(trained(step), trained(JITTED_STEP), 1e-4)


def test_a_report_sees_the_backward_pass_and_changes_nothing():
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = numbers(model, optimizer)
    report = sx.accelerate(JITTED_STEP).report(model, optimizer, normal(3, 40, 48))
    assert {x.kind for x in report.replaced} == {"attention", "norm", "dense"}
    assert "1 x attention float32[3, 2, 24, 40], 40 x 40, dropout" in str(report)
    assert_close(numbers(model, optimizer), before, 0)


def test_nothing_quadratic_is_left_of_a_backward_pass():
    graphdef, state = nnx.split(nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0)))
    gradient = jax.grad(lambda state, x: nnx.merge(graphdef, state)(x).var())
    args = state, normal(1, 100, 64)
    assert "100,100" in str(jax.make_jaxpr(gradient)(*args))
    assert "dot_general" not in str(jax.make_jaxpr(sx.accelerate(gradient))(*args))


def test_a_module_is_followed_as_it_changes():
    model = Model()
    fast = sx.accelerate(model)
    x = normal(3, 40, 48)
    model.eval()
    fast(x)
    model.norm.bias[...] += 1
    assert_close(fast(x), nnx.jit(Model.__call__)(model, x), 1e-4)


def test_an_equinox_module_stays_a_pytree_and_other_results_pass_through():
    model = eqx.nn.Linear(600, 600, key=jax.random.key(0))
    gradient = eqx.filter_grad(lambda model: model(normal(600)).var())
    assert_close(eqx.filter_jit(gradient)(sx.accelerate(model)).fn, gradient(model))
    assert sx.accelerate(lambda x, name: (attend(x), name, 3, jax.nn.relu))(X, name="a")[1:] == ("a", 3, jax.nn.relu)


def test_a_decorated_method_keeps_its_signature():
    class Layer:
        @sx.accelerate
        def apply(self, x, twice=False):
            """Attend."""
            return attend(x) * (2 if twice else 1)

    assert Layer.apply.__doc__ == "Attend."
    assert_close(jax.jit(Layer().apply, static_argnames="twice")(X, True), 2 * attend(X))


def test_calls_outside_jit_compile_once_and_read_nothing_stale(monkeypatch):
    plans = []
    monkeypatch.setattr("sneppx_jax.rewrite.compiling.Speedup", lambda program: plans.append(0) or Speedup(program))
    fast = sx.accelerate(lambda x, step: step * attend(x, mask))
    for step, mask in enumerate([np.tri(12, dtype=bool), np.eye(12, dtype=bool)] * 2):
        assert_close(fast(X, step), step * attend(X, mask))
    assert len(plans) == 2  # The step is compiled in, until it changes.


def with_python_branch(x):
    return attend(x) if x.sum() != 0 else x


def test_what_tracing_would_break_runs_unchanged_with_a_warning():
    with pytest.warns(UserWarning, match="cannot be traced"):
        assert_close(sx.accelerate(with_python_branch)(X), attend(X))
    log = []
    with pytest.warns(UserWarning, match="changes a list"):
        sx.accelerate(lambda log, x: log.append(x + 1))(log, 1)
    assert log == [2]
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="attribute of an NNX object"):
        sx.accelerate(lambda model: model.sow(nnx.Intermediate, "seen", X))(model)
    assert model.seen[0] is X
    with pytest.warns(UserWarning, match="closes over"):
        sx.accelerate(lambda x: model(x))(X)
    assert model.rngs.count[...] == 1


def test_dicts_keep_their_order():
    def function(layers):
        return {"names": list(layers), "last": [*layers.values()][-1] + 1}

    result = sx.accelerate(function)({"in": X, 2: X, "head": 2 * X})
    assert list(result) == ["names", "last"]
    assert result["names"] == ["in", 2, "head"]
    assert_close(result["last"], 2 * X + 1)


def test_a_constant_result_is_an_array():
    def function():
        count, table = sx.accelerate(lambda: (jnp.asarray(2), jnp.array([1.0, 2.0])))()
        assert count.weak_type
        return table.at[0].set(count.astype(float))

    assert jax.jit(function)().tolist() == [2, 2]


@dataclasses.dataclass
class Plain:
    weights: dict

    def step(self):
        self.weights["w"] += 1


def test_no_tracer_is_left_in_an_object_that_is_not_a_pytree():
    model = Plain({"w": X})
    assert "not a pytree" in str(sx.accelerate(model.step).report())
    assert model.weights["w"] is X
    for step in (model.step, lambda: model.step()):
        with pytest.warns(UserWarning, match="not a pytree"):
            sx.accelerate(step)()
    with pytest.warns(UserWarning, match="cannot be traced"):
        sx.accelerate(lambda: model.step() or float(X.sum()))()
    assert_close(model.weights["w"], X + 3)
    with pytest.warns(UserWarning, match="not a pytree"):
        assert_close(sx.accelerate(lambda x: Plain({"w": -x}))(X).weights["w"], -X)


def test_a_decorated_linen_method_creates_its_weights():
    class Layer(flax.linen.Module):
        @sx.accelerate
        @flax.linen.compact
        def __call__(self, x):
            return x * self.param("gain", lambda key: jnp.full((), 2.0) + 1)

    with pytest.warns(UserWarning, match="not a pytree"):
        variables = Layer().init(jax.random.key(0), X)
    assert_close(Layer().apply(variables, X), 3 * X)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [sx.accelerate, sx.photonic.offload])
def test_an_equinox_state_is_passed_on(transform):
    index = eqx.nn.StateIndex(X)
    state = transform(lambda state: state.set(index, -state.get(index)))(eqx.nn.State(index))
    assert_close(state.get(index), -X)


def test_what_jit_would_break_runs_unchanged_outside_it():
    first, second = jax.devices()
    with pytest.warns(UserWarning, match="device_put"):
        assert sx.accelerate(lambda x: jax.device_put(-x, second))(X).devices() == {second}
    with pytest.warns(UserWarning, match="different devices"):
        sx.accelerate(lambda x, y: (-x, -y))(jax.device_put(X, first), jax.device_put(X, second))
    with pytest.warns(UserWarning, match="checkify"):
        sx.accelerate(lambda x: checkify.check(x.sum() != 0, "empty"))(X)


def test_strict_promotion_leaves_half_precision_alone():
    def function(x):
        return jax.nn.softmax(x @ x.mT) @ x

    with jax.numpy_dtype_promotion("strict"):
        assert replaced(function, X) == ["attention"]
        assert jax.eval_shape(sx.accelerate(function), X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_backward_pass_is_found_under_a_mesh():
    gradient = jax.grad(lambda x: jnp.sin(jax.nn.standardize(jax.nn.softmax(x @ x.mT / 48) @ x)).sum())
    on_shards = jax.shard_map(mesh=MESH, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    x = normal(2, 90, 48)
    assert replaced(on_shards(gradient), x) == ["norm layer", "attention"]
    for function in (sx.accelerate(on_shards(gradient)), on_shards(sx.accelerate(gradient))):
        assert_close(jax.jit(function)(x), jax.jit(gradient)(x), 1e-4)


def test_a_product_that_is_not_yet_summed_over_devices_is_left_alone():
    def function(x):
        return jnp.einsum("ij,ik->jk", x, x, out_sharding=jax.P(unreduced={"devices"}))

    with jax.set_mesh(jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Explicit,))):
        assert "sharded" in reasons(function, jax.device_put(normal(70, 70), jax.P("devices")))


def test_mistakes_raise():
    with pytest.raises(TypeError, match="must be callable"):
        sx.accelerate(3)
    with pytest.raises(TypeError, match=r"model\.apply"):
        sx.accelerate(flax.linen.Dense(3))
    with pytest.raises(ZeroDivisionError):
        sx.accelerate(lambda: 1 / 0)()


def test_effects_run_once_and_in_order():
    seen = []

    def function(x):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = attend(x)
        jax.debug.callback(lambda _: seen.append("after"), y, ordered=True)
        return x

    jax.jit(sx.accelerate(function))(X)
    jax.effects_barrier()
    assert seen == ["before", "after"]


def test_a_jitted_function_keeps_its_shardings_and_its_donation():
    by_batch, by_head = (jax.NamedSharding(MESH, spec) for spec in (jax.P("devices"), jax.P(None, None, "devices")))
    function = jax.jit(attend, in_shardings=by_batch, out_shardings=by_head)
    result = sx.accelerate(function)(X)
    assert result.sharding.is_equivalent_to(by_head, 4)
    assert_close(result, attend(X))
    assert kernels(sx.accelerate(function), X) == {"attention"}
    donated = X + 0
    assert_close(sx.accelerate(jax.jit(attend, donate_argnums=0))(donated), result)
    assert donated.is_deleted()


@pytest.mark.parametrize(("spec", "found"), [(jax.P("devices"), ["attention"]), (jax.P(None, None, "devices"), [])])
def test_explicit_sharding_is_kept(spec, found):
    def function(x):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", x, jnp.sin(x)))
        return jnp.einsum("bhts,bshd->bthd", weights, jnp.cos(x))

    with jax.set_mesh(jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, spec)
        assert replaced(function, x) == found
        result = jax.jit(sx.accelerate(function))(x)
        assert jax.typeof(result) == jax.typeof(x)
    assert_close(result, function(X))
