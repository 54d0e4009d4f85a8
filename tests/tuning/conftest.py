import pytest

from sneppx_kernels.runtime import machine, store


@pytest.fixture
def accelerator(monkeypatch, tmp_path):
    """The CPU passes for a device that is tuned, with an empty store."""
    monkeypatch.setattr(machine, "accelerator", lambda: "cpu")
    monkeypatch.setattr(store, "root", lambda: tmp_path / "store")
    monkeypatch.delenv("SNEPPX_TUNE_SECONDS", raising=False)
    store.reload()
    yield
    store.reload()


@pytest.fixture
def record(accelerator):
    """A function that stores trials as tuning would."""

    def write(*trials):
        for trial in trials:
            store.write(store.own_folder(), trial)
        store.reload()

    return write
