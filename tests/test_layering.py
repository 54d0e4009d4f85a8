"""Imports point one way, as docs/architecture.md draws it, and only at the public parts of JAX."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A part may import from the rows above its own.
LAYERS = [
    "_core",
    "_settings",
    "ops",
    "tensor",
    "autodiff",
    "optim",
    "lm rewrite",
    "photonic quant sparse",
    "graph layers _probes _tuning",
    "arc devices fm hss npe ser",
    "model zoo",
    "data parallel",
    "train",
    "cli",
    "__init__ __main__",
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}


def imports(source, package):
    """The dotted names that a file imports, anywhere in it, or reaches through `sx.` and `jax.`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Attribute(ast.Name("sx" | "sneppx_jax" | "jax" as name), attribute):
                yield f"{'jax' if name == 'jax' else 'sneppx_jax'}.{attribute}"


def forbidden(file, source):
    """`file` is a path from the folder that holds its package, such as sneppx_jax/ops/_shapes.py."""
    package, part, *_ = Path(file).with_suffix("").parts
    for name in imports(source, ".".join(Path(file).parent.parts)):
        other_package, other, *_ = *name.split("."), None
        if other_package == "sneppx_jax":
            allowed = package == "sneppx_jax" and (other in (None, "__version__", part) or LEVELS[other] < LEVELS[part])
        else:
            allowed = other_package not in ("tests", "experiments") and (other_package, other) != ("jax", "_src")
        if not allowed:
            yield name


@pytest.mark.parametrize("package", [ROOT / "sneppx_jax", ROOT / "kernels/sneppx_kernels"], ids=lambda x: x.name)
def test_imports_point_up_the_layers(package):
    sources = {str(path.relative_to(package.parent)): path.read_bytes() for path in package.rglob("*.py")}
    assert sources
    assert [(file, name) for file, source in sources.items() for name in forbidden(file, source)] == []


def test_every_part_has_a_layer():
    assert LEVELS.keys() == {Path(x.relative_to(ROOT).parts[1]).stem for x in (ROOT / "sneppx_jax").rglob("*.py")}


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("sneppx_jax/train/loop.py", "def f():\n    from sneppx_jax import cli"),
        ("sneppx_jax/ops/_shapes.py", "from ..zoo.config import LLMConfig"),
        ("sneppx_jax/hss.py", "import sneppx_jax as sx\nsx.ser.SER"),
        ("sneppx_jax/autodiff.py", "from jax import _src"),
        ("sneppx_kernels/scan/cpu.py", "import sneppx_jax"),
    ],
)
def test_a_wrong_import_is_noticed(file, source):
    assert len(list(forbidden(file, source))) == 1
