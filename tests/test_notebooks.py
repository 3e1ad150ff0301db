import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def run(path, folder, cells=None):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "notebooks are kept without outputs"
    notebook.cells = notebook.cells[:cells]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_without_real_data(path, tmp_path, monkeypatch):
    monkeypatch.delenv("D2R_DATA", raising=False)
    shown = {kind for output in run(path, tmp_path) for kind in output.get("data", ())}
    assert "image/svg+xml" in shown


@pytest.mark.parametrize("name", ["quick_start", "papers"])
def test_notebook_loads_the_real_data(name, real_data, tmp_path, monkeypatch):
    """Only the first code cell differs with real data."""
    monkeypatch.setenv("D2R_DATA", os.fspath(real_data.resolve()))
    assert not [
        output
        for output in run(ROOT / f"notebooks/{name}.ipynb", tmp_path, 2)
        if output.get("name") == "stderr"
    ]
