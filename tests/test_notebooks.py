"""Every notebook runs from top to bottom, and shows what its text says."""

import json
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {path.name[0]: path for path in sorted((ROOT / "colab").glob("[0-9]*.ipynb"))}

# By number: smaller sizes for the settings cell, and the claims of the text that hold at those sizes too.
LESSONS = {
    "1": (
        "STEPS, SWEEP_STEPS = 60, 60",
        "scored[-1]['val_bits_per_byte'] < scored[0]['val_bits_per_byte'] < 8",
        "3e-4 < result.best.settings['lr'] < 3e-1",
        "np.allclose(fast(attention, x).out.kernel[...], stock(attention, x).out.kernel[...], atol=1e-6)",
    ),
    "2": (
        "",
        "np.abs(plate.to_scipy() @ temperature - heat).max() < 1e-4",
        "iterations['multigrid'] < iterations['jacobi'] / 4",
        "np.allclose(taste, secret, atol=0.02)",
    ),
    "3": (
        "",
        "abs(by_noise['hardware-aware'][0] - by_noise['trained digitally'][0]) < 2",
        "by_noise['hardware-aware'][4] > by_noise['trained digitally'][4] + 5",
        "by_bits['hardware-aware'][:2].sum() > by_bits['trained digitally'][:2].sum()",
        "by_ranges['uncalibrated'] + 10 < by_ranges['digital'] - 3 < by_ranges['calibrated']",
    ),
    "4": (
        "SCORED_TOKENS, STEPS, QUESTIONS = 128, 8, 2",
        "sizes['bfloat16'] / 4 < sizes['int8'] / 2 < sizes['int4'] < sizes['int8'] < 0.55 * sizes['bfloat16']",
        "abs(perplexities['int8'] / perplexities['bfloat16'] - 1) < 0.05",
        "perplexities['int4'] > 1.05 * perplexities['bfloat16']",
        "before == 0 and losses[-1] < losses[0]",
    ),
    "5": (
        "STEPS, SAMPLES = 400, 500",
        "max(attacked, key=lambda name: attacked[name][3]) == 'adversarial'",
        "0.3 < evaluation.accuracy < attacked['adversarial'][3] / 100 + 0.005",
        "min(certified['noisy'].sum(), certified['adversarial'].sum()) > 1.2 * certified['plain'].sum()",
        "np.mean(private[0]) < alone + 5 < 50 < np.mean(private[-1]) < exposed",
    ),
    "6": (
        "STEPS = 300",
        "losses[-1] < 0.01",
        "set(classes.tolist()) == {0, 1, 2}",
        "abs(fitted.weights['drag'] - 0.08) < 0.003",
    ),
}


def code_cells(path):
    return [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]


def test_notebooks_have_no_outputs_and_start_with_the_same_installation():
    assert NOTEBOOKS.keys() == LESSONS.keys()
    notebooks = [code_cells(path) for path in NOTEBOOKS.values()]
    assert not any(cell["outputs"] or cell["execution_count"] for cells in notebooks for cell in cells)
    assert len({"".join(cells[0]["source"]) for cells in notebooks}) == 1


@pytest.mark.parametrize(
    ("source", "location"),
    [
        ("https://example.org/lab/sneppx-jax.git", "git+https://example.org/lab/sneppx-jax.git"),
        ("git+ssh://git@example.org/sneppx-jax", "git+ssh://git@example.org/sneppx-jax"),
        ("sneppx-jax", Path("sneppx-jax").resolve().as_uri()),  # A bare name must never be looked up in an index.
        ("/my drive/it's", "file:///my%20drive/it%27s"),
    ],
)
@pytest.mark.parametrize("extra", ["", "[triton]"])
def test_the_first_cell_installs_from_a_url_or_a_folder_and_tunes(source, location, extra, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: extra)
    monkeypatch.setattr("sneppx_jax.devices.tune", lambda: "tuned")
    code = "".join(code_cells(NOTEBOOKS["1"])[0]["source"]).replace('SOURCE = ""', f"SOURCE = {source!r}")
    exec(code.replace("%pip", "pass  # "), names := {})
    assert shlex.split(names["requirement"]) == [f"sneppx-jax{extra} @ {location}"]
    assert names["trials"] == "tuned"


def execute(path, smaller, claims, tmp_path, monkeypatch):
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(path, 4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += f"\n{smaller}"
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in claims]

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    no_ports = Config({"KernelManager": {"transport": "ipc", "ip": str(tmp_path / "kernel")}})
    nbclient.NotebookClient(notebook, timeout=1800, config=no_ports).execute(cwd=tmp_path)

    for cell in notebook.cells:
        plots = sum("image/png" in output.get("data", {}) for output in cell.get("outputs", ()))
        assert plots == cell.source.count("plt.show()")


@pytest.mark.notebooks
@pytest.mark.parametrize("number", LESSONS)
def test_a_notebook_runs(number, tmp_path, monkeypatch):
    smaller, *claims = LESSONS[number]
    execute(NOTEBOOKS[number], smaller, claims, tmp_path, monkeypatch)


@pytest.mark.notebooks
def test_the_report_notebook_runs(tmp_path, monkeypatch):
    settings = f"SOURCE, PARTS, INSTALL, REHEARSE = {str(ROOT)!r}, ['tuning'], False, True"
    claims = ["status == 0", "'need no tuning' in report.read_text()"]
    execute(ROOT / "colab/gpu_report.ipynb", settings, claims, tmp_path, monkeypatch)
