"""Gradients that pass through a classifier's rounding: the simplest case of BPDA (Athalye et al. 2018)."""

import functools

import jax
from jax import Array
from jax.extend import core
from jaxtyping import PRNGKeyArray

from sneppx_jax.arc._scores import Classifier, Logits
from sneppx_jax.arc.attacks import Examples
from sneppx_jax.rewrite.evaluation import Replacement, evaluate
from sneppx_jax.rewrite.programs import Program
from sneppx_jax.rewrite.sites import walk
from sneppx_kernels.runtime.rounding import straight_through

ROUNDINGS = "round", "floor", "ceil"


def with_straight_through_rounding(classifier: Classifier) -> Classifier:
    """The same logits, differentiated as if each rounding left its operand alone."""

    def rewritten(x: Examples, key: PRNGKeyArray) -> Logits:
        program = Program.of(jax.make_jaxpr(classifier)(x, key))
        plan = {
            site.path: Replacement(functools.partial(_round, site.equation), site.equation.invars)
            for site in walk(program)
            if site.name in ROUNDINGS
        }
        (logits,) = evaluate(program, plan, None, x, key)
        return logits

    return rewritten


def _round(equation: core.JaxprEqn, _key: None, x: Array) -> list[Array]:
    return [straight_through(equation.primitive.bind(x, **equation.params), x)]
