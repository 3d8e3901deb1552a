"""The notebooks, in a real kernel, with a tiny backbone in place of their parameters."""

import pytest
import toys
from docs.manual import DOCS

pytestmark = pytest.mark.heavy


def run(name, folder, parameters):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    nbformat.validate(notebook := nbformat.read(DOCS / "notebooks" / f"{name}.ipynb", 4))
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (cell,) = (one for one in notebook.cells if "parameters" in one.metadata.get("tags", ()))
    cell.source += f"\n{parameters}"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_the_engineers_notebook(vit, tmp_path):
    outputs = run("engineer", tmp_path, f"BACKBONE, MINUTES = {str(vit)!r}, 0.5")
    assert toys.result(tmp_path / "run")["headline"]["value"] > 50
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert outputs[-1].text.startswith("path,label")


def test_the_researchers_notebook(vit, tmp_path):
    tiny = f"BACKBONE, IMAGE_SIZE, EPOCHS, SEEDS = {str(vit)!r}, 16, 1, '0'"
    *_, table, figure = run("researcher", tmp_path, tiny)
    assert "spread" in table.data["text/markdown"] and "image/png" in figure.data
