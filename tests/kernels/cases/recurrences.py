"""The linear scan, the delta rule and the LSTM."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sneppx_jax as sx
from sneppx_kernels.delta_rule import rules as delta_rules
from sneppx_kernels.lstm import rules as lstm_rules
from tests.kernels.cases.case import HUGE, Case


def dense_scan(a, b, h0):
    time = b.shape[1]
    a, h0 = jnp.broadcast_to(a, b.shape), jnp.broadcast_to(h0, (len(b), b.shape[2]))
    if time == 0:
        return b
    return jax.vmap(lambda a, b, h: jax.lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, h, (a, b))[1])(a, b, h0)


def scan(name, batch, time, width, a=None):
    shapes = a or (batch, time, width), (batch, time, width), (batch, width)
    return Case(f"scan-{name}", sx.ops.linear_scan, dense_scan, shapes, (0.4, 1.0, 1.0))


def dense_delta_rule(q, k, v, decay, beta, state):
    """The recurrence as the paper states it, a token at a time."""
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))

    def step(state, token):
        q, k, v, decay, beta = token
        state *= jnp.exp(decay)[..., None, None]
        error = v - jnp.einsum("bhk,bhkv->bhv", k, state)
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, error)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

    state, outputs = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, decay, beta)])
    return outputs.swapaxes(0, 1), state


def delta_rule(name, time, key_heads, heads, key_dim, value_dim, cleared_at=()):
    """The outputs and the last state, joined."""
    is_cleared = np.isin(np.arange(time), cleared_at)[None, :, None]

    def joined(rule, q, k, v, decay, beta, state, **options):
        decay = jnp.where(is_cleared, -jnp.inf, -jnp.square(decay))
        outputs, state = rule(q, k, v, decay, jax.nn.sigmoid(beta), state, **options)
        return jnp.concatenate([outputs.ravel(), state.ravel()])

    keys, rates = (2, time, key_heads, key_dim), (2, time, heads)
    shapes = keys, keys, (2, time, heads, value_dim), rates, rates, (2, heads, key_dim, value_dim)
    functions = (functools.partial(joined, rule) for rule in (sx.ops.gated_delta_rule, dense_delta_rule))
    return Case(f"delta_rule-{name}", *functions, shapes, (1.0, key_dim**-0.5, 1.0, 0.2, 1.0, 1.0), ("float32",))


def continued_delta_rule(name, time, counts, layer):
    """The outputs and the whole stack of three states, joined."""

    def function(q, k, v, decay, beta, states, backend=None):
        rates = -jnp.square(decay), jax.nn.sigmoid(beta)
        place = np.int32(counts), np.int32([layer])
        results = delta_rules.continued(q * 19**-0.5, k, v, *rates, *place, states, backend=backend)
        return jnp.concatenate([x.ravel() for x in results])

    def reference(q, k, v, decay, beta, states):
        is_real = (np.arange(time)[None] < np.array(counts)[:, None])[..., None]
        own = np.clip(layer, 0, 2)
        rates = -jnp.square(decay) * is_real, jax.nn.sigmoid(beta) * is_real
        outputs, state = dense_delta_rule(q, k, v, *rates, states[:, own])
        return jnp.concatenate([(outputs * is_real[..., None]).ravel(), states.at[:, own].set(state).ravel()])

    keys, rates = (2, time, 2, 19), (2, time, 2)
    shapes = keys, keys, (2, time, 2, 37), rates, rates, (2, 3, 2, 19, 37)
    return Case(f"delta_rule-{name}", function, reference, shapes, (1.0, 19**-0.5, 1.0, 0.2, 1.0, 1.0), ("float32",))


def small_delta_rule():
    """Two arrays make all six operands, since a Hessian has a block for each pair of arguments."""

    def outputs(rule, x, state, **options):
        return rule(x, x / 2, x, -jnp.square(x[..., 0]), x[..., 1], state, **options)[0]

    functions = (functools.partial(outputs, rule) for rule in (sx.ops.gated_delta_rule, dense_delta_rule))
    return Case("delta_rule-small", *functions, ((1, 2, 1, 2), (1, 1, 2, 2)))


def lstm(name, time, rows, width):
    def function(*args, backend=None):
        return jnp.stack(lstm_rules.lstm(*args, backend=backend))

    def reference(drive, w, bias, h0, c0):
        def step(state, drive):
            i, f, g, o = jnp.split(drive + state[0] @ w + bias, 4, axis=1)
            c = state[1] / (1 + jnp.exp(-f)) + jnp.tanh(g) / (1 + jnp.exp(-i))
            return (jnp.stack([jnp.tanh(c) / (1 + jnp.exp(-o)), c]),) * 2

        return jax.lax.scan(step, jnp.stack([h0, c0]), drive)[1].swapaxes(0, 1)

    shapes = (time, rows, 4 * width), (width, 4 * width), (4 * width,), (rows, width), (rows, width)
    return Case(f"lstm-{name}", function, reference, shapes, (1.0, width**-0.5, 1.0, 1.0, 1.0), ("float32",))


SMALL = [
    scan("small", 2, 5, 3),
    small_delta_rule(),
    lstm("small", 2, 2, 2),
]

TYPICAL = [
    scan("ragged", 3, 37, 77),
    delta_rule("ragged", 77, 2, 4, 19, 37, cleared_at=(5, 64)),
    lstm("ragged", 5, 13, 137),
]

EDGES = [
    scan("one-step", 1, 1, 16),
    scan("one-channel", 2, 300, 1),
    scan("wide", 1, 9, 5003),
    scan("shared-a", 3, 20, 24, a=(24,)),
    scan("no-steps", 2, 0, 3),
    scan("no-channels", 2, 3, 0),
    scan("no-batch", 0, 3, 3),
    delta_rule("no-tokens", 0, 1, 2, 3, 4),
    continued_delta_rule("continued", 5, counts=[3, HUGE], layer=HUGE),
]
