"""Writes docs/reference.md, and a page for each part, from the docstrings. `make docs` runs it."""

import ast
import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

import sneppx_jax as sx

DOCS = Path(__file__).parent
NOTICE = "`make docs` writes this page from the docstrings, and `help()` shows them in full."
BAR = r"\|"  # In a table's cell.
PARTS = {name: getattr(sx, name) for name in sorted(sx.__all__)}


def public(part: ModuleType) -> dict[str, Any]:
    """Its `__all__`. Without one, the functions and classes that it defines or gives a name of its own."""
    if hasattr(part, "__all__"):
        return {name: getattr(part, name) for name in part.__all__}
    names = []
    for node in ast.parse(inspect.getsource(part)).body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name):
                names.append(name)
            case ast.Assign([ast.Name(name)]) if name.islower():
                names.append(name)
    return {name: getattr(part, name) for name in names if not name.startswith("_")}


def summary(thing: Any) -> str:
    """The first paragraph of its own docstring. Dataclasses and named tuples make one up, which does not count."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if inspect.isclass(thing) and text.startswith(f"{thing.__name__}("):
        return ""
    return " ".join(text.split("\n\n")[0].split())


def undocumented() -> list[str]:
    things = {f"{title}.{name}": x for title, part in PARTS.items() for name, x in public(part).items() if callable(x)}
    return [name for name, thing in (PARTS | things).items() if not summary(thing)]


def _ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("sneppx_")


class _Bare(str):
    __repr__ = str.__str__


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty or type(value) in (type(None), bool, int, float, str, tuple):
        return value
    return _Bare(f"{type(value).__name__}.{value.name}" if isinstance(value, enum.Enum) else "...")


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [x.replace(annotation=x.empty, default=_default(x.default)) for x in parameters if x.name != "self"]
    return str(inspect.Signature(plain))


def _constructor(kind: type) -> str:
    if issubclass(kind, enum.Enum):
        return ".{" + ", ".join(kind.__members__) + "}"
    if issubclass(kind, tuple):
        return _signature(kind)
    constructor = inspect.getattr_static(kind, "__init__")
    return _signature(constructor) if dataclasses.is_dataclass(kind) or _ours(constructor) else ""


def _members(kind: type, names: list[str]) -> Iterator[tuple[str, str]]:
    """A row for each method and property with a docstring, and one for those that need none."""
    plain = []
    for name in names:
        member, call = inspect.getattr_static(kind, name), "self" if name == "__call__" else f".{name}"
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            call += _signature(member := getattr(kind, name))
        elif not isinstance(member, property | functools.cached_property):
            continue
        if summary(member):
            yield f"&emsp;`{call}`", summary(member)
        else:
            plain.append(f"`{call}`")
    if plain:
        yield "&emsp;" + ", ".join(plain), ""


def _class(name: str, kind: type, listed: list[Any]) -> Iterator[tuple[str, str]]:
    """What it shares with a base class that has rows of its own is left to those."""
    parents = [base for base in kind.__mro__[1:] if any(base is other for other in listed)]
    names = dict.fromkeys(name for base in kind.__mro__ if _ours(base) for name in vars(base))
    own = [x for x in names if (x[0] != "_" or x == "__call__") and not any(x in dir(base) for base in parents)]
    yield f"**`{name}{_constructor(kind)}`**", summary(kind) + "".join(f" Extends `{x.__name__}`." for x in parents[:1])
    yield from _members(kind, own)


def _rows(title: str, seen: dict[int, str]) -> Iterator[tuple[str, str]]:
    things = public(PARTS[title])
    for name, thing in things.items():
        if not callable(thing):
            yield f"`{name}`", "A constant."
        elif (first := seen.setdefault(id(thing), f"sx.{title}.{name}")) != f"sx.{title}.{name}":
            yield f"`{name}`", f"The same as `{first}`."
        elif inspect.isclass(thing):
            yield from _class(name, thing, [*things.values()])
        else:
            yield f"`{name}{_signature(thing)}`", summary(thing)


def pages() -> dict[Path, str]:
    """Each file's text. A thing with several names is described under the first, starting from `sx.tensor`."""
    exports = {
        id(x): f"{module.__name__}.{name}"
        for module in (jax.nn, jax.numpy)
        for name, x in sorted(vars(module).items(), reverse=True)
        if getattr(x, "__name__", None) == name
    }
    texts, index = {}, ["# API reference", "", NOTICE, "", "| Part | Holds |", "|---|---|"]
    for title in sorted(PARTS, key=lambda title: ({"tensor": 0, "ops": 1}.get(title, 2), title)):
        rows = [f"| {name} | {text.replace('|', BAR)} |" for name, text in _rows(title, exports)]
        head = [f"# `sx.{title}`", "", summary(PARTS[title]), "", NOTICE, "", "| Name | Meaning |", "|---|---|"]
        texts[DOCS / "reference" / f"{title}.md"] = "\n".join([*head, *rows, ""])
        index.append(f"| [`sx.{title}`](reference/{title}.md) | {summary(PARTS[title])} |")
    return texts | {DOCS / "reference.md": "\n".join([*index, ""])}


if __name__ == "__main__":
    for old in DOCS.glob("reference/*.md"):
        old.unlink()
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
