"""The manual builds without a broken link, and its reference has every public name and argument."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import griffe

import sneppx_jax as sx

ROOT = Path(__file__).parents[1]
HIDDEN = r"_(?!_call__)|tree_(un)?flatten"  # As the filters in mkdocs.yml.


def public(title):
    """A part's `__all__` or, without one, the functions and classes that it defines."""
    part = getattr(sx, title)
    if hasattr(part, "__all__"):
        return {name: getattr(part, name) for name in part.__all__}
    own = {name: x for name, x in vars(part).items() if getattr(x, "__module__", None) == part.__name__}
    return {
        name: x for name, x in own.items() if not name.startswith("_") and (inspect.isclass(x) or inspect.isroutine(x))
    }


def test_every_public_function_and_class_has_a_docstring():
    def is_documented(name, thing):
        """Dataclasses and named tuples make one up, which does not count."""
        return not callable(thing) or (
            thing.__doc__ and not (inspect.isclass(thing) and thing.__doc__.startswith(f"{name}("))
        )

    assert [name for title in sx.__all__ for name, x in public(title).items() if not is_documented(name, x)] == []


def test_the_built_reference_has_every_public_name(tmp_path):
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)  # Zensical writes beside its config.
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for package in ("sneppx_jax", "kernels"):
        (tmp_path / package).symlink_to(ROOT / package)
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=tmp_path, check=True)
    index = (ROOT / "docs/reference.md").read_text()
    for title in sx.__all__:
        page = (tmp_path / "site" / "reference" / f"{title}.html").read_text()
        assert f"(reference/{title}.md)" in index
        assert [name for name in public(title) if f'id="sneppx_jax.{title}.{name}"' not in page] == []


def public_callables(part):
    """The part's public functions and classes, and those classes' public methods, as the reference reads them."""
    for member in part.members.values():
        if member.is_public and not member.is_module:
            yield member
            if member.is_class:
                yield from (x for name, x in member.all_members.items() if not re.match(HIDDEN, name))


def test_the_reference_describes_every_argument():
    extensions = griffe.load_extensions("dataclasses", str(ROOT / "docs/docstrings.py"))
    loader = griffe.GriffeLoader(
        search_paths=[ROOT, ROOT / "kernels"],
        extensions=extensions,
        docstring_parser="google",
        docstring_options={"warnings": False},
    )
    loader.load("sneppx_kernels")
    package = loader.load("sneppx_jax")
    pages = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    parts = [package[name] for name in re.findall(r"^::: sneppx_jax\.([a-z_.]+)$", pages, re.MULTILINE)]
    callables = [x for part in parts for x in public_callables(part) if x.is_function or x.is_class]
    assert len(callables) > 500

    undescribed = []
    for thing in callables:
        sections = thing.docstring.parsed if thing.docstring else []
        rows = [row for x in sections if isinstance(x, griffe.DocstringSectionParameters) for row in x.value]
        known = {"self", "cls", "_"} | {row.name.lstrip("*") for row in rows}
        undescribed += [f"{thing.path}({x.name})" for x in thing.parameters if x.name not in known]
    assert undescribed == []
