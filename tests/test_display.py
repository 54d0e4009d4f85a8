"""What users see of our objects: in `help`, when they print them, in `nnx.tabulate` and in errors."""

import inspect
import pydoc
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sneppx_jax as sx
from sneppx_jax._core.module import Module
from sneppx_jax._settings.model import STAGES
from tests.test_reference import public
from tests.zoo import tiny

PUBLIC = {f"{title}.{name}": x for title in sx.__all__ for name, x in public(title).items() if callable(x)}
MODULES = {name: x for name, x in PUBLIC.items() if inspect.isclass(x) and issubclass(x, nnx.Module)}


def sneppx(**settings):
    return jax.eval_shape(lambda: sx.model.Sneppx(sx.model.SneppxConfig(width=16, **settings), rngs=nnx.Rngs(0)))


def test_signatures_read_as_they_are_written():
    """A module that defines public names needs `from __future__ import annotations`."""
    functions = dict(PUBLIC)
    for name, kind in PUBLIC.items():
        methods = inspect.getmembers(kind, inspect.isfunction) if inspect.isclass(kind) else []
        functions |= {f"{name}.{method}": x for method, x in methods if not re.match(r"_[a-z]", method)}
    ours = {name: x for name, x in functions.items() if str(x.__module__).startswith("sneppx")}
    ours = {name: x for name, x in ours.items() if not (inspect.isclass(x) and issubclass(x, Warning | Exception))}
    assert [name for name, x in ours.items() if re.search(r"jaxlib|jaxtyping", str(inspect.signature(x)))] == []


def test_help_shows_the_constructor_of_a_module_and_an_instance_has_that_of_its_call():
    assert [name for name, kind in MODULES.items() if not issubclass(kind, Module)] == []
    text = pydoc.render_doc(sx.model.Sneppx, renderer=pydoc.plaintext)
    assert "Sneppx(config: 'SneppxConfig', *, rngs: 'nnx.Rngs')" in text
    assert list(inspect.signature(sneppx()).parameters) == ["tokens", "options"]


def test_a_model_prints_its_size_and_each_kind_of_layer_once():
    model = sneppx(num_layers=12)
    text = repr(model)
    assert f"{sum(x.size for x in jax.tree.leaves(model)):,} parameters" in text.splitlines()[0]
    assert "config=SneppxConfig(width=16, num_layers=12)" in text
    assert "blocks=12 x Block(" in text
    assert "head=Linear(kernel=float32[16,256])" in text
    assert len(text) < 1000
    assert len(repr(nnx.Sequential(model))) < 1500
    assert len(repr(jax.tree.map(lambda _: True, model))) < 1000


def test_a_zoo_model_prints_its_architecture_and_counts_integer_weights_in_full():
    model = tiny.model("llama")
    count = sum(x.size for x in jax.tree.leaves(model))
    quantized = jax.eval_shape(lambda model: model.quantized("int8"), model)
    for text in repr(model), repr(quantized):
        assert f"{count:,} parameters" in text
        assert "num_hidden_layers=3" in text
        assert len(text) < 400
    assert "weights=int8 and float32" in repr(quantized)
    adapted = jax.eval_shape(lambda: model.with_lora(sx.zoo.init_lora(model, 2, jax.random.key(0))))
    assert re.search(r"adapters=[\d,]+ parameters", repr(adapted))


def test_states_and_results_print_on_a_line():
    model = tiny.model("llama")
    things = [
        jax.eval_shape(lambda: sx.train.TrainState.create(model, optax.adam(1), jax.random.key(0))),
        sx.train.Recipe(init=lambda key: model, loss_fn=max, optimizer=optax.adam(1), held_out=[np.ones(900)] * 9),
        sx.train.Corpus(b"word " * 9000, 8),
        model.init_cache(2, 16),
        sx.sparse.Solution(np.ones(900), np.int32(7), np.float32(0.5), np.True_),
    ]
    assert [type(thing) for thing in things if "\n" in repr(thing) or len(repr(thing)) > 400] == []
    assert repr(things[-1]) == "Solution(x=float64[900], iterations=7, residual=0.5, converged=True)"


def test_a_state_prints_after_a_step_has_taken_its_arrays():
    state = sx.train.TrainState(jnp.ones(2), (), jnp.int32(3), jax.random.key(0))
    assert "model=[1, 1], opt_state=(), step=3" in repr(state)
    state.model.delete()
    assert "model=float32[2]" in repr(state)


@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (lambda: sneppx(num_layers=1, conv_size=2, stages=STAGES), [f"blocks/0/{stage}" for stage in STAGES]),
        (lambda: tiny.model("llama"), ["logits"]),
    ],
    ids=["sneppx", "zoo"],
)
def test_tabulate_lists_the_layers_and_counts_the_parameters(build, rows):
    model = build()
    tables = []

    def tabulate(model):
        tables.append(nnx.tabulate(model, jnp.ones((1, 4), int), console_kwargs={"width": 300}))

    jax.eval_shape(tabulate, model)  # Nothing is compiled.
    assert f"{sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))):,}" in tables[0]
    assert [row for row in rows if row not in tables[0]] == []


Q = np.ones((1, 4, 2, 8), np.float32)
IDS = np.zeros((1, 4), np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sx.ops.attention(Q, Q, Q, mask="causal"), "mask must hold numbers, .* got a str"),
        (lambda: sx.ops.softmax(Q, dim=[1]), "dim is compiled in, .* got a list"),
        (lambda: sx.ops.cross_entropy(Q[0, 0], np.array(["cat", "dog"])), "labels must hold numbers, .* got dtype <U3"),
        (lambda: sx.ops.cross_entropy(Q[0, 0], ["cat", "dog"]), "labels must hold numbers, .* got a str"),
        (lambda: sx.ops.rms_norm("x", Q[0, 0, 0]), "x must hold numbers, .* got a str"),
        (lambda: tiny.model("llama").loss(IDS, "an answer"), "targets must hold numbers, .* got dtype <U9"),
    ],
)
def test_an_error_names_the_argument_and_no_private_function(call, message):
    with pytest.raises(TypeError, match=f"^{message}$"):
        call()
