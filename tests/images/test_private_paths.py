"""A report is made to be sent on."""

import pytest

from fixtures import TRAIN_PY, python, write
from image_fixtures import TINY_RUN, write_dataset


@pytest.mark.slow
@pytest.mark.plots
def test_a_report_names_no_folder_of_this_machine(tmp_path):
    root = write_dataset(tmp_path / "client x/pets")
    write(root / "train/notes.pdf", "left out")
    command = ("data=image_folder", f"data.root={root}", *TINY_RUN, "trainer.max_epochs=1")
    ran = python(TRAIN_PY, "-m", *command, "optim.lr=0.000001", f"run_dir={tmp_path / 'sweep'}")
    assert ran.returncode == 0, ran.stderr
    for page in (tmp_path / "sweep/report.html", tmp_path / "sweep/0/report.html"):
        text = page.read_text("utf-8")
        assert ".../pets" in text and "client x" not in text and tmp_path.name not in text
