import functools

import pytest

from sneppx_jax._core import writing
from sneppx_jax.train.recipe_runs import UserRecipe
from tests.train.helpers import quadratic


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "text.txt").write_text("the quick brown fox jumps over it\n" * 30)
    return path


@pytest.fixture(autouse=True)
def plots(request, monkeypatch):
    """Figures are built but not drawn, which takes longer than most runs here. A module's fixtures do draw theirs."""
    if "drawn_plots" not in request.fixturenames:
        monkeypatch.setattr(
            "sneppx_jax.train.report.save_figure", lambda _, path: writing.replace_file(path, b"a plot")
        )


@pytest.fixture
def drawn_plots():
    """For a test that must draw its own."""


@functools.cache
def traced_quadratic(**static):
    return UserRecipe(quadratic, static)


@pytest.fixture
def shared_compilations(monkeypatch):
    """Each call of `sweep` compiles anew, since a user's function may have changed. `quadratic` never does."""

    def user_recipe(function, static):
        return traced_quadratic(**static) if function is quadratic else UserRecipe(function, static)

    monkeypatch.setattr("sneppx_jax.train.sweeps.plans.UserRecipe", user_recipe)
