import pytest

from fixtures import datamodule


@pytest.fixture
def load_text():
    """Makes text data modules, by default with no hold-out, and stops their workers afterwards."""
    made = []

    def make(root, *overrides):
        base = ["data=text", "model=text_scratch", "data.val_share=0", "loader.batch_size=8"]
        made.append(datamodule(root, *base, *overrides))
        return made[-1]

    yield make
    for data in made:
        data.close()
