"""No modules import each other in a cycle, not even inside functions or for annotations alone."""

import graphlib
from pathlib import Path

import pytest

from tests.test_layering import ROOT, imports


def module_name(file):
    return ".".join(Path(file).with_suffix("").parts).removesuffix(".__init__")


def module_of(name, modules):
    """The module that a dotted name is, or is defined in. None for a name from another library."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return name or None


def find_cycle(sources):
    """The modules of one cycle, or an empty set. `sources` maps paths such as sneppx_jax/ops/_shapes.py to code."""
    modules = {module_name(file) for file in sources}
    dependencies = {}
    for file, source in sources.items():
        package = ".".join(Path(file).parent.parts)
        imported = {module_of(name, modules) for name in imports(source, package)}
        # `import sneppx_jax as sx` loads no part. Each `sx.part` counts as an import of that part.
        dependencies[module_name(file)] = imported - {None, "sneppx_jax", module_name(file)}
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


@pytest.mark.parametrize("package", [ROOT / "sneppx_jax", ROOT / "kernels/sneppx_kernels"], ids=lambda x: x.name)
def test_no_import_cycles(package):
    sources = {str(path.relative_to(package.parent)): path.read_bytes() for path in package.rglob("*.py")}
    assert sources
    assert find_cycle(sources) == set()


@pytest.mark.parametrize(
    ("source", "cycle"),
    [
        ("import numpy", set()),
        ("from p import a", {"p.a", "p.b"}),
        ("def f():\n    from .a import x", {"p.a", "p.b"}),
        ("if TYPE_CHECKING:\n    import p.a", {"p.a", "p.b"}),
        ("from p import x", {"p", "p.a", "p.b"}),
    ],
)
def test_a_cycle_is_noticed(source, cycle):
    assert find_cycle({"p/__init__.py": "from p.a import x", "p/a.py": "from p import b", "p/b.py": source}) == cycle
