import pytest


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "text.txt").write_text("the quick brown fox jumps over it\n" * 30)
    return path
