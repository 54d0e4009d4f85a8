"""The Python in the README and the manual runs, and their commands are ones that `sneppx` accepts."""

import importlib
import re
import shlex
from pathlib import Path

import jax
import pytest
from markdown.extensions.toc import slugify

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def marked(page):
    """A page that downloads a model runs with the other tests that do."""
    downloads = any("HuggingFaceTB/" in code for code in blocks(page, "python"))
    return pytest.param(page, marks=[pytest.mark.peers] * downloads)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if blocks(page, "python")])
def test_python_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order, as one script. A block that is marked `py` is only a sketch."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with jax.numpy_rank_promotion("allow"):
        for number, code in enumerate(blocks(page, "python"), start=1):
            exec(compile(code, f"{page}, block {number}", "exec"), namespace)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"sneppx \w", line)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_parse(page):
    for command, *arguments in commands(page):
        assert callable(importlib.import_module(f"sneppx_jax.cli.{command}").parse(arguments))


def test_the_readme_quotes_its_ratios_from_the_benchmarks():
    rows = [line for line in PAGES["README.md"].splitlines() if line.startswith("| [") and "benchmarks.md#" in line]
    assert rows
    assert [row for row in rows if row.replace("docs/benchmarks.md", "") not in PAGES["docs/benchmarks.md"]] == []


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(page):
    """The site's strict build checks the links of the other pages."""
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text(encoding="utf-8"))
    assert links
    assert [path for path, _ in links if not (ROOT / path).exists()] == []
    assert [anchor for path, anchor in links if anchor and anchor not in anchors(ROOT / (path or page))] == []


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [slugify(heading, "-") for heading in headings]
