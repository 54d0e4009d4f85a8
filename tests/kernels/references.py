"""Compile each float64 reference once, however many backends, workers and stages compare with it."""

import hashlib
import os
import pickle
import tempfile
from pathlib import Path

import jax

_own_folder = tempfile.TemporaryDirectory()
FOLDER = Path(os.environ.setdefault("SNEPPX_TEST_REFERENCES", _own_folder.name))
"""Child processes inherit it, and `.ci/run` gives all of its stages one."""


def result(name, function, arrays):
    """`jax.jit(function)(*arrays)`, kept under a digest of the program and the arrays."""
    lowered = jax.jit(function).lower(*arrays)
    digest = hashlib.sha256(f"{name}{jax.__version__}{lowered.out_tree}{lowered.as_text()}".encode())
    for x in arrays:
        digest.update(x.tobytes())
    path = FOLDER / digest.hexdigest()
    if path.exists():
        return jax.tree.unflatten(lowered.out_tree, pickle.loads(path.read_bytes()))
    values = jax.device_get(lowered.compile()(*arrays))
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(pickle.dumps(jax.tree.leaves(values)))
    draft.replace(path)
    return values
