"""The API reference is complete, and says what the docstrings say now."""

from docs import write_reference


def test_every_public_function_and_class_has_a_docstring():
    assert write_reference.undocumented() == []


def test_the_pages_are_current():
    pages = write_reference.pages()
    paths = [*write_reference.DOCS.glob("reference/*.md"), write_reference.DOCS / "reference.md"]
    written = {path: path.read_text(encoding="utf-8") for path in paths}
    stale = sorted(path.name for path in pages.keys() | written.keys() if pages.get(path) != written.get(path))
    assert not stale, "run `make docs`"
