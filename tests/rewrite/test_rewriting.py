"""A plan's replacements take effect inside every construct, and nothing else changes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sneppx_jax.rewrite.dataflow import operand_facts
from sneppx_jax.rewrite.evaluation import Replacement, evaluate
from sneppx_jax.rewrite.programs import Program
from sneppx_jax.rewrite.sites import walk

X = np.linspace(0.1, 0.8, 8, dtype=np.float32)


def trace(function, *args):
    return Program.of(jax.make_jaxpr(function)(*args))


def replacing_sines(function, compute, key=None):
    def rewritten(x):
        program = trace(function, x)
        plan = {site.path: Replacement(compute, site.equation.invars) for site in walk(program) if site.name == "sin"}
        (result,) = evaluate(program, plan, key, x)
        return result

    return rewritten


def tanh(key, x):
    return [jnp.tanh(x)]


def on_devices(function, **options):
    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"), **options)


def in_scan(f):
    return lambda x: lax.scan(lambda carry, scale: (f(carry) * scale + x, None), x, X[:3], reverse=True)[0]


def in_while(f):
    def step(carry):
        count, x = carry
        return count + 1, f(x)

    return lambda x: lax.while_loop(lambda carry: f(carry[0] * x[2]) < 0.75, step, (0.0, x))[1]


CONSTRUCTS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": in_scan,
    "while": in_while,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.exp, x) + lax.cond(x[0] < 0, f, jnp.exp, x),
    "shard_map": lambda f: on_devices(lambda x: f(x) * lax.psum(x, "devices")),
    "unchecked shard_map": lambda f: on_devices(f, check_vma=False),
    "nested": lambda f: jax.jit(on_devices(in_scan(jax.checkpoint(f)))),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_a_replacement_gives_the_values_and_derivatives_of_the_function_written_with_it(name):
    def with_derivative(function):
        return jax.jit(lambda x: jax.jvp(function, (x,), (x,)))(X)

    construct = CONSTRUCTS[name]
    actual = with_derivative(replacing_sines(construct(jnp.sin), tanh))
    chex.assert_trees_all_close(actual, with_derivative(construct(jnp.tanh)), rtol=1e-6)


def test_a_custom_derivative_keeps_its_rule():
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvps(lambda tangent, result, x: 3 * tangent)
    value, gradient = jax.value_and_grad(replacing_sines(function, tanh))(0.5)
    assert (value, gradient) == (pytest.approx(np.tanh(0.5)), 3)


def test_a_backward_pass_still_recomputes_what_was_not_saved():
    gradient = jax.grad(jax.checkpoint(lambda x: jnp.exp(jnp.sin(x)).sum()))
    assert "optimization_barrier" in jax.jit(replacing_sines(gradient, tanh)).lower(X).as_text()


def test_a_group_of_equations_is_replaced_through_its_last():
    program = trace(lambda x: jnp.log(jnp.exp(x)), X)
    first, last = walk(program)
    plan = {last.path: Replacement(lambda key, x: [x], first.equation.invars)}
    assert evaluate(program, plan, None, jnp.full(8, 1000.0))[0].tolist() == [1000] * 8


def test_every_call_and_iteration_gets_a_key_of_its_own():
    def repeats(x):
        called = jax.jit(jnp.sin)
        _, scanned = lax.scan(lambda carry, _: (carry, jnp.sin(x)), None, length=2)
        return jnp.stack([called(x), called(x), *scanned])

    draws = replacing_sines(repeats, lambda key, x: [jax.random.uniform(key)], jax.random.key(0))(0.0)
    assert len(set(draws.tolist())) == 4


def test_an_equation_inside_an_unknown_construct_is_refused():
    def solve(x):
        return lax.custom_linear_solve(lambda v: v, x, lambda _, v: jnp.sin(v))

    with pytest.raises(ValueError, match="inside custom_linear_solve"):
        replacing_sines(solve, tanh)(X)


def test_a_site_knows_what_lies_around_it():
    @jax.jit
    def block(x):
        with jax.named_scope("inner"):
            return lax.cond(x[0] > 0, lax.sin, lax.cos, x)

    (site,) = [site for site in walk(trace(in_scan(block), X)) if site.name == "sin"]
    assert (site.scope, site.calls, site.conditional) == ("block/inner", 3, True)


class DependsOnInput:
    def of_literal(self, literal):
        return False

    def of_constant(self, value):
        return False

    def of_slices(self, scan, path, scanned):
        return scanned

    def of_results(self, equation, path, operands):
        return [any(operands)] * len(equation.outvars)

    def join(self, first, second):
        return first or second


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_facts_reach_the_equations_inside_a_construct(name):
    program = trace(CONSTRUCTS[name](lambda x: lax.sin(x) + lax.cos(jnp.float32(2))), X)
    facts = operand_facts(program, DependsOnInput(), True)
    found = {(site.name, *facts[site.path]) for site in walk(program) if site.name in ("sin", "cos")}
    assert found == {("sin", True), ("cos", False)}


def test_facts_follow_a_carry_through_every_iteration_and_out_of_the_loop():
    def shift(x):
        def step(carry, _):
            first, second, _third, idle = carry
            return (x, first, second, 2 * idle), None

        (_, _, third, idle), _ = lax.scan(step, (0.0, 0.0, 0.0, 0.0), length=5)
        return lax.max(third, idle)

    program = trace(shift, 1.0)
    (site,) = [site for site in walk(program) if site.name == "max"]
    assert operand_facts(program, DependsOnInput(), True)[site.path] == [True, False]
