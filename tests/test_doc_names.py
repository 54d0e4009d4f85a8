"""Every `sx.` name in the manual exists, with the keywords that it is given."""

import inspect
import re
from pathlib import Path

import pytest

import sneppx_jax as sx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MENTION = re.compile(r"`sx((?:\.\w+)+)(?:\.\{([\w, ]+)\}|\(([^`()]*)\))?")


def mentions(text):
    """Each name and its keywords. `sx.a.{b, c}` is two names."""
    for path, members, arguments in MENTION.findall(text):
        for member in members.split(","):
            yield f"{path}.{member.strip()}".strip("."), re.findall(r"(\w+)=", arguments)


def exists(name, keywords):
    found = sx
    *owners, last = name.split(".")
    for owner in owners:
        found = getattr(found, owner, None)
    if not hasattr(found, last):  # A field without a default is only an annotation.
        return any(last in inspect.get_annotations(base) for base in getattr(found, "__mro__", ()))
    if not keywords:
        return True
    found = getattr(found, last)
    parameters = inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters
    return parameters.keys() >= set(keywords) or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def missing(text):
    return [name for name, keywords in mentions(text) if not exists(name, keywords)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_names_exist(page):
    assert missing(page.read_text(encoding="utf-8")) == []


def test_wrong_names_are_noticed():
    text = "`sx.tensor.{add, plus}`, `sx.sparse.CSR.shape`, `sx.nothing.add`, `sx.optim.sgd(rate=1)`"
    assert missing(text) == ["tensor.plus", "nothing.add", "optim.sgd"]
