"""Call any Optax optimizer, also those that ask for more than a gradient."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

State = TypeVar("State")


class Objective(NamedTuple):
    """The loss on one batch: its value and gradient at the parameters, and functions that take both elsewhere."""

    value: Float[Array, ""]
    grad: PyTree
    value_fn: Callable[[PyTree], Float[Array, ""]]
    grad_fn: Callable[[PyTree], PyTree]


class _Lookahead(NamedTuple):
    """`optax.lookahead` updates two sets of parameters. The model has the fast ones."""

    state: optax.LookaheadState
    slow: PyTree


def init(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    state = optimizer.init(params)
    if isinstance(state, optax.LookaheadState):
        return _Lookahead(state, slow=jax.tree.map(jnp.copy, params))  # A step may donate both.
    return state


def update(
    optimizer: optax.GradientTransformation, state: optax.OptState, params: PyTree, objective: Objective
) -> tuple[PyTree, optax.OptState]:
    """The parameters and the state after one step."""
    if isinstance(state, _Lookahead):
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        both, inner_state = update(optimizer, state.state, both, objective)
        return both.fast, _Lookahead(inner_state, both.slow)
    updates, state = _with_extra_args(optimizer).update(objective.grad, state, params, **_extra_args(state, objective))
    return optax.apply_updates(params, updates), state


def is_schedule_free(state: optax.OptState) -> bool:
    return bool(_states_of(state, optax.contrib.ScheduleFreeState))


def evaluation_params(state: optax.OptState, params: PyTree) -> PyTree:
    """A schedule-free optimizer takes its gradients at one point, and its result is another (Defazio et al. 2024)."""

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    def evaluate(inner: optax.contrib.ScheduleFreeState, z: Array, param: PyTree) -> PyTree:
        if is_masked(z) or z.shape != getattr(param, "shape", None):  # Another optimizer's, or under `optax.flatten`.
            return param
        return optax.contrib.schedule_free_eval_params(inner._replace(z=z), param).astype(param.dtype)

    for inner in _states_of(state, optax.contrib.ScheduleFreeState):
        params = jax.tree.map(functools.partial(evaluate, inner), inner.z, params, is_leaf=is_masked)
    return params


def _with_extra_args(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):  # It passes them on, though its type does not say so.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def _extra_args(state: optax.OptState, objective: Objective) -> dict[str, object]:
    """SAM and the line searches refuse arguments that they do not know, so there is no one set for all."""
    if _states_of(state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: objective.grad_fn(params)}
    arguments = {"value": objective.value, "grad": objective.grad, "value_fn": objective.value_fn}
    if _states_of(state, optax.contrib.SophiaState):
        return arguments | {"obj_fn": objective.value_fn}
    return arguments


def _states_of(state: optax.OptState, kind: type[State]) -> list[State]:
    """Those of this kind, however deep in chains and wrappers."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
