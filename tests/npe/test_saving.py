from collections import namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sneppx_jax import npe
from sneppx_jax.ops import ConvGeometry
from tests.npe.programs import assemble, growth, random_program


def every_kind_of_field():
    """`growth`, and after its HALT each kind of immediate."""
    lines = [
        ("LOAD", 1, (), np.arange(6, dtype=np.int8).reshape(2, 3)),
        ("LOAD", 1, (), jnp.full(2, -np.inf, jnp.bfloat16)),
        ("POOL2D", 1, 0, (ConvGeometry.square(2), "avg")),
        ("ATTENTION", 1, (0, 0, 0), (None, True)),
        ("DROPOUT", 1, 0, np.float32(0.25)),
    ]
    layers = [{0: np.float16([1, 2]), 1: None}, (np.zeros((0, 3), np.float32), {})]
    program = growth().append(*assemble(*lines).instructions)
    return program.replace(weights={"rate": np.float32(2), "layers": layers}, max_instructions=20)


def assert_same(loaded, program):
    assert jax.tree.structure(loaded) == jax.tree.structure(program)  # This holds the code too.
    for weight, original in zip(jax.tree.leaves(loaded), jax.tree.leaves(program), strict=True):
        np.testing.assert_array_equal(weight, original, strict=True)


def test_a_program_comes_back_as_it_was(tmp_path):
    for program in [every_kind_of_field(), npe.Program(), *map(random_program, range(5))]:
        program.save(tmp_path / "program")
        assert_same(npe.load(tmp_path / "program"), program)


def test_a_file_of_version_1_opens_and_is_exported():
    """The file is never written again."""
    program = npe.load(Path(__file__).with_name("version_1.safetensors"))
    assert_same(program, every_kind_of_field())
    function = jax.jit(jax.vmap(lambda x: npe.run(program, x).output))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), np.float32))
    assert jax.export.deserialize(exported.serialize()).call(np.float32([3, 7])).tolist() == [12, 14]


def test_other_containers_become_dicts_with_the_same_paths(tmp_path):
    layer = namedtuple("Layer", ["kernel", "bias"])(2.0, 3.0)
    npe.Program(weights=[layer]).save(tmp_path / "program")
    assert npe.load(tmp_path / "program").named_weights() == {"0/kernel": 2, "0/bias": 3}


def test_what_no_file_can_hold_is_refused_and_writes_nothing(tmp_path):
    for program in (assemble(("SOFTMAX", 0, 0, print)), npe.Program(weights={"activation": print})):
        with pytest.raises(TypeError, match=r"cannot hold|array of numbers"):
            program.save(tmp_path / "program")
    assert not list(tmp_path.iterdir())
