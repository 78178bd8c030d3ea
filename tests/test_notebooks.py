"""Each notebook runs in a real kernel, on less data."""

import sys

import nbformat
import pytest
from nbclient import NotebookClient

from fixtures import PROJECT

# As on Windows and macOS, where a worker process cannot see what a cell defined.
SPAWN = 'import multiprocessing as m; m.get_all_start_methods = lambda: ["spawn"]\n'
SAMPLE = "'data.url=http://127.0.0.1:{port}/cifar.tar.gz'"
SHORTER = {
    "first_look": f"overrides += [{SAMPLE}, 'experiment=smoke']",
    "tune_the_loader": "seconds = 3; overrides += ['trainer.limit_train_batches=20']",
    "sampling_and_padding": f"images += [{SAMPLE}]",
}


@pytest.fixture(autouse=True)
def not_a_notebook_afterwards():
    """Starting a kernel imports this here too, and later runs would then draw progress bars."""
    yield
    sys.modules.pop("ipykernel", None)


@pytest.mark.parametrize("name", sorted(path.stem for path in PROJECT.glob("notebooks/*.ipynb")))
@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_notebook_is_stored_clean_and_runs(name, closed_port, monkeypatch, tmp_path):
    notebook = nbformat.read(PROJECT / f"notebooks/{name}.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    if name not in SHORTER:
        pytest.skip("this notebook has no short form")
    notebook.cells[1].source += f"\n{SPAWN}{SHORTER[name].format(port=closed_port)}"
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    NotebookClient(notebook, timeout=900, startup_timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
    assert not [output for output in outputs if "Warning" in output.get("text", "")]
