"""`examples/explore.ipynb` runs from top to bottom."""

import json
from pathlib import Path

import pytest

import imagestore

NOTEBOOK = Path(__file__).parents[2] / "examples" / "explore.ipynb"


def test_it_is_committed_without_outputs():
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_it_runs(tmp_path, monkeypatch):
    for name in ("anywidget", "duckdb", "nbclient", "pandas", "skimage"):
        pytest.importorskip(name)
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(Path(imagestore.__file__).parents[1]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "image/png", "application/vnd.jupyter.widget-view+json"} <= kinds
    assert "0 labels are wrong" in "".join(output.get("text", "") for output in outputs)
